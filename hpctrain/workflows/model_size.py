"""Tells from shapes alone whether a model fits a rank's memory, and what would make it fit.

Activations are left out, so each figure is a lower bound: what exceeds it surely does not fit.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from torch import Tensor, nn

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import local_part
from hpctrain.base.units import format_size
from hpctrain.builders.optimizers import optimizer_choices
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.sharding import units_named
from hpctrain.cluster.device import device_of
from hpctrain.cluster.memory import available_memory
from hpctrain.optim.assigned import class_name
from hpctrain.optim.spec_parser import OptimizerLine
from hpctrain.parallel.lockstep import units_of
from hpctrain.settings.run_spec import RunSpec

# How many tensors of a weight's size an optimizer keeps, and the options that add one.
_STATE = dict.fromkeys(("adam", "adamw", "adamax", "nadam", "radam", "adadelta"), 2)
_STATE |= {"soap": 3, "muon": 1, "rmsprop": 1, "adagrad": 1}
_MORE_STATE = ("momentum", "amsgrad", "centered")
_FILLED = 0.8  # Advice leaves the rest of the memory to activations.


def judge_size(model: nn.Module, spec: RunSpec, runtime: Runtime) -> str:
    """Say what a rank needs, or raise an InputError that says what to set. Collective."""
    group, settings = runtime.group, spec.settings
    room = min(group.allgather(_room(model, runtime)))
    needs = _Needs(model, min(map(_state_copies, optimizer_choices(spec).values())), settings.ema)
    units = units_of(model)
    if settings.shard_model and not units:
        units = units_named(model, settings.shard_model)
    if units and group.size > 1:
        need = needs.with_units(units, group.size)
    else:
        need = needs.with_whole_model(group.size if _shards_optimizer(spec, runtime) else 1)
    words = (
        f"the weights, gradients and optimizer's state take at least {format_size(need)} of the "
        f"{format_size(room)} that a rank has on {runtime.device.type}"
    )
    if need <= room:
        return words
    remedy = _remedy(needs, group.size, _FILLED * room, is_sharded=bool(units))
    raise InputError(f"it will not fit: {words}. {remedy}")


@dataclass(frozen=True)
class _Needs:
    """The bytes that one rank needs for a model."""

    model: nn.Module
    state_copies: int
    ema: float | None

    def with_whole_model(self, ranks_of_state: int) -> int:
        weights, gradients = _bytes(self.model.parameters())
        state = self.state_copies * gradients // ranks_of_state
        buffers, _ = _bytes(self.model.buffers())
        return buffers + weights * (1 if self.ema is None else 2) + gradients + state

    def with_units(self, units: list[nn.Module], ranks: int) -> int:
        return self._divided() // ranks + self._undivided(units)

    def ranks_for(self, units: list[nn.Module], room: float) -> int | None:
        """Return the fewest ranks on which these units fit, or None if no number would do."""
        left = room - self._undivided(units)
        return max(2, math.ceil(self._divided() / left)) if left > 0 else None

    def _divided(self) -> int:
        return self.with_whole_model(1) - _bytes(self.model.buffers())[0]

    def _undivided(self, units: list[nn.Module]) -> int:
        """FSDP2 gathers one unit at a time, beside the weights that lie outside all of them."""
        inner = {unit for unit in units if unit is not self.model}
        largest = max((sum(_bytes(_own(unit, inner))) for unit in inner), default=0)
        outside = _bytes(_own(self.model, inner))
        return _bytes(self.model.buffers())[0] + outside[0] + max(largest, outside[1])


def _remedy(needs: _Needs, ranks: int, room: float, is_sharded: bool) -> str:
    if not is_sharded and (need := needs.with_whole_model(ranks)) <= room:
        return f"Set --shard_optimizer true, which makes it {format_size(need)}."
    options = [
        (max(fewest, ranks), part, units)
        for part, units in _ways_to_shard(needs.model)
        if (fewest := needs.ranks_for(units, room))
    ]
    if not options:
        return (
            "Neither shard_optimizer nor shard_model would make it fit, since a rank must hold its "
            "largest part whole. Give each rank more memory, or build it of smaller modules."
        )
    fewest, part, units = min(options, key=lambda option: option[0])
    more = f" on {fewest:,} ranks with as much memory each" if fewest > ranks else ""
    return (
        f"shard_optimizer is not enough. Set --shard_model {part}{more}, which makes it "
        f"{format_size(needs.with_units(units, fewest))}."
    )


def _ways_to_shard(model: nn.Module) -> Iterator[tuple[str, list[nn.Module]]]:
    """Yield each class of parts with its units: the repeated ones first, and the outermost."""
    _, *parts = model.modules()
    kinds = Counter(type(one).__name__ for one in parts if any(True for _ in one.parameters()))
    for kind in sorted(kinds, key=lambda kind: kinds[kind] == 1):
        with suppress(InputError):  # such as for tied weights
            yield kind, units_named(model, [kind])


def _own(module: nn.Module, units: set[nn.Module]) -> set[Tensor]:
    """Return a module's parameters without those of the units inside it."""
    inside = (_own(child, units) for child in module.children() if child not in units)
    return set(chain(module.parameters(recurse=False), *inside))


def _bytes(tensors: Iterable[Tensor]) -> tuple[int, int]:
    """Return the bytes of the tensors, and of their gradients."""
    known = [one for one in tensors if not nn.parameter.is_lazy(one)]
    sizes = [(one.numel() * one.element_size(), one.requires_grad) for one in known]
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)


def _state_copies(choice: object) -> int:
    if isinstance(choice, OptimizerLine):
        kind, options = choice.kind, choice.options
    else:
        kind, options = class_name(choice).lower(), getattr(choice, "defaults", {})  # type: ignore[arg-type]
    if kind == "lbfgs":  # on rank 0
        return 2 * int(options.get("history_size", 100))
    return _STATE.get(kind, 0) + sum(bool(options.get(name)) for name in _MORE_STATE)


def _shards_optimizer(spec: RunSpec, runtime: Runtime) -> bool:
    """Whether the job may divide the optimizer's state. `auto` does so only with buckets."""
    if (given := spec.settings.shard_optimizer) != "auto":
        return bool(given)
    has_buckets = runtime.group.spans_nodes or runtime.device.type != "cpu"
    return bool(has_buckets or spec.settings.bucket_size) and not spec.settings.compression


def _room(model: nn.Module, runtime: Runtime) -> int:
    """Return this rank's part of its device's memory. Collective."""
    device, group = device_of(runtime.device), runtime.group
    if (total := device.total_memory()) is not None:
        gpus = group.allgather_on_node(device.unique_id() or str(runtime.device))
        return total // gpus.count(gpus[group.local_rank])
    held, _ = _bytes(local_part(one) for one in model.parameters() if one.is_cpu)
    return available_memory() // group.local_size + held
