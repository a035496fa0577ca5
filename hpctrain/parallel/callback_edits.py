"""Finds a callback's changes to the modules and optimizers on one rank, and repeats them on others.

A callback may do anything: change values, freeze, prune, add hooks, set an attribute or a learning
rate. So all of an object's attributes are compared before and after, and those that differ travel.
"""

import argparse
import inspect
import io
import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain.base.errors import RunError
from hpctrain.base.torch_compat import Hooks, changes_of, gradient_hooks, is_sharded
from hpctrain.distributed.broadcast import digest
from hpctrain.models.state import assign

_DEEPEST = 4


class Edits(NamedTuple):
    """A callback's changes as pickles, and separately the tensors that the changes refer to.

    Attributes:
        unsent: The attributes whose changes could not be pickled.
    """

    pickled: list[bytes]
    tensors: list[Tensor]
    unsent: list[str]


class JobObjects:
    """The modules, parameters, optimizers and other code of a job, which all ranks number alike."""

    def __init__(
        self, roots: Sequence[nn.Module], optimizers: Sequence[Optimizer], others: Sequence[object]
    ) -> None:
        together = nn.ModuleList(roots)
        modules = list(together.modules())[1:]
        holders = [holder for other in others for holder in _holders(other)]
        things = [*modules, *together.parameters(), *optimizers, *holders]
        self._all = list({id(thing): thing for thing in things}.values())
        self._numbers = {id(thing): number for number, thing in enumerate(self._all)}
        self._device = next(together.parameters()).device

    def marks(self) -> list[dict[str, object]]:
        """Return for each object and attribute a mark that is equal until the attribute changes."""
        return [
            {
                name: self._mark(value, _DEEPEST, reads_tensors=not isinstance(thing, Optimizer))
                for name, value in _attributes(thing).items()
            }
            for thing in self._all
        ]

    def edits_since(self, before: list[dict[str, object]]) -> Edits | None:
        """Return the changes since `marks` gave `before`, or None if there are none."""
        edits = Edits([], [], [])
        for thing, old, new in zip(self._all, before, self.marks(), strict=True):
            if old == new:
                continue
            for name in old | new:
                if name in old and name in new and old[name] == new[name]:
                    continue
                if is_sharded(thing) and name != "requires_grad":
                    raise RunError(
                        "A callback has changed a sharded weight, of which its rank holds only a "
                        "share. Make that change in after_update, which all ranks call."
                    )
                values = [_attributes(thing)[name]] if name in new else []
                try:
                    edits.pickled.append(self._pickled((thing, name, values), edits.tensors))
                except Exception:  # pickling runs the objects' own code
                    edits.unsent.append(f"{type(thing).__name__}.{name}")
        return edits if edits.pickled or edits.unsent else None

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
                (thing if isinstance(thing, dict) else vars(thing)).pop(name, None)

    def _pickled(self, edit: object, tensors: list[Tensor]) -> bytes:
        """Pickle an edit, with the job's objects as numbers and other tensors put in `tensors`."""
        content, numbers = io.BytesIO(), self._numbers

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> object:
                if id(value) in numbers or not isinstance(value, Tensor):
                    return numbers.get(id(value))
                tensors.append(value)
                return len(tensors) - 1, value.is_cpu, isinstance(value, nn.Parameter)

        Pickler(content).dump(edit)
        return content.getvalue()

    def _mark(self, value: object, depth: int, reads_tensors: bool) -> object:
        """Return a mark of `value` that compares unequal once the value has changed.

        Without `reads_tensors`, changes in place are counted and no checksum is taken, since an
        optimizer's state is too large to read each time.
        """
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) in self._numbers or not depth:
            return _Same(value)
        if isinstance(value, Tensor):
            return (
                (value.shape, digest(value)) if reads_tensors else (_Same(value), changes_of(value))
            )
        if isinstance(value, np.ndarray):
            return value.shape, hash(value.tobytes())
        mark = partial(self._mark, depth=depth - 1, reads_tensors=reads_tensors)
        if isinstance(value, dict):
            return [
                (id(key) if isinstance(key, Tensor) else key, mark(v)) for key, v in value.items()
            ]
        if isinstance(value, list | tuple | set):
            return list(map(mark, value))
        if _holds_settings(value):
            return type(value), [(name, mark(item)) for name, item in vars(value).items()]
        return _Same(value)


class _Same:
    """A mark that compares by identity. It keeps its object alive, so that no id is reused."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def _holds_settings(value: object) -> bool:
    """Return whether `value` is a plain object, and not code, a data set, a logger or the like."""
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return True
    if callable(value) or hasattr(value, "__len__") or not hasattr(value, "__dict__"):
        return is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type)
    package = type(value).__module__.partition(".")[0]
    return package not in (*sys.stdlib_module_names, "torch", "hpctrain")


def _holders(code: object) -> list[object]:
    """Return the objects in which a function or a callable object keeps its state."""
    if isinstance(code, partial):
        return [code.keywords, *_holders(code.func)]
    if isinstance(code, MethodType):
        return _holders(code.__self__)
    if isinstance(code, FunctionType) and str(code.__module__).startswith("torch."):
        return []
    return [code] if hasattr(code, "__dict__") else []


def _variables(function: FunctionType) -> dict[str, object]:
    """Return the globals and closure variables that a function reads."""
    with suppress(ValueError):  # one that it closes over is not set yet
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return {}


def _attributes(thing: object) -> Mapping[str, object]:
    if isinstance(thing, dict):
        return thing
    if isinstance(thing, FunctionType):
        return _variables(thing)
    if isinstance(thing, Tensor):
        return {
            "data": thing.data,
            "requires_grad": thing.requires_grad,
            "hooks": gradient_hooks(thing),
        }
    if isinstance(thing, Optimizer):
        return {"param_groups": thing.param_groups, "state": thing.state}
    return {"__class__": type(thing), **vars(thing)}


def _set_attribute(thing: object, name: str, value: Any) -> None:
    if isinstance(thing, Tensor) and name == "data":
        assign(thing, value)
    elif isinstance(thing, Tensor) and name == "hooks":
        _replace_hooks(thing, *value)
    elif isinstance(thing, dict):
        thing[name] = value
    elif isinstance(thing, FunctionType):
        cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
        if name in cells:
            cells[name].cell_contents = value
        else:
            thing.__globals__[name] = value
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
