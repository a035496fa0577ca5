"""How a global batch is cut into parts: by its slots, or by the sizes of its rows."""

from typing import NamedTuple

import numpy as np

from hpctrain.data.sizing import edges_of, share


class Parts(NamedTuple):
    """Some neighbouring parts of a global batch, which is cut into `total` parts.

    Attributes:
        batches: How many batches follow each other in the slots, each with as many of the parts.
    """

    mine: range
    total: int
    batches: int = 1

    def slots(self, width: int) -> range:
        """Return the slots that these parts cover in a batch of `width` slots."""
        return range(self._start(self.mine.start, width), self._start(self.mine.stop, width))

    def edges(self, width: int) -> list[int]:
        """Return the slot at which each part starts, and the one at which the last ends."""
        return [self._start(part, width) for part in range(self.mine.start, self.mine.stop + 1)]

    def edges_by_size(self, sizes: np.ndarray) -> list[int]:
        """Return the edges of parts that have about equal sums of the rows' `sizes`.

        A row goes where its middle lies, but the first part always has the first.
        """
        ends = edges_of(np.maximum(sizes, 1))
        doubled_middles = (ends[:-1] + ends[1:]) * self.total
        parts = np.arange(self.mine.start, self.mine.stop + 1)
        edges = doubled_middles.searchsorted(2 * ends[-1] * parts, "right")
        return np.maximum(edges, np.minimum(parts, len(sizes) > 0)).tolist()

    def _start(self, part: int, width: int) -> int:
        number, within = divmod(part, each := self.total // self.batches)
        batch = share(width, number, self.batches)
        return batch.start + share(len(batch), within, each).start
