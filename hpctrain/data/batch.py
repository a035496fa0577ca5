"""Rows in memory."""

from collections.abc import Mapping, Sequence

import numpy as np


class Batch(dict[str, np.ndarray]):
    """One array per field, and in `index` the rows' numbers in the whole data set."""

    def __init__(self, arrays: Mapping[str, np.ndarray], index: np.ndarray) -> None:
        super().__init__(arrays)
        self.index = index


def take(batch: Batch, picks: np.ndarray) -> Batch:
    """A copy of the picked rows."""
    arrays = {name: array.take(picks, axis=0) for name, array in batch.items()}
    return Batch(arrays, batch.index.take(picks))


def view(batch: Batch, start: int, stop: int) -> Batch:
    return Batch({name: a[start:stop] for name, a in batch.items()}, batch.index[start:stop])


def copy_into(target: Batch, source: Batch) -> None:
    for name, array in target.items():
        array[...] = source[name]
    target.index[...] = source.index


def join(batches: Sequence[Batch]) -> Batch:
    arrays = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    return Batch(arrays, np.concatenate([batch.index for batch in batches]))
