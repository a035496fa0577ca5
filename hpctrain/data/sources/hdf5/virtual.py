"""Reading a virtual dataset a few source files at a time.

HDF5 keeps every source open until the dataset is closed. When the process may open no more
files, it gives fill values for the rest, and no error.
"""

import os
import resource
from collections.abc import Iterator, Sequence

import numpy as np
from h5py import h5s

from hpctrain.data.sources.storage import Box

_FAR = 2**40  # Stands for HDF5's "unlimited", and leaves room for arithmetic.


class VirtualMap:
    """The part of a virtual dataset that each source fills, as evenly spaced blocks."""

    def __init__(self, regions: Sequence[h5s.SpaceID], files: Sequence[int | None]) -> None:
        """Map the regions. `files` counts each one's files, or is None for one file a block."""
        patterns = np.array([pattern_of(region) for region in regions], np.int64)
        self._start, self._stride, self._count, self._block = patterns.swapaxes(0, 1)
        self._is_series = np.array([count is None for count in files])
        self._files = np.array([count or 1 for count in files])

    def files_in(self, box: Box) -> int:
        """Return an upper bound on the files that reading the box opens."""
        low, high = np.array([(side.start, side.stop) for side in box], np.int64).reshape(-1, 2).T
        first = np.maximum((low - self._start - self._block) // self._stride + 1, 0)
        stop = np.minimum((high - self._start - 1) // self._stride + 1, self._count)
        blocks = np.maximum(stop - first, 0)
        in_series = np.where(self._count == _FAR, blocks, blocks > 0).prod(axis=1)
        return int(np.where(self._is_series, in_series, blocks.all(axis=1)) @ self._files)

    def parts(self, box: Box, most_files: int) -> Iterator[tuple[Box, int]]:
        """Cut the box into parts that open at most so many files. Yield each with its count."""
        files = self.files_in(box)
        cuts = [_halves(box, axis) for axis, side in enumerate(box) if len(side) > 1]
        # A source that is virtual itself counts in full, however little of it is read.
        if files <= max(most_files, self._files.max()) or not cuts:
            yield box, files
            return
        for half in min(cuts, key=lambda halves: sum(map(self.files_in, halves))):
            yield from self.parts(half, most_files)


def pattern_of(region: h5s.SpaceID) -> np.ndarray:
    """Return each axis's start, stride, count and block. An irregular region gives its bounds."""
    if region.get_select_type() == h5s.SEL_HYPERSLABS and region.is_regular_hyperslab():
        pattern = np.array(region.get_regular_hyperslab(), np.uint64)
        return np.minimum(pattern, _FAR).astype(np.int64)
    if region.get_select_type() == h5s.SEL_ALL:
        first, size = np.zeros(len(region.shape)), np.array(region.shape)
    else:
        first, last = np.array(region.get_select_bounds())
        size = last - first + 1
    return np.array([first, np.ones_like(size), np.ones_like(size), size], np.int64)


def is_unlimited(region: h5s.SpaceID) -> bool:
    """Whether the region grows with its source."""
    return bool((pattern_of(region) == _FAR).any())


def most_open_files() -> int:
    """Return how many files the process may have open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _FAR if limit == resource.RLIM_INFINITY else limit


def require_spare_descriptor() -> None:
    """Raise an OSError if no file can be opened, since then HDF5 may have skipped a source."""
    os.close(os.open(os.devnull, os.O_RDONLY))


def _halves(box: Box, axis: int) -> list[Box]:
    side, middle = box[axis], len(box[axis]) // 2
    return [(*box[:axis], half, *box[axis + 1 :]) for half in (side[:middle], side[middle:])]
