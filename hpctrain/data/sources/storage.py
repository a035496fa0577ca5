"""How an array lies in its file."""

from typing import NamedTuple

import numpy as np

Box = tuple[range, ...]  # A part of an array: one range for each axis.


class Unwritten(NamedTuple):
    """What is known of an array whose last chunk is not stored.

    Attributes:
        value: The bytes of the value that such chunks read as.
        extent: For each axis, a place from which on nothing is stored.
    """

    value: bytes
    extent: tuple[int, ...]


class Storage(NamedTuple):
    """An array's layout, kept so that reading need not ask the file again."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype  # An object type says what it holds in `metadata["vlen"]`, as in h5py.
    is_raw: bool  # Its bytes, once unfiltered, are numpy's bytes for `dtype`.
    offset: int | None = None  # Where those bytes start in the file, if they are in one piece.
    chunks: tuple[int, ...] | None = None
    filters: tuple[int, ...] = ()
    value: np.generic | None = None  # Every element, when nothing else is stored.
    is_borrowed: bool = False  # Its values lie in other files.
    outsider: str | None = None  # One of those that is outside the folder of the shard.
    layout: object = None  # Whatever more its source needs in order to read it.
    unwritten: Unwritten | None = None


class OneFrame(NamedTuple):
    """The layout of an array that is another with a first axis of length 1 put before it."""

    whole: Storage


def as_one_frame(storage: Storage) -> Storage:
    """Return the storage of an array with a new first axis of length 1."""
    return storage._replace(
        shape=(1, *storage.shape),
        offset=None,
        chunks=(1, *storage.chunks) if storage.chunks else None,
        layout=OneFrame(storage),
        unwritten=None,
    )


def overlaps(side: range, chunk: int) -> list[tuple[int, slice, slice]]:
    """Return each chunk's corner on one axis, and its overlap as a slice of chunk and of box."""
    found = []
    for corner in range(side.start - side.start % chunk, side.stop, chunk):
        start, stop = max(corner, side.start), min(corner + chunk, side.stop)
        in_chunk = slice(start - corner, stop - corner)
        found.append((corner, in_chunk, slice(start - side.start, stop - side.start)))
    return found
