"""Windows in memory: each step is read and held once, and a window is copied out of those."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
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
from hpctrain.data.reader.windows import Windows, with_frames
from hpctrain.data.sizing import share

Map = Callable[[Callable[[int], None], range], Iterable[None]]  # such as an executor's


class FramePool(NamedTuple):
    """Some steps of some fields, in order."""

    steps: Selection
    values: Batch


# By the name of each field that others take their values from.
FramePools = dict[str, FramePool]


class WindowTable(BaseTable[Windows]):
    """Rows that are windows, or that will be cropped."""

    @cached_property
    def stored(self) -> Table:
        """All steps of the fields that are held."""
        windows = self.catalog
        names = dict.fromkeys(windows.sources[name] for name in self.outputs)
        outputs = {name: with_frames(windows.outputs[name], None) for name in names}
        return Table(windows.stored, Selection.first(len(windows.stored)), outputs, self.budget)

    def read(self, start: int, stop: int) -> Batch:
        rows = self.selection.rows_at(np.arange(start, stop))
        return self.cut(self.load(self.needs(rows)), rows) if len(rows) else self.allocate(0)

    def only(self, steps: Mapping[str, range | None]) -> "WindowTable":
        """For reading other steps of some fields, without a new plan."""
        other = copy.copy(self)
        other.stored, other.outputs = (
            self.stored,
            {n: with_frames(self.outputs[n], some) for n, some in steps.items()},
        )
        return other

    def needs(self, rows: np.ndarray) -> list[tuple[Selection, list[str]]]:
        """The steps that these windows take, of the fields that vary and of the constants."""
        found = []
        for is_constant in (False, True):
            ours = {n: o for n, o in self.outputs.items() if o.field.constant == is_constant}
            if ours and len(rows):
                names = list(dict.fromkeys(self.catalog.sources[name] for name in ours))
                found.append((self.catalog.frames_of(rows, ours.values()), names))
        return found

    def size_of(self, needs: list[tuple[Selection, list[str]]]) -> int:
        outputs = self.stored.outputs
        return sum(
            len(steps) * outputs[n].measured_row_bytes for steps, names in needs for n in names
        )

    def load(
        self, needs: list[tuple[Selection, list[str]]], parts: int = 1, each: Map = map
    ) -> FramePools:
        """`each` may read the parts at the same time."""
        held: FramePools = {}
        for steps, names in needs:
            pool = FramePool(
                steps, self.stored.allocate(len(steps), self.stored.outputs.keys() - names)
            )

            def read_part(number: int, pool: FramePool = pool) -> None:
                if mine := share(len(pool.steps), number, parts):
                    part = pool.steps.within(
                        Selection(np.array([mine.start]), np.array([mine.stop]))
                    )
                    self.stored.read_rows(part, view(pool.values, mine.start, mine.stop))

            list(each(read_part, range(parts)))
            held |= dict.fromkeys(names, pool)
        return held

    def load_together(self, comm: Communicator) -> FramePools:
        """All that the table needs, in one copy for each node. Collective."""
        held: FramePools = {}
        for steps, names in self.needs(self.selection.rows()):
            outputs = {name: self.stored.outputs[name] for name in names}
            table = self.stored.changed(selection=steps, outputs=outputs)
            held |= dict.fromkeys(names, FramePool(steps, read_together(table, comm)))
        return held

    def cut(
        self,
        held: FramePools,
        rows: np.ndarray,
        crop: Crop | None = None,
        corners: np.ndarray | None = None,
    ) -> Batch:
        """A copy of these windows, or of the patch of each at its corner."""
        batch = Batch({}, rows)
        for name, output, steps in self.steps(rows):
            pool = held[source := self.catalog.sources[name]]
            values, places = pool.values[source], pool.steps.positions_of(steps)
            if crop is None or corners is None:
                batch[name] = values.take(places, axis=0)
                continue
            shape = (*places.shape, *crop.shape_of(name, output.frame_shape))
            patches = batch[name] = aligned(shape, output.dtype)
            for row, corner in enumerate(corners.tolist()):
                box = crop.box(name, output.frame_shape, corner)
                patches[row] = values[(places[row], *(slice(s.start, s.stop) for s in box))]
        return batch

    def steps(self, rows: np.ndarray) -> Iterator[tuple[str, BatchField, np.ndarray]]:
        """For each field, the stored step of each of its rows, or of each step of those."""
        starts = self.catalog.starts(rows)
        for name, output in self.outputs.items():
            steps, is_constant = output.field.steps, output.field.constant
            firsts = self.catalog.trajectory_starts(starts) if is_constant else starts
            if steps is None:
                yield name, output, firsts
            else:
                yield name, output, firsts[:, None] + np.array(steps) * (not is_constant)
