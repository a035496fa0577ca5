"""What a module returns, as one value for each target in turn, and back in its own form."""

import copy
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, Self

from torch import Tensor

from hpctrain.models.named_inputs import short_name


class NamedOutputs(tuple[Any, ...]):
    """The entries of a mapping or a dataclass: one for each target, and then the others.

    A target that has no entry has None. `_fields` and `_make` are those of a named tuple, so that
    code for tuples serves for these too.
    """

    _fields: tuple[str, ...]
    _returned: Any

    def __new__(cls, values: Iterable[Any], names: Sequence[str], returned: object) -> Self:
        made = super().__new__(cls, values)
        made._fields, made._returned = tuple(names), returned
        return made

    def _make(self, values: Iterable[Any]) -> Self:
        return type(self)(values, self._fields, self._returned)

    def with_rows(self) -> dict[str, Tensor]:
        """Return the entries that are tensors with axes, which leaves out a loss or a cache."""
        return {name: one for name, one in zip(self._fields, self, strict=True) if _has_rows(one)}


def by_target(output: Any, targets: Sequence[str], sorts_tuples: bool = True) -> Any:
    """Return a mapping or a dataclass as `NamedOutputs`, and any other output as it is.

    An entry belongs to the target of its name. The only tensor belongs to the only target. A
    named tuple counts as a mapping only if it has the targets' names in another order.
    """
    if isinstance(output, tuple):
        own, wanted = getattr(output, "_fields", ()), tuple(map(short_name, targets))
        if not (own and sorts_tuples and set(wanted) <= set(own) and own[: len(wanted)] != wanted):
            return output
        entries = dict(zip(own, output, strict=True))
    elif isinstance(output, Mapping):
        entries = dict(output)
    elif is_dataclass(output):
        entries = {field.name: getattr(output, field.name) for field in fields(output)}
    else:
        return output
    names = [name if name in entries else short_name(name) for name in targets]
    if len(names) == 1 and names[0] not in entries:
        tensors = [name for name, one in entries.items() if _has_rows(one)]
        names = tensors if len(tensors) == 1 else names
    names += [name for name in entries if name not in names]
    return NamedOutputs(map(entries.get, names), names, output)


def as_returned(output: Any) -> Any:
    """Undo `by_target`: give the values in the kind of container that the module returned."""
    if not isinstance(output, NamedOutputs):
        return output
    entries = {n: one for n, one in zip(output._fields, output, strict=True) if one is not None}
    if isinstance(output._returned, tuple):
        return output._returned._replace(**entries)  # type: ignore[attr-defined]
    if isinstance(output._returned, Mapping):
        is_mutable = isinstance(output._returned, MutableMapping)
        returned: Any = copy.copy(output._returned) if is_mutable else dict(output._returned)
        for name, values in entries.items():
            returned[name] = values
        return returned
    returned = copy.copy(output._returned)
    for name, values in entries.items():
        object.__setattr__(returned, name, values)  # It may be frozen.
    return returned


def like(output: Any, values: Sequence[Any]) -> Any:
    """Return other values for the same outputs, in the form of `output`."""
    if isinstance(output, tuple | list):
        return getattr(output, "_make", type(output))(values)
    return values[0]


def tensors_of(output: Any) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """Return the outputs that predictions and exports hold, and their names if they have any."""
    if isinstance(output, NamedOutputs):
        entries = output.with_rows()
        return tuple(entries.values()), tuple(entries)
    values = tuple(output) if isinstance(output, tuple | list) else (output,)
    return values, getattr(output, "_fields", ())


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
