"""What a callback has done to the modules and optimizers on one rank, in a form to do on others.

A callback may do anything: change values, freeze, prune, add hooks, set an attribute or a learning
rate. So all of an object's attributes are compared before and after, and those that differ travel.
"""

import argparse
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain._torch_compat import Hooks, gradient_hooks
from hpctrain.distributed.agreement import digest
from hpctrain.models.state import assign

Editable = nn.Module | Optimizer | Tensor
_DEEPEST = 4


class Edits(NamedTuple):
    """Pickled changes, and apart from them the tensors that they hold."""

    pickled: list[bytes]
    tensors: list[Tensor]


class Objects:
    """The modules, parameters and optimizers of a job, which all ranks number alike."""

    def __init__(self, roots: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        together = nn.ModuleList(roots)
        modules = list(together.modules())[1:]
        self._all: list[Editable] = [*modules, *together.parameters(), *optimizers]
        self._numbers = {id(thing): number for number, thing in enumerate(self._all)}
        self._device = next(together.parameters()).device

    def marks(self) -> list[dict[str, object]]:
        """For each object and attribute, something that is equal as long as it stays the same."""
        return [
            {name: self._mark(value, _DEEPEST) for name, value in _attributes(thing).items()}
            for thing in self._all
        ]

    def edits_since(
        self, before: list[dict[str, object]], on_failure: Callable[[str, Exception], None]
    ) -> Edits | None:
        """None if nothing has changed. `on_failure` hears of each attribute that cannot be sent."""
        edits = Edits([], [])
        for thing, old, new in zip(self._all, before, self.marks(), strict=True):
            for name in [] if old == new else old | new:
                if name in old and name in new and old[name] == new[name]:
                    continue
                values = [_attributes(thing)[name]] if name in new else []
                try:
                    edits.pickled.append(self._pickled((thing, name, values), edits.tensors))
                except Exception as error:  # pickling runs the objects' own code
                    on_failure(f"{type(thing).__name__}.{name}", error)
        return edits if edits.pickled else None

    def apply(self, edits: Edits) -> None:
        """Do on this rank what `edits_since` found on another."""
        known, device = self._all, self._device

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: int | tuple[int, bool, bool]) -> object:
                if isinstance(name, int):
                    return known[name]
                index, is_on_cpu, is_parameter = name
                tensor = edits.tensors[index].to("cpu" if is_on_cpu else device)
                return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor

        for pickled in edits.pickled:
            thing, name, values = Unpickler(io.BytesIO(pickled)).load()
            if values:
                _set_attribute(thing, name, *values)
            else:
                vars(thing).pop(name, None)

    def _pickled(self, edit: object, tensors: list[Tensor]) -> bytes:
        """The job's objects go by their numbers, and other tensors by their place in `tensors`."""
        content, numbers = io.BytesIO(), self._numbers

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> object:
                if id(value) in numbers or not isinstance(value, Tensor):
                    return numbers.get(id(value))
                tensors.append(value)
                return len(tensors) - 1, value.is_cpu, isinstance(value, nn.Parameter)

        Pickler(content).dump(edit)
        return content.getvalue()

    def _mark(self, value: object, depth: int) -> object:
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) in self._numbers or not depth:
            return _Same(value)
        if isinstance(value, Tensor):
            return value.shape, digest(value)
        if isinstance(value, np.ndarray):
            return value.shape, hash(value.tobytes())
        if isinstance(value, SimpleNamespace | argparse.Namespace) or is_dataclass(value):
            value = getattr(value, "__dict__", {})
        if isinstance(value, dict):
            return [(key, self._mark(item, depth - 1)) for key, item in value.items()]
        if isinstance(value, list | tuple | set):
            return [self._mark(item, depth - 1) for item in value]
        return _Same(value)


class _Same:
    """Equal for one and the same object, which it keeps alive so that no other takes its id."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def _attributes(thing: Editable) -> Mapping[str, object]:
    if isinstance(thing, Tensor):
        return {
            "data": thing.data,
            "requires_grad": thing.requires_grad,
            "hooks": gradient_hooks(thing),
        }
    if isinstance(thing, Optimizer):
        return {"param_groups": thing.param_groups}
    return {"__class__": type(thing), **vars(thing)}


def _set_attribute(thing: Editable, name: str, value: Any) -> None:
    if isinstance(thing, Tensor) and name == "data":
        assign(thing, value)
    elif isinstance(thing, Tensor) and name == "hooks":
        _replace_hooks(thing, *value)
    else:
        object.__setattr__(thing, name, value)  # past nn.Module's, which sorts values by their type


def _replace_hooks(parameter: Tensor, before: Hooks, after: Hooks) -> None:
    for hooks in gradient_hooks(parameter):
        hooks.clear()
    trains = parameter.requires_grad
    parameter.requires_grad_()  # torch gives no hook to a frozen one
    for hook in before.values():
        parameter.register_hook(hook)
    for hook in after.values():
        parameter.register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trains)
