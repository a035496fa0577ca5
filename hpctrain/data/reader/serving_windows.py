"""Serves a rank's windows or patches of an epoch: out of memory, or round by round."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from hpctrain.data.batch import Batch, view
from hpctrain.data.grids import Crop
from hpctrain.data.order import Epoch, InLanes
from hpctrain.data.reader import patches
from hpctrain.data.reader.threads import InParts, LoadedRounds, serve_rounds
from hpctrain.data.reader.window_table import FramePools, WindowTable
from hpctrain.data.sizing import in_lists

_CUT_BYTES = 2**18  # Small batches are cut out this much at a time.
_Steps = list[np.ndarray]  # The rows of each of some steps.


class WindowServer:
    """Serves the windows in `slots` for each of an epoch's `steps`."""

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
        """Yield the batches from the files, round by round."""
        # Two pools are alive while one is read ahead.
        room = int(self._table.room * (0.45 if readers else 0.8))
        return serve_rounds(partial(self._load_each, lanes, room), readers)

    def _load_each(self, lanes: int, room: int, in_parts: InParts) -> LoadedRounds:
        blocks, epoch = self._table.blocks, self._epoch
        if epoch.shuffle and not blocks.fits_in_memory:
            rounds = self._in_lanes(lanes)
        else:
            rounds = self._permuted(max(1, blocks.round_rows // epoch.batch_size))
        reads_patches = self._crop and patches.reading_patches_pays(self._table, self._crop)
        for steps in rounds:
            if reads_patches:
                yield from map(
                    self._patches, in_lists(steps, max(1, room // 2 // self._step_bytes))
                )
            else:
                yield from self._load(steps, room, in_parts)

    def _permuted(self, at_once: int) -> Iterator[_Steps]:
        epoch, slots = self._epoch, self._slots
        order = epoch.permutation() if epoch.shuffle else None
        for some in in_lists(self._steps, at_once):
            places = np.array(some)[:, None] * epoch.batch_size + np.arange(slots.start, slots.stop)
            places = np.minimum(places, epoch.rows - 1)
            yield self._rows(some[-1], places if order is None else order[places])

    def _in_lanes(self, lanes: int) -> Iterator[_Steps]:
        blocks = self._table.blocks
        order = InLanes(self._epoch, self._slots, blocks.round_rows, blocks.edges, lanes)
        for plan in order.walk(self._steps):
            runs = [np.arange(read.start, read.stop) for read in plan.reads]
            pool = np.concatenate([*runs, [0]])  # The empty slots of a short step pick a row too.
            yield self._rows(plan.steps[-1], pool[plan.picks])

    def _rows(self, last_step: int, positions: np.ndarray) -> _Steps:
        """Turn a line of positions for each step into rows. Only an epoch's last is short."""
        *full, last = self._table.selection.rows_at(positions)
        return [*full, last[: self._epoch.filled(last_step, self._slots)]]

    def _load(self, steps: _Steps, room: int, in_parts: InParts) -> LoadedRounds:
        """Read the frames of these steps: in one go if they fit `room`, and else in halves."""
        needs = self._table.needs(np.concatenate(steps))
        if len(steps) > 1 and self._table.size_of(needs) > room:
            yield from self._load(steps[: len(steps) // 2], room, in_parts)
            yield from self._load(steps[len(steps) // 2 :], room, in_parts)
        else:
            yield self._cut(self._table.load(needs, in_parts), steps)

    def _cut(self, held: FramePools, steps: _Steps) -> Iterator[Batch]:
        for some in in_lists(steps, max(1, _CUT_BYTES // self._step_bytes)):
            rows = np.concatenate(some)
            cut = (
                self._table.cut(held, rows, self._crop, self._corners(rows))
                if len(rows)
                else self._none()
            )
            yield from _by_step(cut, some)

    def _patches(self, steps: _Steps) -> Iterator[Batch]:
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
        """Return a batch without rows, in the shape of the batches that may be joined to it."""
        batch = self._table.allocate(0)
        if self._crop:
            for name, output, frames in self._table.frames(batch.index):
                patch = self._crop.shape_of(name, output.frame_shape)
                batch[name] = batch[name].reshape(*frames.shape, *patch)
        return batch


def _by_step(batch: Batch, steps: _Steps) -> Iterator[Batch]:
    start = 0
    for rows in steps:
        yield view(batch, start, start := start + len(rows))
