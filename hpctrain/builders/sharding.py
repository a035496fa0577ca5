"""Divides a model among the ranks with torch's `fully_shard`, and makes a meta model real."""

import copy
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from hpctrain.base.errors import InputError, listing, near_choices
from hpctrain.base.torch_compat import changes_of, is_sharded, uncompiled_name, with_gradient_hooks
from hpctrain.builders.runtime import Runtime
from hpctrain.cluster.memory import bounding_freed_memory
from hpctrain.distributed.mesh import mesh_of
from hpctrain.distributed.shares import held_like
from hpctrain.loaders.randomness import seed_all
from hpctrain.models import meta_device
from hpctrain.models.library_model import LibraryModel
from hpctrain.models.protocols import adapts_to_data
from hpctrain.models.state import saved_buffers
from hpctrain.optim.spec_parser import is_gathered
from hpctrain.parallel.lockstep import has_shards, units_of
from hpctrain.parallel.replicas import copy_from_rank_0
from hpctrain.settings.run_spec import RunSpec

_CONFLICTS = {
    "slices": "slices, since FSDP2 sums the gradients in an order that depends on the ranks",
    "compression": "compression, since FSDP2 sends the gradients itself",
    "compile": "compile, since one graph of the whole pass would hold all weights at once",
    "gathered": "the Kalman filter or another optimizer that needs all weights on one rank",
    "muon": "muon, which needs each matrix whole",
    "soap": "soap, which needs each tensor whole (shard_optimizer divides its state)",
    "losses": "optimizers that follow different losses, since FSDP2 takes one backward pass",
    "library": "a DeepChem model, which calls its module in its own way",
    "synced": "SyncBatchNorm, which would count the rows that a rank without any has borrowed",
    "measuring": "a model that measures the data before training, such as hdnnp",
}


class Placement:
    """Gives a model its memory: whole, or with `shard_model` only this rank's share.

    Without a runtime, the model is for this process alone, and lies on the CPU.
    """

    def __init__(self, spec: RunSpec, runtime: Runtime | None = None) -> None:
        self._spec, self._runtime = spec, runtime
        self._parts = spec.settings.shard_model if runtime else []
        self._shards = bool(runtime and self._parts and runtime.group.size > 1)
        self._blueprint: nn.Module | None = None
        self._unset: dict[str, int] = {}  # how often the constructor has changed each tensor

    def divides(self, model: nn.Module | None) -> bool:
        """Whether no rank will hold all of this model. None stands for a built-in one."""
        return self._shards or (model is not None and has_shards(model))

    def require_possible(self, model: nn.Module | None, optimizers: Iterable[object]) -> None:
        """Refuse what cannot go with a sharded model, also on one rank."""
        if not (self._parts or self.divides(model)):
            return
        choices, modules = list(optimizers), [] if model is None else model.modules()
        conflicts = {
            "slices": self._spec.settings.slices,
            "compression": self._spec.settings.compression,
            "compile": self._spec.settings.compile,
            "gathered": any(map(is_gathered, choices)),
            "muon": any(getattr(one, "kind", None) == "muon" for one in choices),
            "soap": any(getattr(one, "kind", None) == "soap" for one in choices),
            "losses": len({getattr(one, "loss_function", None) for one in choices}) > 1,
            "library": isinstance(self._spec["objective"], LibraryModel),
            "synced": any(isinstance(one, nn.SyncBatchNorm) for one in modules),
            "measuring": adapts_to_data(model),
        }
        if found := next((name for name, applies in conflicts.items() if applies), None):
            raise InputError(f"A sharded model cannot go with {_CONFLICTS[found]}. Leave one out.")

    def place(self, model: nn.Module) -> None:
        """Shard the model and allocate it, once. What was on the meta device is still unset.

        Only the buffers that no saved weights will bring are set here. Collective.
        """
        on_meta = {name: changes_of(one) for name, one in meta_device.meta_tensors(model).items()}
        is_users = has_shards(model)
        self._require_shardable(model)
        if on_meta:
            self._blueprint, self._unset = None if is_users else copy.deepcopy(model), on_meta
        before = dict(model.named_parameters())
        if self._parts and not is_users:
            units = units_named(model, self._parts)
            if self._shards:
                self._shard(model, units, is_real=not on_meta)
        if self._runtime and self._runtime.device.type == "cpu" and has_shards(model):
            per_unit = sum(one.nbytes for one in model.parameters()) // (len(units_of(model)) or 1)
            self._runtime.until_the_end(bounding_freed_memory(_spare_bytes(per_unit)))
        if on_meta:
            device = self._runtime.device if self._runtime and has_shards(model) else "cpu"
            meta_device.allocate(model, torch.device(device))
            unsaved = dict(model.named_buffers()).keys() - saved_buffers(model).keys()
            self._initialise(model, [name for name in on_meta if name in unsaved])
        _follow(self._spec["optimizer"], before, dict(model.named_parameters()))

    def initialise(self, model: nn.Module) -> None:
        """Give a model that `place` has taken from the meta device its own first values."""
        if self._blueprint is not None:
            meta_device.require_repeatable(self._blueprint, self._unset)
        self._initialise(model, list(self._unset))

    def _initialise(self, model: nn.Module, names: list[str]) -> None:
        if not names:
            return
        if self._blueprint is None:
            raise InputError(
                f"The model has been sharded on the meta device, so {listing(names, 3)} has no "
                "values. Give the model unsharded and set shard_model, or make it real yourself."
            )
        seed_all(self._spec.settings.seed)
        meta_device.initialise(model, self._blueprint, names)

    def _shard(self, model: nn.Module, units: list[nn.Module], is_real: bool) -> None:
        from torch.distributed.fsdp import fully_shard

        assert self._runtime is not None
        group, device = self._runtime.group, self._runtime.device
        mesh = mesh_of(group, device)
        if is_real:
            copy_from_rank_0(group, model)
        # FSDP2 cannot divide a single number, so all ranks keep those.
        whole = {parameter for parameter in model.parameters() if not parameter.ndim}
        if whole and "ignored_params" not in signature(fully_shard).parameters:
            raise InputError(
                "This version of torch cannot shard a model with a parameter that has no axes. "
                "Give it the shape [1], or install torch 2.7 or later."
            )
        options: dict[str, Any] = {"ignored_params": whole} if whole else {}
        for unit in units:
            fully_shard(unit, mesh=mesh, **options)

    def _require_shardable(self, model: nn.Module) -> None:
        sharded = {name: one for name, one in model.named_parameters() if is_sharded(one)}
        ranks = (self._runtime.group.rank, self._runtime.group.size) if self._runtime else (0, 1)
        for name, one in sharded.items():
            mesh, placements = one.device_mesh, one.placements  # type: ignore[attr-defined]
            is_by_rows = mesh.ndim == 1 and placements[0].is_shard(0)
            if not (is_by_rows and (mesh.get_local_rank(), mesh.size()) == ranks):
                raise InputError(
                    f"The model's {name} is sharded as {placements} over a mesh of "
                    f"{list(mesh.shape)}. Call fully_shard with its usual placement and one mesh "
                    f"of all {ranks[1]} ranks, or leave that to shard_model."
                )
            if self._runtime and mesh.device_type != self._runtime.device.type:
                raise InputError(f"The model is sharded on {mesh.device_type}. Set device to that.")
        for name, one in model.named_parameters() if self._parts else ():
            if not one.is_contiguous():
                raise InputError(
                    f"shard_model cannot divide {name}, which is not contiguous in memory. Leave "
                    "out channels_last, or call contiguous() on that weight."
                )
        if self._parts and with_gradient_hooks(list(model.parameters())):
            raise InputError(
                "shard_model replaces the parameters, which would lose their gradient hooks. Use "
                "clip_grad or after_update, or shard_optimizer in place of shard_model."
            )


def units_named(model: nn.Module, parts: Iterable[str]) -> list[nn.Module]:
    """Return the modules that `parts` names, and the model itself, each after those inside it."""
    if any(isinstance(module, ScriptModule) for module in model.modules()):
        raise InputError("shard_model cannot divide a scripted module. Give it without torch.jit.")
    named = {uncompiled_name(f"{n}.").strip("."): module for n, module in model.named_modules()}
    chosen = {model}
    for part in parts:
        found = [named[name] for name in _outermost(n for n in named if n and fnmatchcase(n, part))]
        found += [module for module in named.values() if type(module).__name__ == part]
        if not found:
            known = {*filter(None, named), *(type(module).__name__ for module in named.values())}
            raise InputError(
                f"shard_model names {part!r}, which is no part or class of the model. "
                f"{near_choices(part, sorted(known))}"
            )
        while found:  # A list of layers is never called, so it stands for its layers.
            module = found.pop()
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                found += module.children()
            elif next(module.parameters(), None) is not None:
                chosen.add(module)
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        chosen.remove(model)
    _require_one_unit_each(model, chosen)
    return [module for module in reversed(named.values()) if module in chosen]


def _outermost(names: Iterable[str]) -> list[str]:
    """Leave out each name inside an earlier one. `blocks.*` also matches the blocks' own layers."""
    kept: list[str] = []
    for name in names:
        if not (kept and name.startswith(f"{kept[-1]}.")):
            kept.append(name)
    return kept


def _require_one_unit_each(model: nn.Module, units: set[nn.Module]) -> None:
    """Refuse a weight that two units share, and a unit whose trained weights differ in type."""
    modules = dict(model.named_modules(remove_duplicate=False))
    owners: dict[Tensor, tuple[str, nn.Module]] = {}
    types: dict[nn.Module, tuple[str, torch.dtype]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path = name.rpartition(".")[0]
        while path and modules[path] not in units:
            path = path.rpartition(".")[0]
        first, unit = owners.setdefault(parameter, (name, modules[path]))
        if unit is not modules[path]:
            raise InputError(
                f"{first} and {name} are one weight, and shard_model puts them into two units. "
                "Name only parts that hold both or neither."
            )
        if parameter.requires_grad and parameter.ndim:
            other, dtype = types.setdefault(unit, (name, parameter.dtype))
            if dtype != parameter.dtype:
                raise InputError(
                    f"{other} is {dtype} and {name} is {parameter.dtype}, and one unit of "
                    "shard_model trains weights of one type. Name their parts apart."
                )


def _spare_bytes(per_unit: int) -> int:
    """A pass copies each unit often, and not every hole in the heap fits the next copy."""
    return min(max(32 * per_unit, 16 << 20), 256 << 20)


def _follow(optimizers: object, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
    """Let the user's optimizer objects hold the parameters that have replaced theirs."""
    new = {old: after[name] for name, old in before.items() if after[name] is not old}
    for optimizer in optimizers if isinstance(optimizers, list | tuple) else [optimizers]:
        if not isinstance(optimizer, Optimizer):
            continue
        for group in optimizer.param_groups:
            group["params"][:] = [new.get(old, old) for old in group["params"]]
        for old in [one for one in new if one in optimizer.state]:  # in one order on all ranks
            state = optimizer.state.pop(old)
            optimizer.state[new[old]] = {k: held_like(new[old], v) for k, v in state.items()}
