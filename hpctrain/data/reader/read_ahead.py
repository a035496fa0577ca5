"""Lets a lane read beyond the end of a round, and keep the leftover rows for its next rounds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hpctrain.data.order import Read, Rounds
from hpctrain.data.reader.blocks import Blocks
from hpctrain.data.sizing import ceil_div

_MANY_CALLS = 8


class NeededRun(NamedTuple):
    """Positions that a round needs, and the run that is read in one go to get them."""

    start: int
    stop: int
    lane: int
    run: range  # If it is longer, the lane keeps it.
    is_new: bool  # Otherwise the lane holds the run already.


class ReadAhead:
    """Plans reads that go on to their block's end, as far as a lane's part of the budget allows.

    Coming back for the rest in the next round would decode chunks again, or make reads tiny.
    """

    def __init__(self, blocks: Blocks, order: Rounds, pools: int = 1) -> None:
        lanes = len(order.lanes)
        most = blocks.spare_rows(pools * order.pool_rows + 2 * len(order.slots)) // lanes
        # Without chunks, keeping costs a copy and saves only calls.
        completes_blocks = order.pool_rows < lanes * blocks.typical_rows <= blocks.round_rows
        saves_many = _MANY_CALLS * order.pool_rows <= lanes * min(most, blocks.typical_rows)
        self.most_rows = most if blocks.is_chunked or completes_blocks or saves_many else 0
        self._held: dict[int, range] = {}

    def pieces(self, reads: Iterable[Read]) -> Iterator[NeededRun]:
        """Yield the positions of `reads` in order, each with the run that holds them."""
        for start, stop, lane, until in reads:
            if start in (held := self._held.get(lane, range(0))):
                yield NeededRun(start, min(stop, held.stop), lane, held, False)
                start = held.stop
            if start >= stop:
                continue
            run = range(start, stop)
            if stop < until and stop - start < self.most_rows:
                # In equal parts, which are the likeliest to end where chunks do.
                length = ceil_div(until - start, ceil_div(until - start, self.most_rows))
                if length > len(run):
                    run = self._held[lane] = range(start, start + length)
            yield NeededRun(start, stop, lane, run, True)
