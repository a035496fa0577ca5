"""Windows in memory: each frame is read and held once, and a window is copied out of those."""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from hpctrain.base.collectives import Communicator
from hpctrain.data.batch import Batch, aligned, view
from hpctrain.data.grids import Crop
from hpctrain.data.reader.base_table import BaseTable
from hpctrain.data.reader.catalog import BatchField
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.sharing import read_together
from hpctrain.data.reader.threads import InParts, in_one_part
from hpctrain.data.reader.windows import Windows, with_frames
from hpctrain.data.sizing import share
from hpctrain.data.sources.clocks import clock_values

Needs = list[tuple[Selection, list[str]]]  # Frames to read, each with the names of their fields.


class FramePool(NamedTuple):
    """Some frames of some fields in memory, in order."""

    frames: Selection
    values: Batch


# The pool of each field that is read. Fields with the same values share one; see `Windows.sources`.
FramePools = dict[str, FramePool]


class WindowTable(BaseTable[Windows]):
    """A table whose rows are windows, or will be cropped."""

    @cached_property
    def stored(self) -> Table:
        """The table of all stored frames of the fields that are held."""
        windows = self.catalog
        names = dict.fromkeys(windows.sources[name] for name in self.outputs)
        outputs = {name: with_frames(windows.outputs[name], None) for name in names}
        return Table(windows.stored, Selection.first(len(windows.stored)), outputs, self.budget)

    def read(self, start: int, stop: int) -> Batch:
        rows = self.selection.rows_at(np.arange(start, stop))
        return self.cut(self.load(self.needs(rows)), rows) if len(rows) else self.allocate(0)

    def only(self, frames: Mapping[str, range | None]) -> "WindowTable":
        """Return a table for reading other frames of some fields, without a new plan."""
        other = copy.copy(self)
        other.stored, other.outputs = (
            self.stored,
            {n: with_frames(self.outputs[n], some) for n, some in frames.items()},
        )
        return other

    def needs(self, rows: np.ndarray) -> Needs:
        """Return the frames that these windows take: of the varying fields, and of constants."""
        found = []
        for is_constant in (False, True):
            ours = {n: o for n, o in self.outputs.items() if o.field.constant == is_constant}
            if ours and len(rows):
                names = list(dict.fromkeys(self.catalog.sources[name] for name in ours))
                found.append((self.catalog.frames_of(rows, ours.values()), names))
        return found

    def size_of(self, needs: Needs) -> int:
        outputs = self.stored.outputs
        return sum(
            len(frames) * outputs[n].measured_row_bytes for frames, names in needs for n in names
        )

    def load(self, needs: Needs, in_parts: InParts = in_one_part) -> FramePools:
        """Read the frames that `needs` lists."""
        held: FramePools = {}
        for frames, names in needs:
            values = self.stored.allocate(len(frames), self.stored.outputs.keys() - names)
            pool = FramePool(frames, values)
            in_parts(partial(self._read_part, pool))
            held |= dict.fromkeys(names, pool)
        return held

    def _read_part(self, pool: FramePool, part: int, parts: int) -> None:
        if mine := share(len(pool.frames), part, parts):
            frames = pool.frames.within(Selection(np.array([mine.start]), np.array([mine.stop])))
            self.stored.read_rows(frames, view(pool.values, mine.start, mine.stop))

    def load_together(self, comm: Communicator) -> FramePools:
        """Read all frames that the table needs, into one copy for each node. Collective."""
        held: FramePools = {}
        for frames, names in self.needs(self.selection.rows()):
            outputs = {name: self.stored.outputs[name] for name in names}
            table = self.stored.changed(selection=frames, outputs=outputs)
            held |= dict.fromkeys(names, FramePool(frames, read_together(table, comm)))
        return held

    def cut(
        self,
        held: FramePools,
        rows: np.ndarray,
        crop: Crop | None = None,
        corners: np.ndarray | None = None,
    ) -> Batch:
        """Return a copy of these windows, or of the patch of each at its corner."""
        batch = Batch({}, rows)
        for name, output, frames in self.frames(rows):
            steps = output.field.steps
            if steps and steps[-1] >= self.catalog.span:  # Only a computed field reaches so far.
                batch[name] = clock_values(output.field.path, self.catalog.times_ahead(rows, steps))
                continue
            pool = held[source := self.catalog.sources[name]]
            values, places = pool.values[source], pool.frames.positions_of(frames)
            if crop is None or corners is None:
                batch[name] = values.take(places, axis=0)
                continue
            shape = (*places.shape, *crop.shape_of(name, output.frame_shape))
            patches = batch[name] = aligned(shape, output.dtype)
            for row, corner in enumerate(corners.tolist()):
                box = crop.box(name, output.frame_shape, corner)
                patches[row] = values[(places[row], *(slice(s.start, s.stop) for s in box))]
        return batch

    def frames(self, rows: np.ndarray) -> Iterator[tuple[str, BatchField, np.ndarray]]:
        """Yield each field with the numbers of the stored frames that it takes for these rows."""
        starts = self.catalog.starts(rows)
        for name, output in self.outputs.items():
            frames, is_constant = output.field.steps, output.field.constant
            firsts = self.catalog.trajectory_starts(starts) if is_constant else starts
            if frames is None:
                yield name, output, firsts
            else:
                offsets = np.zeros(len(frames), np.int64) if is_constant else np.array(frames)
                yield name, output, firsts[:, None] + offsets
