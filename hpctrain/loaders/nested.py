"""Finds and changes the tensors inside a user's batch, whatever it is made of."""

import copy
import operator
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from inspect import isroutine
from typing import Any

from torch import Tensor, nn

from hpctrain.base.errors import InputError
from hpctrain.models.scaled import Value

_DEEPEST = 32

Change = Callable[[Tensor], Tensor]


def map_nested(change: Change, value: Value) -> Value:
    """Return the same structure with each tensor changed. What holds no tensor is not copied.

    It looks into dicts, lists, tuples, data classes, PyTorch Geometric's graphs, and the attributes
    of other objects. An object that such an object refers to may be anything, even the whole data
    set, and is left alone.
    """
    return _mapped(change, value, _DEEPEST, opens_objects=True)


def tensors_in(value: Value) -> list[Tensor]:
    """Return the tensors that `map_nested` would change."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_nested(note, value)
    return found


def is_graph(value: Value) -> bool:
    """Return whether this is a graph of PyTorch Geometric."""
    return hasattr(value, "stores") and hasattr(value, "apply")


def _mapped(change: Change, value: Value, depth: int, opens_objects: bool) -> Value:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, str | int | float | type | nn.Module | None) or isroutine(value):
        return value
    if not depth:
        raise InputError(f"A batch is nested more than {_DEEPEST} deep. Does it contain itself?")
    if is_graph(value):
        return copy.copy(value).apply(lambda part: _mapped(change, part, depth - 1, False))

    def changes(parts: Mapping[Any, Value], opens: bool) -> dict[object, Value]:
        after = {key: _mapped(change, part, depth - 1, opens) for key, part in parts.items()}
        return {key: part for key, part in after.items() if part is not parts[key]}

    if isinstance(value, tuple):
        if not (changed := changes(dict(enumerate(value)), opens_objects)):
            return value
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list | MutableMapping):
        parts = dict(enumerate(value)) if isinstance(value, list) else value
        return _copy_with(value, changes(parts, opens_objects), operator.setitem)
    if is_dataclass(value):
        attributes = {field.name: getattr(value, field.name, None) for field in fields(value)}
        return _copy_with(value, changes(attributes, opens_objects), object.__setattr__)
    if opens_objects and hasattr(value, "__dict__"):
        return _copy_with(value, changes(vars(value), False), object.__setattr__)
    return value


def _copy_with(value: Value, changed: dict[object, Value], put: Callable[..., None]) -> Value:
    other = copy.copy(value) if changed else value
    for key, part in changed.items():
        put(other, key, part)
    return other
