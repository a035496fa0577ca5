"""Which rows make up each batch. Pure arithmetic: no file, no communicator, no rank count.

Data in memory is fully permuted. Data that streams is cut into blocks, and the blocks are
permuted. A batch's slots are divided among *lanes*, and each lane walks its own stretch of the
permuted blocks. The epoch proceeds in *rounds* of a fixed number of steps; in each round a lane
reads the rows that it will need and serves them shuffled.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from hpctrain.data.catalog import edges_of
from hpctrain.data.seeds import Purpose, generator
from hpctrain.data.sizing import ceil_div, share

# Checkpoints record this. It rises with any change to the rows that a batch holds.
ORDER_VERSION = 1


@dataclass(frozen=True)
class Epoch:
    """One pass over `rows` rows in global batches, of which only the last may be short."""

    rows: int
    batch_size: int
    number: int = 0
    seed: int = 0
    shuffle: bool = True

    @property
    def steps(self) -> int:
        return ceil_div(self.rows, self.batch_size)

    def filled(self, step: int, slots: range) -> int:
        """How many of `slots` hold a row in that step."""
        return max(0, min(slots.stop, self.rows - step * self.batch_size) - slots.start)

    def permutation(self) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.rows)
        return generator(self.seed, Purpose.ROWS, self.number).permutation(self.rows)


class Read(NamedTuple):
    """Positions within one block."""

    start: int
    stop: int
    lane: int
    until: int  # The lane wants the block up to here, in its next rounds.


class Round(NamedTuple):
    steps: range
    reads: list[Read]  # Laid end to end, they make the round's pool of rows.
    picks: np.ndarray  # For each step and slot, a row of the pool.


class _Rounds:
    """The rounds of one epoch, as seen by whoever serves `slots`."""

    def __init__(self, epoch: Epoch, slots: range, round_rows: int) -> None:
        self.epoch, self.slots = epoch, slots
        self.count = ceil_div(epoch.steps, max(1, round_rows // epoch.batch_size))
        self.steps_each = ceil_div(epoch.steps, self.count)

    def _steps(self, number: int) -> range:
        first = number * self.steps_each
        return range(first, min(first + self.steps_each, self.epoch.steps))


class InOrder(_Rounds):
    """Batch t is positions tB to tB + B - 1."""

    def __init__(self, epoch: Epoch, slots: range, round_rows: int, edges: np.ndarray) -> None:
        super().__init__(epoch, slots, round_rows)
        self._edges = edges
        self.lanes = range(1)
        skipped = epoch.batch_size - len(slots)
        # Other ranks' rows are worth skipping only if that skips whole blocks.
        self._reads_slices = skipped * (len(edges) - 1) > epoch.rows
        self.pool_rows = self.steps_each * (len(slots) if self._reads_slices else epoch.batch_size)

    def round(self, number: int) -> Round:
        steps, size, slots = self._steps(number), self.epoch.batch_size, self.slots
        if self._reads_slices:
            spans = [(step * size + slots.start, step * size + slots.stop) for step in steps]
        else:
            spans = [(steps[0] * size + slots.start, steps[-1] * size + slots.stop)]
        reads = [
            Read(start, stop, 0, int(self._edges[block + 1]))
            for span in spans
            for block, start, stop in cut(self._edges, span[0], min(span[1], self.epoch.rows))
        ]
        stride = len(slots) if self._reads_slices else size
        return Round(steps, reads, np.arange(len(steps))[:, None] * stride + np.arange(len(slots)))


class InLanes(_Rounds):
    """Each batch mixes as many distant places as there are lanes."""

    def __init__(
        self, epoch: Epoch, slots: range, round_rows: int, edges: np.ndarray, lanes: int
    ) -> None:
        super().__init__(epoch, slots, round_rows)
        self._all_lanes = lanes = min(lanes, epoch.batch_size)
        blocks = generator(epoch.seed, Purpose.BLOCKS, epoch.number).permutation(len(edges) - 1)
        self._block_starts = edges[blocks]
        self._sequence = edges_of(np.diff(edges)[blocks])
        self.lanes = range(self._lane_of(slots[0]), self._lane_of(slots[-1]) + 1)
        width = self._slots_of(self.lanes[-1]).stop - self._slots_of(self.lanes[0]).start
        self.pool_rows = self.steps_each * width

    def round(self, number: int) -> Round:
        epoch, steps = self.epoch, self._steps(number)

        # Lanes share one shuffle, each entering it at a random point: as good, and far cheaper.
        @cache
        def shuffle_twice_over(rows: int) -> np.ndarray:
            stream = generator(epoch.seed, Purpose.WINDOW, epoch.number, number)
            return np.tile(stream.permutation(rows), 2)

        stream = generator(epoch.seed, Purpose.ROTATION, epoch.number, number)
        entries = stream.random_sample(self._all_lanes)
        first_slot = self._slots_of(self.lanes[0]).start
        picks = np.empty((self.pool_rows // self.steps_each, len(steps)), np.int64)
        reads, pooled = [], 0
        for lane in self.lanes:
            slots = self._slots_of(lane)
            begin, end = self._stretch_start(slots.start), self._stretch_start(slots.stop)
            start = begin + steps.start * len(slots)
            stop = min(begin + steps.stop * len(slots), end)
            reads += self._reads(lane, start, stop, end)
            rows, window = stop - start, np.zeros((len(steps), len(slots)), np.int64)
            entry = int(entries[lane] * rows)
            np.add(shuffle_twice_over(rows)[entry : entry + rows], pooled, window.ravel()[:rows])
            picks[slots.start - first_slot : slots.stop - first_slot] = window.T
            pooled += rows
        mine = picks[self.slots.start - first_slot : self.slots.stop - first_slot]
        return Round(steps, reads, np.ascontiguousarray(mine.T))

    def _slots_of(self, lane: int) -> range:
        return share(self.epoch.batch_size, lane, self._all_lanes)

    def _lane_of(self, slot: int) -> int:
        narrow, wide_lanes = divmod(self.epoch.batch_size, self._all_lanes)
        return max(slot // (narrow + 1), (slot - wide_lanes) // narrow)

    def _stretch_start(self, slot: int) -> int:
        """How many rows the slots before this one serve in the whole epoch."""
        last_step = self.epoch.steps - 1
        return slot * last_step + self.epoch.filled(last_step, range(slot))

    def _reads(self, lane: int, start: int, stop: int, end: int) -> list[Read]:
        reads = []
        for place, low, high in cut(self._sequence, start, stop):
            shift = int(self._block_starts[place] - self._sequence[place])
            until = min(int(self._sequence[place + 1]), end)
            reads.append(Read(low + shift, high + shift, lane, until + shift))
        return reads


def cut(edges: np.ndarray, start: int, stop: int) -> list[tuple[int, int, int]]:
    """The range cut at `edges`: each piece's number between the edges, its start and its stop."""
    if start >= stop:
        return []
    first, last = int(edges.searchsorted(start, "right")), int(edges.searchsorted(stop))
    cuts = [start, *edges[first:last].tolist(), stop]
    return [(first - 1 + i, cuts[i], cuts[i + 1]) for i in range(len(cuts) - 1)]
