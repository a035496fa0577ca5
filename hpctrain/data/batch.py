"""A batch of rows in memory, and ways to pick, view, copy and join its rows."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

# Small batches are gathered this much at a time, which a core's cache still holds.
_GATHERED_BYTES = 2**18
_LARGE_POOL = 2**24  # From a smaller one half as much is gathered, as the budget may be tight.
_ALIGNMENT = 128


class Batch(dict[str, np.ndarray]):
    """One array per field, and in `index` the rows' numbers in the whole data set."""

    __slots__ = ("index",)

    def __init__(
        self, arrays: Mapping[str, np.ndarray] | Iterable[tuple[str, np.ndarray]], index: np.ndarray
    ) -> None:
        self.update(arrays)
        self.index = index


def aligned(shape: tuple[int, ...], dtype: np.dtype, alignment: int = _ALIGNMENT) -> np.ndarray:
    """Return an empty array whose rows straddle as few cache lines as they can."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    padded = np.empty(math.prod(shape) * dtype.itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, padded, -padded.ctypes.data % alignment)


def take(batch: Batch, picks: np.ndarray) -> Batch:
    """Return a copy of the picked rows."""
    arrays = {name: array.take(picks, axis=0) for name, array in batch.items()}
    return Batch(arrays, batch.index.take(picks))


def take_each(batch: Batch, picks: np.ndarray) -> Iterator[Batch]:
    """Yield a batch for each row of `picks`. No two batches share memory for a row."""
    row_bytes = sum(array[:1].nbytes for array in (*batch.values(), batch.index))
    most_bytes = _GATHERED_BYTES // (1 if row_bytes * len(batch.index) > _LARGE_POOL else 2)
    at_once = max(1, most_bytes // max(1, row_bytes * picks.shape[1]))
    names = tuple(batch)
    for first in range(0, len(picks), at_once):
        gathered = take(batch, picks[first : first + at_once])
        for index, *arrays in zip(gathered.index, *gathered.values(), strict=True):
            yield Batch(zip(names, arrays), index)  # noqa: B905  (strict doubles zip's cost)


def view(batch: Batch, start: int, stop: int) -> Batch:
    """Return a range of the rows, without a copy."""
    return Batch({name: a[start:stop] for name, a in batch.items()}, batch.index[start:stop])


def copy_into(target: Batch, source: Batch) -> None:
    """Overwrite the rows of `target`, which may have fewer fields."""
    for name, array in target.items():
        array[...] = source[name]
    target.index[...] = source.index


def join(batches: Sequence[Batch]) -> Batch:
    """Return the rows of all the batches as one batch, in order."""
    arrays = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    return Batch(arrays, np.concatenate([batch.index for batch in batches]))
