"""Rows of different lengths. They are held as one array each, and joined as a batch leaves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpctrain.data.batch import Batch
from hpctrain.data.fields import lengths_name, rows_name

COUNT = np.dtype(np.int64)
_BYTES_PER_ARRAY = 136  # numpy's header, and the pointer to it


class Elements(NamedTuple):
    """The shape and type of the elements that make up the rows of a concatenated field."""

    shape: tuple[int, ...]
    dtype: np.dtype
    per_row: float = 0.0  # on average

    @property
    def row_bytes(self) -> int:
        return _BYTES_PER_ARRAY + round(self.per_row * np.dtype((self.dtype, self.shape)).itemsize)


def held_apart(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Return an array of arrays. np.array would stack them if they were equally long."""
    return np.fromiter(rows, object, len(rows))


def lengths_of(rows: np.ndarray) -> np.ndarray:
    return np.fromiter(map(len, rows), COUNT, len(rows))


def sizes_of(batch: Batch, names: Iterable[str]) -> np.ndarray:
    """Return the number of elements of each row, summed over those fields."""
    return np.sum([lengths_of(batch[name]) for name in names], axis=0)


def end_to_end(name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Join a field's rows, at least one, and add the arrays of their lengths and row numbers."""
    return _with_companions(name, np.concatenate(list(rows)), lengths_of(rows))


def concatenated(batch: Batch, fields: Mapping[str, Elements]) -> Batch:
    """Return the batch as users get it, with the rows of each concatenated field joined."""
    arrays = dict(batch)
    for name, elements in fields.items():
        if len(batch.index):
            arrays |= end_to_end(name, batch[name])
        else:
            nothing = np.empty((0, *elements.shape), elements.dtype)
            arrays |= _with_companions(name, nothing, np.empty(0, COUNT))
    return Batch(arrays, batch.index)


def _with_companions(name: str, values: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
    rows = np.arange(len(lengths), dtype=COUNT).repeat(lengths)
    return {name: values, lengths_name(name): lengths, rows_name(name): rows}
