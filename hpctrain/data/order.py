"""The rows that make up each batch, by pure arithmetic: no file, communicator or rank count.

Data in memory is fully permuted. Data that streams is cut into blocks, and the blocks are
permuted. A batch's slots are divided among *lanes*, and each lane walks its own path through the
permuted blocks. The epoch proceeds in *rounds* of a fixed number of steps; in each round a lane
reads the rows that it will need and serves them shuffled.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from hpctrain.data.sizing import ceil_div, edges_of, share

# Checkpoints record this. It rises with any change to the rows that a batch holds.
ORDER_VERSION = 2


class OrderRules(NamedTuple):
    """The rules in which the versions of the order differ. A run keeps those that it began with.

    Attributes:
        measures_text: Long text counts against the budget at its real length.
        shares_frames: A frame that several windows share counts against the budget once.
        joins_trajectories: A block may hold several trajectories, if there are very many.
        adds_lanes: A large batch gets more lanes.
        splits_by_length: Trajectories are held out by length, if their count misses the fraction.
    """

    measures_text: bool
    shares_frames: bool
    joins_trajectories: bool
    adds_lanes: bool
    splits_by_length: bool


RULES_BY_VERSION = {
    1: OrderRules(False, False, False, False, False),
    2: OrderRules(True, True, True, True, True),
}
CURRENT_RULES = RULES_BY_VERSION[ORDER_VERSION]


class Purpose(IntEnum):
    """The uses of random numbers. Checkpoints rely on these values, so they never change."""

    SPLIT = 1
    ROWS = 2
    BLOCKS = 3
    WINDOW = 4
    ROTATION = 5
    CROP = 6


def generator(seed: int, purpose: Purpose, *place: int) -> np.random.RandomState:
    """Return one of many independent random streams that come from one seed."""
    # numpy freezes the algorithms of RandomState and not those of Generator,
    # and a run must resume in the same order after numpy is upgraded.
    sequence = np.random.SeedSequence(seed, spawn_key=(purpose, *place))
    return np.random.RandomState(np.random.PCG64(sequence))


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
        """Return how many of `slots` hold a row in that step."""
        return max(0, min(slots.stop, self.rows - step * self.batch_size) - slots.start)

    def permutation(self, places: np.ndarray | None = None) -> np.ndarray:
        """Return the order of rows that are all in memory, as their `places` there if given."""
        order = np.arange(self.rows) if places is None else places.copy()
        if self.shuffle:
            generator(self.seed, Purpose.ROWS, self.number).shuffle(order)
        return order


class Read(NamedTuple):
    """A run of positions within one block, which one lane needs in a round."""

    start: int
    stop: int
    lane: int
    until: int  # The lane wants the block up to here, in its next rounds.


class Round(NamedTuple):
    """Some steps whose rows are read together."""

    steps: range
    reads: Iterator[Read]  # Laid end to end, they make the round's pool of rows.
    picks: np.ndarray  # For each step and slot, a row of the pool.

    def only(self, steps: range) -> "Round":
        """Return the round without the steps that are not among `steps`. Its pool is the same."""
        first, stop = max(self.steps.start, steps.start), min(self.steps.stop, steps.stop)
        picks = self.picks[first - self.steps.start : stop - self.steps.start]
        return Round(range(first, stop), self.reads, picks)


class _LanePath(NamedTuple):
    """A lane's part of the permuted blocks, when those are laid end to end."""

    lane: int
    slots: range
    begin: int
    end: int
    edges: memoryview  # Of its blocks. Unlike an array, a memoryview is quick to index.
    shifts: memoryview  # From each of those blocks' places here to their positions.

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        for block, low, high in cut(self.edges, start, stop):
            shift, until = self.shifts[block], min(self.edges[block + 1], self.end)
            yield Read(low + shift, high + shift, self.lane, until + shift)


class Rounds(ABC):
    """The rounds of one epoch, as seen by whoever serves `slots`.

    Attributes:
        lanes: The lanes that feed those slots.
        pool_rows: The most rows that one round reads.
    """

    lanes: range
    pool_rows: int

    def __init__(self, epoch: Epoch, slots: range, round_rows: int) -> None:
        self.epoch, self.slots = epoch, slots
        self.count = ceil_div(epoch.steps, max(1, round_rows // epoch.batch_size))
        self.steps_each = ceil_div(epoch.steps, self.count)

    @abstractmethod
    def round(self, number: int) -> Round:
        """Plan what to read for that round, and where its steps find their rows."""

    def walk(self, steps: range) -> Iterator[Round]:
        """Yield each round that holds some of `steps`, with only those steps and their picks."""
        for number in range(steps[0] // self.steps_each, steps[-1] // self.steps_each + 1):
            yield self.round(number).only(steps)

    def _steps(self, number: int) -> range:
        first = number * self.steps_each
        return range(first, min(first + self.steps_each, self.epoch.steps))


class InOrder(Rounds):
    """The rounds of an epoch without shuffling: batch t is positions tB to tB + B - 1."""

    def __init__(self, epoch: Epoch, slots: range, round_rows: int, edges: np.ndarray) -> None:
        super().__init__(epoch, slots, round_rows)
        self._edges = edges.data
        self.lanes = range(1)
        skipped = epoch.batch_size - len(slots)
        # Other ranks' rows are worth skipping only if that skips whole blocks.
        self._reads_slices = skipped * (len(edges) - 1) > epoch.rows
        self.pool_rows = self.steps_each * (len(slots) if self._reads_slices else epoch.batch_size)

    def round(self, number: int) -> Round:
        steps, size, slots = self._steps(number), self.epoch.batch_size, self.slots
        if self._reads_slices:
            firsts, length = steps, len(slots)
        else:
            firsts, length = steps[:1], (len(steps) - 1) * size + len(slots)
        starts = (step * size + slots.start for step in firsts)
        reads = (
            Read(start, stop, 0, self._edges[block + 1])
            for first in starts
            for block, start, stop in cut(self._edges, first, min(first + length, self.epoch.rows))
        )
        stride = len(slots) if self._reads_slices else size
        return Round(steps, reads, np.arange(len(steps))[:, None] * stride + np.arange(len(slots)))


class InLanes(Rounds):
    """The rounds of a shuffled epoch: each batch mixes one distant place for each lane."""

    def __init__(
        self, epoch: Epoch, slots: range, round_rows: int, edges: np.ndarray, lanes: int
    ) -> None:
        super().__init__(epoch, slots, round_rows)
        self._all_lanes = lanes = min(lanes, epoch.batch_size)
        blocks = generator(epoch.seed, Purpose.BLOCKS, epoch.number).permutation(len(edges) - 1)
        sequence = edges_of(np.diff(edges)[blocks])
        self.lanes = range(self._lane_of(slots[0]), self._lane_of(slots[-1]) + 1)
        self._paths = []
        for lane in self.lanes:
            served = share(epoch.batch_size, lane, lanes)
            begin, end = self._rows_before_slot(served.start), self._rows_before_slot(served.stop)
            mine = slice(sequence.searchsorted(begin, "right") - 1, sequence.searchsorted(end))
            places = sequence[mine.start : mine.stop + 1].copy().data
            shifts = (edges[blocks[mine]] - sequence[mine]).data
            self._paths.append(_LanePath(lane, served, begin, end, places, shifts))
        self._lane_slots = range(self._paths[0].slots.start, self._paths[-1].slots.stop)
        self.pool_rows = self.steps_each * len(self._lane_slots)

    def round(self, number: int) -> Round:
        epoch, steps = self.epoch, self._steps(number)

        # Lanes share one shuffle, each entering it at a random point: as good, and far cheaper.
        @cache
        def shuffle_twice_over(rows: int) -> np.ndarray:
            stream = generator(epoch.seed, Purpose.WINDOW, epoch.number, number)
            return np.tile(stream.permutation(rows), 2)

        stream = generator(epoch.seed, Purpose.ROTATION, epoch.number, number)
        entries = stream.random_sample(self._all_lanes)
        first_slot = self._lane_slots.start
        picks = np.empty((len(steps), len(self._lane_slots)), np.int64)
        reads, pooled = [], 0
        for path in self._paths:
            slots = path.slots
            start = path.begin + steps.start * len(slots)
            stop = min(path.begin + steps.stop * len(slots), path.end)
            reads.append(path.reads(start, stop))
            rows, window = stop - start, np.zeros((len(steps), len(slots)), np.int64)
            entry = int(entries[path.lane] * rows)
            shuffled = shuffle_twice_over(rows)[entry : entry + rows]
            np.add(shuffled, pooled, out=window.ravel()[:rows])
            picks[:, slots.start - first_slot : slots.stop - first_slot] = window
            pooled += rows
        mine = picks[:, self.slots.start - first_slot : self.slots.stop - first_slot]
        return Round(steps, chain.from_iterable(reads), mine)

    def _lane_of(self, slot: int) -> int:
        narrow, wide_lanes = divmod(self.epoch.batch_size, self._all_lanes)
        return max(slot // (narrow + 1), (slot - wide_lanes) // narrow)

    def _rows_before_slot(self, slot: int) -> int:
        """Return how many rows the slots before this one serve in the whole epoch."""
        last_step = self.epoch.steps - 1
        return slot * last_step + self.epoch.filled(last_step, range(slot))


def rounds_of(epoch: Epoch, slots: range, round_rows: int, edges: np.ndarray, lanes: int) -> Rounds:
    """Return the rounds of an epoch over the blocks between `edges`, shuffled or not."""
    if epoch.shuffle:
        return InLanes(epoch, slots, round_rows, edges, lanes)
    return InOrder(epoch, slots, round_rows, edges)


def cut(edges: memoryview, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range at `edges`, and yield the number, the start and the stop of each piece."""
    number = bisect_right(edges, start) - 1
    while start < stop:
        end = min(edges[number + 1], stop)
        yield number, start, end
        number, start = number + 1, end
