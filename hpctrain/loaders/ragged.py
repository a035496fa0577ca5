"""Rows of different lengths that are given in Python: as lists of arrays, or a Dataset's items."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from hpctrain.base.errors import InputError, listing, near_choices
from hpctrain.data.fields import companions
from hpctrain.data.ragged import end_to_end, held_apart, lengths_of
from hpctrain.loaders.micro_batch import FieldRoles, unmasked
from hpctrain.models.scaled import Value, as_tuple


class RaggedRows:
    """A map-style data set of fields that each hold an array, or a value, for every row.

    Attributes:
        members: The rows of each field, by its name.
        sizes: The number of elements in each row.
    """

    def __init__(self, data: object, roles: FieldRoles, ragged: Sequence[str]) -> None:
        self.members = _by_name(data, roles, ragged)
        if len(counts := {len(member) for member in self.members.values()}) > 1:
            raise InputError(
                f"The arrays must have equally many rows, and they have {listing(sorted(counts))}. "
                "Give a concatenated field as a list with an array for each row."
            )
        try:
            sizes = sum(lengths_of(self.members[n]) for n in ragged if n in self.members)
        except TypeError:
            raise InputError(
                f"To concatenate {listing(ragged)}, each row must be an array."
            ) from None
        self._rows = counts.pop()
        self.sizes = np.broadcast_to(sizes, self._rows)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> dict[str, Value]:
        return {name: member[row] for name, member in self.members.items()}


def collated(
    roles: FieldRoles,
    ragged: Sequence[str],
    stack: Callable[[list[Value]], Value],
    items: list[Value],
) -> dict[str, Value]:
    """Return a batch by field, with ragged rows end to end as the reader has them."""
    named, batch = [_by_name(item, roles, ragged) for item in items], {}
    for name in named[0]:
        rows = [item[name] for item in named]
        if name not in ragged:
            batch[name] = stack(rows)
            continue
        try:
            batch |= end_to_end(name, held_apart(list(map(_as_array, rows))))
        except (TypeError, ValueError) as error:
            raise InputError(f"The rows of {name!r} cannot be concatenated: {error}.") from None
    return batch


def _by_name(given: Value, roles: FieldRoles, ragged: Sequence[str]) -> dict[str, Value]:
    """Return the members by name. Unnamed ones come in the order of inputs, targets, weights."""
    owners = companions(ragged)
    wanted = (owners.get(name, name) for name in (*roles.inputs, *roles.targets, *roles.weights))
    names = list(dict.fromkeys(wanted))
    if isinstance(given, Mapping):
        for name in names:
            if name not in given:
                raise InputError(f"The data has no field {name!r}. {near_choices(name, given)}")
        return {name: given[name] for name in names}
    members = as_tuple(given)
    if len(members) < len(names) or (roles.targets and len(members) > len(names)):
        raise InputError(
            f"The data has {len(members)} member(s) for {listing(names)}. Give a dict."
        )
    return dict(zip(names, members, strict=False))


def _as_array(row: Value) -> np.ndarray:
    return row.numpy(force=True) if isinstance(row, torch.Tensor) else np.asarray(unmasked(row))
