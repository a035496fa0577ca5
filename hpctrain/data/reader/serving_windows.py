"""From an epoch and a rank to that rank's windows or patches: out of memory, or round by round."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from hpctrain.data.batch import Batch, view
from hpctrain.data.grids import Crop
from hpctrain.data.order import Epoch, InLanes
from hpctrain.data.reader import patches
from hpctrain.data.reader.window_table import FramePools, Map, WindowTable
from hpctrain.data.sizing import in_lists

_CUT_BYTES = 2**18  # Small batches are cut out this much at a time.
_Steps = list[np.ndarray]  # The rows of each of some steps.
_Load = Callable[[int, Map], Iterator[Batch]]  # Reads in so many parts, and then gives batches.


class WindowServer:
    """Gives the rows in `slots` for each of an epoch's `steps`."""

    def __init__(
        self, table: WindowTable, crop: Crop | None, epoch: Epoch, slots: range, steps: range
    ) -> None:
        self._table, self._crop, self._epoch = table, crop, epoch
        self._slots, self._steps = slots, steps
        self._step_bytes = (
            len(slots) * sum(o.measured_row_bytes for o in table.outputs.values()) or 1
        )

    def from_memory(self, held: FramePools) -> Iterator[Batch]:
        for some in self._permuted(max(1, _CUT_BYTES // self._step_bytes)):
            yield from self._cut(held, some)

    def streamed(self, lanes: int, readers: int) -> Iterator[Batch]:
        """With `readers`, threads read a round ahead."""
        blocks, epoch = self._table.blocks, self._epoch
        if epoch.shuffle and not blocks.fits_in_memory:
            rounds = self._in_lanes(lanes)
        else:
            rounds = self._permuted(max(1, blocks.round_rows // epoch.batch_size))
        # Two pools are alive while one is read ahead.
        room = int(self._table.room * (0.45 if readers else 0.8))
        if self._crop and patches.reading_patches_pays(self._table, self._crop):
            at_once = max(1, room // 2 // self._step_bytes)
            loads = (
                partial(self._patches, some)
                for steps in rounds
                for some in in_lists(steps, at_once)
            )
            yield from _served(loads, readers)
        else:
            yield from _served(
                (load for steps in rounds for load in self._loads(steps, room)), readers
            )

    def _permuted(self, at_once: int) -> Iterator[_Steps]:
        epoch, slots = self._epoch, self._slots
        order = epoch.permutation() if epoch.shuffle else None
        for some in in_lists(self._steps, at_once):
            places = np.array(some)[:, None] * epoch.batch_size + np.arange(slots.start, slots.stop)
            places = np.minimum(places, epoch.rows - 1)
            yield self._rows(some[-1], places if order is None else order[places])

    def _in_lanes(self, lanes: int) -> Iterator[_Steps]:
        blocks, steps = self._table.blocks, self._steps
        order = InLanes(self._epoch, self._slots, blocks.round_rows, blocks.edges, lanes)
        for number in range(steps[0] // order.steps_each, steps[-1] // order.steps_each + 1):
            plan = order.round(number)
            pool = np.concatenate(
                [np.arange(0), *(np.arange(r.start, r.stop) for r in plan.reads), [0]]
            )
            first, stop = max(plan.steps.start, steps.start), min(plan.steps.stop, steps.stop)
            yield self._rows(
                stop - 1, pool[plan.picks[first - plan.steps.start : stop - plan.steps.start]]
            )

    def _rows(self, last_step: int, positions: np.ndarray) -> _Steps:
        """From a line of positions for each step. Only the epoch's last step can be short."""
        *full, last = self._table.selection.rows_at(positions)
        return [*full, last[: self._epoch.filled(last_step, self._slots)]]

    def _loads(self, steps: _Steps, room: int) -> Iterator[_Load]:
        """One, unless the windows share too few of their steps to fit."""
        needs = self._table.needs(np.concatenate(steps))
        if len(steps) > 1 and self._table.size_of(needs) > room:
            yield from self._loads(steps[: len(steps) // 2], room)
            yield from self._loads(steps[len(steps) // 2 :], room)
        else:
            yield lambda parts, each: self._cut(self._table.load(needs, parts, each), steps)

    def _cut(self, held: FramePools, steps: _Steps) -> Iterator[Batch]:
        for some in in_lists(steps, max(1, _CUT_BYTES // self._step_bytes)):
            rows = np.concatenate(some)
            cut = (
                self._table.cut(held, rows, self._crop, self._corners(rows))
                if len(rows)
                else self._none()
            )
            yield from _by_step(cut, some)

    def _patches(self, steps: _Steps, _parts: int, _each: Map) -> Iterator[Batch]:
        corners = self._corners(rows := np.concatenate(steps))
        assert self._crop and corners is not None
        found = (
            patches.read_patches(self._table, rows, self._crop, corners)
            if len(rows)
            else self._none()
        )
        return _by_step(found, steps)

    def _corners(self, rows: np.ndarray) -> np.ndarray | None:
        return (
            self._crop.corners(self._epoch.seed, self._epoch.number, rows) if self._crop else None
        )

    def _none(self) -> Batch:
        """No rows, in the shape of those that may be joined to them."""
        batch = self._table.allocate(0)
        if self._crop:
            for name, output, steps in self._table.steps(batch.index):
                patch = self._crop.shape_of(name, output.frame_shape)
                batch[name] = batch[name].reshape(*steps.shape, *patch)
        return batch


def _by_step(batch: Batch, steps: _Steps) -> Iterator[Batch]:
    start = 0
    for rows in steps:
        yield view(batch, start, start := start + len(rows))


def _served(loads: Iterator[_Load], readers: int) -> Iterator[Batch]:
    if not readers:
        for load in loads:
            yield from load(1, map)
        return
    with ThreadPoolExecutor(readers + 1, "hpctrain-reader") as threads:
        ready: Iterator[Batch] = iter(())
        for load in loads:
            coming = threads.submit(load, readers, threads.map)
            yield from ready
            ready = coming.result()
        yield from ready
