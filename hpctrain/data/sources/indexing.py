"""A part of a stored array as an array of its own: `u[:, ::2]`, or a grid that is turned round."""

import itertools
import re
from array import array
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.storage import Box, Storage

Index = tuple[int | slice | EllipsisType, ...]

_NUMBER = r"\s*([-+]?\d+)?\s*"
_SLICE = re.compile(f"{_NUMBER}:{_NUMBER}(?::{_NUMBER})?")


class View(NamedTuple):
    """The layout of an array that is a slice of another.

    Attributes:
        places: What is taken along each axis. A number drops its axis. At most one axis has its
            places listed.
        order: The whole array's axis for each of the view's, if the view only transposes it.
    """

    whole: Storage
    places: "tuple[range | int | array[int], ...]"
    order: tuple[int, ...] = ()

    @property
    def is_slice(self) -> bool:
        """Whether the view neither transposes nor lists places."""
        return not self.order and all(isinstance(side, range | int) for side in self.places)

    def read(
        self, read_whole: Callable[[Storage, Box], np.ndarray], box: Box, out: np.ndarray
    ) -> None:
        if self.order:
            stored_box = tuple(box[axis] for axis in np.argsort(self.order))
            values = read_whole(self.whole, stored_box)
            out[...] = values.transpose(*self.order, *range(len(box), values.ndim))
            return
        sides, chunks = iter(box), self.whole.chunks or self._plain_chunks()
        wanted = [
            range(p, p + 1) if isinstance(p, int) else p[(side := next(sides)).start : side.stop]
            for p in self.places
        ]
        out = out.reshape([len(side) for side in wanted] + list(out.shape[len(box) :]))
        for parts in itertools.product(*map(_parts, wanted, chunks)):
            around, in_around, in_out = zip(*parts, strict=True)
            out[in_out] = read_whole(self.whole, around)[in_around]

    def _plain_chunks(self) -> list[int]:
        """Return the shortest gap worth skipping on each axis of an array without chunks."""
        shape, size = self.whole.shape, self.whole.dtype.itemsize
        return [2**16 // (size * int(np.prod(shape[n + 1 :])) or 1) for n in range(len(shape))]


def split_index(path: str) -> tuple[str, Index] | None:
    """Split a path that ends in an index into the path before the brackets and that index."""
    if not (match := re.fullmatch(r"(.+?)\s*\[([^\[\]]+)\]", path)):
        return None
    index: list[int | slice | EllipsisType] = []
    for word in map(str.strip, match[2].rstrip(", ").split(",")):
        if word == "...":
            index.append(...)
        elif re.fullmatch(r"[-+]?\d+", word):
            index.append(int(word))
        elif parts := _SLICE.fullmatch(word):
            index.append(slice(*(part and int(part) for part in parts.groups())))
        else:
            return None
    return match[1], tuple(index)


def one_for_each_axis(index: Index, shape: tuple[int, ...]) -> list[int | slice]:
    """Expand an index to one item for each axis. An InputError continues "the field PATH "."""
    given = [item for item in index if item is not ...]
    if len(given) > len(shape) or len(index) - len(given) > 1:
        raise InputError(f"has the shape {shape}, with too few axes for that slice.")
    at = index.index(...) if ... in index else len(index)
    items = [*given[:at], *[slice(None)] * (len(shape) - len(given)), *given[at:]]
    for axis, (item, length) in enumerate(zip(items, shape, strict=True)):
        if isinstance(item, slice) and item.step == 0:
            raise InputError("cannot be sliced in steps of 0.")
        is_outside = (
            not -length <= item < length if isinstance(item, int) else not range(length)[item]
        )
        if is_outside and length:
            raise InputError(
                f"has the shape {shape}, so the slice takes nothing of axis {axis}. If the file "
                "holds only a part, such as one level, give the field a slice that fits this file."
            )
    return items


def sliced(storage: Storage, items: Sequence[int | slice]) -> Storage:
    """Return the storage of a slice of an array. `items` has one item for each axis."""
    places: tuple[Any, ...] = tuple(
        range(n or 1)[i] if isinstance(i, int) else range(n)[i]
        for n, i in zip(storage.shape, items, strict=True)
    )
    if isinstance(view := storage.layout, View) and view.is_slice:  # One slice does for both.
        rest = iter(items)
        places = tuple(s[next(rest)] if isinstance(s, range) else s for s in view.places)
        storage = view.whole
    kept = [(axis, side) for axis, side in enumerate(places) if isinstance(side, range)]
    chunks = storage.chunks and tuple(
        -(-storage.chunks[axis] // abs(side.step)) for axis, side in kept
    )
    return storage._replace(
        shape=tuple(len(side) for _, side in kept),
        offset=None,
        chunks=chunks or None,
        layout=View(storage, places),
    )


def taken(storage: Storage, axis: int, places: slice | np.ndarray) -> Storage:
    """Return the storage of an array with only these places along one axis, in their order."""
    numbers = range(len(storage.shape))
    if isinstance(places, slice):
        return sliced(storage, [places if number == axis else slice(None) for number in numbers])
    listed = array("q", places.astype(np.int64).tobytes())  # Unlike numpy's, these can be compared.
    sides = tuple(listed if n == axis else range(storage.shape[n]) for n in numbers)
    return storage._replace(shape=tuple(map(len, sides)), offset=None, layout=View(storage, sides))


def transposed(storage: Storage, order: tuple[int, ...]) -> Storage:
    """Return the storage of an array with its axes in this order."""
    return storage._replace(
        shape=tuple(storage.shape[axis] for axis in order),
        offset=None,
        chunks=tuple(storage.chunks[axis] for axis in order) if storage.chunks else None,
        layout=View(storage, tuple(map(range, storage.shape)), order),
    )


def _parts(side: "range | array[int]", chunk: int) -> list[tuple[range, slice | np.ndarray, slice]]:
    """Return what to read along one axis, what to keep of that, and where it goes."""
    if not isinstance(side, range):
        listed = np.asarray(side)
        return [(range(listed.min(), listed.max() + 1), listed - listed.min(), slice(None))]
    if abs(side.step) > max(chunk, 1):  # whole chunks lie between
        return [(range(p, p + 1), slice(None), slice(n, n + 1)) for n, p in enumerate(side)]
    first, last = sorted((side[0], side[-1]))
    return [(range(first, last + 1), slice(None, None, side.step), slice(None))]
