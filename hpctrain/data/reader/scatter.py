"""Large rows are read straight to their places in the batches, which saves copying them again."""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from hpctrain.data.batch import aligned
from hpctrain.data.sizing import ceil_div

# Smaller rows cost less to copy than to place one by one.
SMALLEST_SCATTERED_ROW = 4096

_PAGE_BYTES = 2**23
_FEWEST_PAGES_PER_ROUND = 8


@dataclass(slots=True)
class Scattered:
    """Rows that lie anywhere in memory. Like an array, they can be sliced and assigned to."""

    rows: list[memoryview]
    nowhere: memoryview  # Takes the rows that nobody wants.

    def __getitem__(self, part: slice) -> "Scattered":
        return Scattered(self.rows[part], self.nowhere)

    def __setitem__(self, _: EllipsisType, values: np.ndarray) -> None:
        for row, value in zip(self.rows, values.reshape(len(values), -1).view("u1"), strict=True):
            row[:] = value.data

    def spread(self, places: np.ndarray) -> list[memoryview]:
        """The rows at these rising places, with the gaps between them leading nowhere."""
        spread = [self.nowhere] * (int(places[-1]) + 1)
        for place, row in zip(places.tolist(), self.rows, strict=True):
            spread[place] = row
        return spread


class Pages:
    """The memory of one field's batches, a few steps to a page.

    Fresh memory costs more than the read that fills it. So a page is used again, but only when
    nothing refers to its batches any more.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, steps: int, slots: int) -> None:
        self._row_bytes = math.prod(shape) * dtype.itemsize
        most_steps = min(_PAGE_BYTES // (slots * self._row_bytes), steps // _FEWEST_PAGES_PER_ROUND)
        self._shape, self._dtype = (max(1, most_steps), slots, *shape), dtype
        self._nowhere = memoryview(bytearray(self._row_bytes))
        self._lent: list[tuple[weakref.ref[np.ndarray], _Page]] = []

    def lend(
        self, picks: np.ndarray, pool_rows: int, steps: int
    ) -> tuple[Scattered, Iterator[np.ndarray]]:
        """Where to put each row of a pool, and the steps that then hold the picked rows."""
        steps_each, slots = self._shape[:2]
        count = ceil_div(steps, steps_each)
        free, lent = [], []
        for loan, page in self._lent:
            if loan() is None:
                free.append(page)
            else:
                lent.append((loan, page))
        pages = free[:count]
        pages += [_Page(steps_each * slots, self._row_bytes) for _ in range(count - len(pages))]
        # Every view of such an array keeps it alive, so it is gone when its last batch is.
        loans = [np.frombuffer(page.memory, self._dtype) for page in pages]
        self._lent = lent + list(zip(map(weakref.ref, loans), pages, strict=True))

        rows = [row for page in pages for row in page.rows] + [self._nowhere]
        places = np.full(pool_rows, -1)
        places[picks] = np.arange(len(picks))
        scattered = Scattered([rows[place] for place in places.tolist()], self._nowhere)
        return scattered, (step for _ in pages for step in loans.pop(0).reshape(self._shape))


class _Page:
    def __init__(self, rows: int, row_bytes: int) -> None:
        size = rows * row_bytes
        self.memory = aligned((size,), np.dtype(np.uint8)).data
        self.rows = [self.memory[start : start + row_bytes] for start in range(0, size, row_bytes)]
