"""Rows of different lengths. They are held as one array each, and joined as a batch leaves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpctrain.data.batch import Batch
from hpctrain.data.fields import lengths_name, rows_name

COUNT = np.dtype(np.int64)
_BYTES_PER_ARRAY = 136  # numpy's header, and the pointer to it


class Elements(NamedTuple):
    """What the rows of a concatenated field are made of."""

    shape: tuple[int, ...]
    dtype: np.dtype
    per_row: float = 0.0  # on average

    @property
    def row_bytes(self) -> int:
        return _BYTES_PER_ARRAY + round(self.per_row * np.dtype((self.dtype, self.shape)).itemsize)


def held_apart(rows: Sequence[np.ndarray]) -> np.ndarray:
    """An array of arrays, which numpy would stack if they happened to be equally long."""
    return np.fromiter(rows, object, len(rows))


def lengths_of(rows: np.ndarray) -> np.ndarray:
    return np.fromiter(map(len, rows), COUNT, len(rows))


def sizes_of(batch: Batch, names: Iterable[str]) -> np.ndarray:
    """Each row's elements, in all those fields."""
    return np.sum([lengths_of(batch[name]) for name in names], axis=0)


def end_to_end(name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The field and its companions, from at least one row."""
    return _with_companions(name, np.concatenate(list(rows)), lengths_of(rows))


def concatenated(batch: Batch, fields: Mapping[str, Elements]) -> Batch:
    """The batch as users get it."""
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
