"""Makes all ranks call a sharded model equally often, since each call is a collective."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError, RunError
from hpctrain.base.torch_compat import is_sharded, is_view, leaves_of, map_tensors
from hpctrain.distributed.failure import failing_together
from hpctrain.distributed.group import Group
from hpctrain.loaders.micro_batch import STAND_IN, MicroBatch
from hpctrain.loaders.nested import map_nested

T = TypeVar("T")

_SAME_CALLS = "With a sharded model, all ranks must call the same parts in the same order"
# Ranks that fetch parts of different sizes crash in the collective. So in this many first calls
# of the model they meet before each part. Later, to save time, they compare only afterwards.
# In those calls, the parts are also watched for changes to their own weights.
_CAREFUL_CALLS = 8


def units_of(model: nn.Module) -> list[Any]:
    """Return the parts that `fully_shard` has made units, the outermost first."""
    return [part for part in model.modules() if hasattr(part, "set_reshard_after_backward")]


def has_shards(model: nn.Module) -> bool:
    return bool(units_of(model)) or any(map(is_sharded, model.parameters()))


def reshard(model: nn.Module) -> None:
    """Free the whole weights that a forward pass without a backward pass has left."""
    for unit in units_of(model):
        unit.reshard()


class AtWill:
    """How ranks go through their rows with a model that each holds whole: each at its own pace."""

    def each(
        self, items: Iterable[tuple[MicroBatch, T]], gives_up: Callable[[], object] = bool
    ) -> Iterator[tuple[MicroBatch, T]]:
        """Yield micro-batches, each with a note, until they end or this rank gives up."""
        for item in items:
            yield item
            if gives_up():
                return

    def passes(self) -> AbstractContextManager[None]:
        """Return the context in which to use `each`, and to call the model."""
        return nullcontext()


def pace_for(group: Group, model: nn.Module, device: torch.device) -> AtWill:
    return Lockstep(group, model, device) if has_shards(model) else AtWill()


class Lockstep(AtWill):
    """Gives a rank that has run out of rows a stand-in: a copy of another rank's micro-batch.

    What is computed from a stand-in counts nowhere. Its `place` is `STAND_IN`.
    """

    def __init__(self, group: Group, model: nn.Module, device: torch.device) -> None:
        self._group, self._units, self._device = group, units_of(model), device
        self._stand_in: tuple[MicroBatch, Any] | None = None
        self._calls = 0  # a checksum of the order in which the units were called
        self._careful_calls, self._is_careful = _CAREFUL_CALLS, False
        self._sums_before: dict[nn.Module, dict[str, Tensor]] = {}

    def filled_up(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        """Return one step's micro-batches, and as many on every rank. Collective."""
        counts = self._group.allgather(len(batches))
        if min(counts) < max(counts):
            self._stand_in = None  # An earlier step's may give NaN, which no factor of 0 removes.
            self._share(counts.index(max(counts)), (batches[-1], None) if batches else None)
        return batches + [self._copy()[0] for _ in range(max(counts) - len(batches))]

    def each(
        self,
        items: Iterable[tuple[MicroBatch, T]],
        gives_up: Callable[[], object] = bool,
    ) -> Iterator[tuple[MicroBatch, T]]:
        """Go on until no rank has any rows, or one gives up. Collective."""
        remaining = iter(items)
        while True:
            item = next(remaining, None)
            everyone = self._group.allgather((item is not None, bool(gives_up()), self._calls))
            have, stop, calls = zip(*everyone, strict=True)
            require_same_calls(calls)
            if any(stop) or not any(have):
                return
            if not all(have):
                self._share(have.index(True), item)
            yield item or self._copy()

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Call the model inside. An error on some ranks ends the job, as the others would wait."""
        self._calls, self._is_careful = 0, False
        hooks = [
            unit.register_forward_pre_hook(partial(self._note_call, number), prepend=True)
            for number, unit in enumerate(self._units, 1)
        ]
        for unit in self._units:  # These three run while FSDP2 holds the unit's weights whole.
            hooks.append(unit.register_forward_pre_hook(self._note_weights))
            hooks.append(unit.register_forward_hook(self._require_same_weights, prepend=True))
            hooks.append(unit.register_forward_hook(_without_views, prepend=True))
        hooks += [outermost.register_forward_hook(self._note_end) for outermost in self._units[:1]]
        try:
            with (
                failing_together(self._group),
                _explaining(),
                self._group.waiting("the sharded model"),
                suppress(GeneratorExit),
            ):
                yield
        finally:
            for hook in hooks:
                hook.remove()
            self.before_backward()
        for unit in self._units:
            unit.reshard()

    def checksum(self, *more: object) -> int:
        """Return a number that is the same on ranks that have called the model alike."""
        return hash((self._calls, *more))

    def before_backward(self) -> None:
        """Let the backward pass that follows free each unit's weights behind it."""
        for unit in self._units:
            unit.set_reshard_after_backward(True, recurse=False)

    def _note_call(self, number: int, unit: Any, _: object) -> None:
        self._calls = hash((self._calls, number))
        if number == 1:
            self._careful_calls -= 1
            self._is_careful = self._careful_calls >= 0
        if self._is_careful:
            require_same_calls(self._group.allgather(self._calls))
        # A derivative that the user's code takes is a backward pass too. The loss will
        # differentiate it again, and FSDP2 would not fetch the weights for that.
        unit.set_reshard_after_backward(False, recurse=False)

    def _note_weights(self, unit: nn.Module, _: object) -> None:
        if self._is_careful:
            self._sums_before[unit] = _sums_of_whole_weights(unit)

    def _require_same_weights(self, unit: nn.Module, *_: object) -> None:
        if not (before := self._sums_before.pop(unit, None)):
            return
        for name, after in _sums_of_whole_weights(unit).items():
            if not torch.equal(after, before.get(name, after)):
                raise InputError(
                    f"{type(unit).__name__.removeprefix('FSDP')} changes its {name} when it is "
                    "called, and a sharded model would lose that change. Make it before training "
                    "or in after_update, or use shard_optimizer in place of sharding."
                )

    def _note_end(self, *_: object) -> None:
        if self._is_careful:
            self._is_careful = False
            require_same_calls(self._group.allgather(self._calls))

    def _share(self, root: int, item: tuple[MicroBatch, Any] | None) -> None:
        if self._stand_in is None:
            if item is not None and self._group.rank == root:
                on_host = item[0].map(partial(map_nested, lambda one: one.to("cpu", copy=True)))
                item = on_host._replace(place=STAND_IN), item[1]
            self._stand_in = self._group.bcast(item if self._group.rank == root else None, root)

    def _copy(self) -> tuple[MicroBatch, Any]:
        assert self._stand_in is not None
        batch, note = deepcopy(self._stand_in)
        return batch.map(partial(map_nested, lambda one: one.to(self._device))), note


def _sums_of_whole_weights(unit: nn.Module) -> dict[str, Tensor]:
    return {
        name: one.detach().sum().nan_to_num()
        for name, one in unit.named_parameters()
        if one.ndim and not is_sharded(one)
    }


def _without_views(_: nn.Module, __: object, output: T) -> T:
    """Copy the views among a unit's outputs. A change in place would drop FSDP2's hook on them."""

    def is_at_risk(value: object) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and is_view(value)

    if not any(map(is_at_risk, leaves_of(output))):
        return output
    return map_tensors(lambda one: one.clone() if is_at_risk(one) else one, output)


def require_same_calls(checksums: Iterable[int]) -> None:
    """Refuse ranks whose collectives have paired one part's weights with another's."""
    if len(set(checksums)) > 1:
        raise RunError(
            f"{_SAME_CALLS}, and use the same weights. This model chooses them by its rows or by "
            "chance. Let every row take every branch, or use shard_optimizer in place of sharding."
        )


def require_whole(losses: Iterable[Tensor]) -> None:
    """Refuse a loss that is computed from shares, of which each rank would count only its own."""
    if any(map(is_sharded, losses)):
        raise InputError(
            "The loss uses sharded weights outside the forward of their parts, where a rank has "
            "only its share. For a penalty on the weights, give the optimizer a weight_decay."
        )


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        raise InputError(
            "Some code uses a sharded weight outside the forward of the part that holds it, where "
            "a rank has only its share. Call the whole model, or name that part in shard_model."
        ) from None
