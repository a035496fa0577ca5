"""Rows that are windows over the stored frames: where each starts, and which frames it needs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from hpctrain.base.errors import InputError, TooLittleData, listing
from hpctrain.data.fields import Field
from hpctrain.data.reader.catalog import BatchField, Catalog
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.timeline import Timeline, frame_times, is_packed, time_axis
from hpctrain.data.sizing import edges_of
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.clocks import ClockColumn
from hpctrain.data.sources.times import TimeStep, advanced, calendar_of, dates_of


class Windows:
    """A catalog of windows, which numbers them as a `Catalog` numbers stored rows.

    Windows stay inside a *segment*: frames that follow each other without a jump in time. For the
    order and for splits, a segment is a trajectory.

    Attributes:
        stored: The catalog of the frames.
        span: The frames from a window's first to its last. Computed fields may reach further.
        segment_edges: The frame at which each segment starts, and at which the last ends.
        assumed_step: The time between frames that a trained model expects. It stands in for the
            data's own, which a single frame does not have.
    """

    assumed_step: TimeStep | None = None

    def __init__(
        self, stored: Catalog, fields: Mapping[str, Field], series: bool = False, stride: int = 1
    ) -> None:
        """Lay windows over `stored`. `fields` are its fields, but may have other `steps`."""
        self.stored, self.fields, self.series, self.stride = stored, fields, series, stride
        self.files, self.groups, self.chunk_rows = stored.files, stored.groups, stored.chunk_rows
        self.outputs = {
            name: with_frames(output, list(fields.values())[output.column].steps)
            for name, output in stored.outputs.items()
        }
        columns = zip(fields.values(), stored.groups[0][1].columns, strict=True)
        self._read_fields = [field for field, one in columns if not isinstance(one, ClockColumn)]
        self.span = max(field.steps[-1] + 1 if field.steps else 1 for field in self._read_fields)
        is_in_time = series or any(field.steps for field in fields.values())
        self.timeline = Timeline(stored.groups if is_in_time else [], series)
        self.segment_edges = self._segment_edges() if is_in_time else stored.trajectory_edges
        lengths = np.diff(self.segment_edges)
        self.trajectory_edges = edges_of(np.maximum(lengths - self.span + stride, 0) // stride)
        if len(stored) and not len(self):
            self._require_forcings(int(lengths.max()))
            raise TooLittleData(
                f"A window of {self.span} steps is longer than the longest trajectory, which "
                f"has {lengths.max()}. Shorten it, or check row_axis, trajectory_axis and series. "
                f"{self._jumps() or ''}".rstrip()
            )
        self.group_edges = self.before(stored.group_edges)
        # A segment over several groups counts for the first.
        is_as_stored = self.segment_edges is stored.trajectory_edges
        firsts = self.segment_edges[:-1].searchsorted(stored.group_edges[:-1])
        self.trajectories = (
            stored.trajectories if is_as_stored else np.diff(firsts, append=len(lengths))
        )

    def __len__(self) -> int:
        return int(self.trajectory_edges[-1])

    @property
    def file_edges(self) -> np.ndarray:
        """A window belongs to the file in which it starts."""
        return self.before(self.stored.file_edges)

    @property
    def doubts(self) -> list[str]:
        return [*self.stored.doubts, *filter(None, (self._jumps(), self._unused()))]

    def starts(self, rows: np.ndarray) -> np.ndarray:
        """Return the first frame of each of these windows."""
        segments = self.trajectory_edges.searchsorted(rows, "right") - 1
        return self.segment_edges[segments] + (rows - self.trajectory_edges[segments]) * self.stride

    def before(self, frames: np.ndarray) -> np.ndarray:
        """Return how many windows start before each of these frames."""
        edges = self.trajectory_edges
        segments = np.minimum(self.segment_edges.searchsorted(frames, "right"), len(edges) - 1) - 1
        within = -((self.segment_edges[segments] - frames) // self.stride)
        return np.minimum(edges[segments] + within, edges[segments + 1])

    def inside(self, frames: Selection) -> Selection:
        """Select the windows that lie wholly in these frames."""
        return Selection(
            self.before(frames.starts), self.before(np.maximum(frames.stops - self.span + 1, 0))
        )

    def frames_of(self, rows: np.ndarray, outputs: Iterable[BatchField]) -> Selection:
        """Select the frames that these windows take of these fields.

        A constant is read at the first frame of its trajectory.
        """
        starts, offsets = self.starts(rows), _offsets(outputs := list(outputs), self.span)
        if outputs[0].field.constant:
            starts = self.trajectory_starts(starts)
        runs, reach = (
            Selection.covering(starts, starts + 1),
            Selection.covering(offsets, offsets + 1),
        )
        return Selection.covering(
            runs.starts[:, None] + reach.starts, runs.stops[:, None] + reach.stops - 1
        )

    def times_ahead(self, rows: np.ndarray, offsets: range) -> Axis:
        """Return the times of some frames of these windows, which go on after the data ends."""
        starts = self.starts(rows)
        lasts = self.segment_edges[self.segment_edges.searchsorted(starts, "right")] - 1
        frames = starts[:, None] + np.array(offsets)
        known = np.minimum(frames, lasts[:, None])
        if self._times is None or (step := self.timeline.step or self.assumed_step) is None:
            raise InputError(
                "The times of the steps ahead are unknown, since the data has no one time step "
                "and calendar. Give at least two steps in a row, all in one calendar."
            )
        times = self._times.part(known)
        return times._replace(values=advanced(times, step, frames - known), bounds=None)

    @cached_property
    def _times(self) -> Axis | None:
        return frame_times(self.groups)

    def trajectory_starts(self, frames: np.ndarray) -> np.ndarray:
        """Return the first frame of the trajectory that holds each of these frames."""
        edges = self.stored.trajectory_edges
        return edges[edges.searchsorted(frames, "right") - 1]

    @cached_property
    def sources(self) -> dict[str, str]:
        """The name of the first field that reads the same values, by field. They are held once."""
        firsts: dict[object, str] = {}
        return {
            name: firsts.setdefault(
                (with_frames(output, None)._replace(column=0), output.gives_lengths), name
            )
            for name, output in self.outputs.items()
        }

    def row_bytes(self) -> int:
        """Return the mean size of a window, when each frame and constant is held once."""
        held = [with_frames(self.outputs[name], None) for name in set(self.sources.values())]
        offsets, counts = _offsets(self.outputs.values(), self.span), np.diff(self.trajectory_edges)
        counts = counts[counts > 0]
        # Once under way, a window adds a frame for each place that its frames have in a stride.
        added = len(np.unique(offsets % self.stride))
        frames = np.minimum((counts - 1) * added + self.span, counts * len(offsets)).sum()
        trajectories = min(len(self), int(self.stored.trajectories.sum()))
        total = sum(
            o.measured_row_bytes * int(trajectories if o.field.constant else frames) for o in held
        )
        return math.ceil(total / max(1, len(self)))

    def _segment_edges(self) -> np.ndarray:
        stored, timeline = self.stored, self.timeline
        if not (timeline.jumps or timeline.goes_on.any()):
            return stored.trajectory_edges
        joins = np.setdiff1d(stored.group_edges[:-1], stored.group_edges[:-1][~timeline.goes_on])
        edges = [np.setdiff1d(stored.trajectory_edges, joins[joins < len(stored)])]
        for number, places in timeline.jumps.items():
            starts = np.arange(stored.trajectories[number]) * stored.trajectory_rows[number]
            edges.append((stored.group_edges[number] + starts[:, None] + places).ravel())
        return np.unique(np.concatenate(edges))

    def _require_forcings(self, longest: int) -> None:
        """Name the inputs of a forecast that are needed for more frames than the data has."""
        stepped = [(field.path, field.steps) for field in self._read_fields if field.steps]
        lacking = [path for path, steps in stepped if steps[-1] >= longest]
        if 0 < len(lacking) < len(stepped) and all(steps[0] == 0 for _, steps in stepped):
            causes = " ".join(filter(None, (*self.stored.doubts, self._jumps())))
            raise InputError(
                f"The forecast needs {self.span} steps of {listing(map(repr, lacking))}, and the "
                f"data has {longest} in a row. The model does not predict this forcing, so give it "
                "for the steps ahead too, in a file of its own or with NaN there for the other "
                f"fields. Or shorten the rollout. {causes}".rstrip()
            )

    def _jumps(self) -> str | None:
        """Return a warning if time jumps somewhere."""
        places = [(n, int(frames[0]), len(frames)) for n, frames in self.timeline.jumps.items()]
        if self.series:
            filled = np.flatnonzero(self.stored.trajectory_rows)[1:].tolist()
            places += [(number, 0, 1) for number in filled if not self.timeline.goes_on[number]]
        else:  # Where `pack` has joined trajectories, no more is lost than before.
            places = [p for p in places if not is_packed(self.groups[p[0]][1])]
        if not places:
            return None
        (number, frame, _), count = min(places), sum(count for *_, count in places)
        others = f", and in {count - 1:,} more place(s)" if count > 1 else ""
        file, group = self.groups[number]
        where = f"In {file.path}, time jumps before step {frame:,}"
        if self.stored.files[0].join and (axis := time_axis(group)) and axis.values is not None:
            # The steps of joined files are not those of any one file.
            time = (dates_of(axis) if calendar_of(axis) else axis.values)[frame]
            where = f"In the joined files, time jumps before {time}"
        return (
            f"{where}{others}. No window spans a jump. "
            "To take the steps as they are stored, set decode to false."
        )

    def _unused(self) -> str | None:
        """Return a warning if some files or trajectories are too short for any window."""
        is_used = np.diff(self.trajectory_edges) > 0
        used = Selection(self.segment_edges[:-1][is_used], self.segment_edges[1:][is_used])
        edges = self.stored.file_edges
        unused = np.flatnonzero((np.diff(used.positions_of(edges)) == 0) & (np.diff(edges) > 0))
        if len(unused):
            names = listing((self.files[number].path for number in unused), 3)
            return (
                f"Nothing is used of {names}, whose steps are too few for a window of {self.span}."
            )
        if short := int((~is_used & (np.diff(self.segment_edges) > 0)).sum()):
            return f"{short:,} trajectories are shorter than a window of {self.span}, and not used."
        return None


def with_frames(output: BatchField, frames: range | None) -> BatchField:
    """Return the field with other frames in its window, or with None as a single frame."""
    return output._replace(field=replace(output.field, steps=frames))


def _offsets(outputs: Iterable[BatchField], span: int) -> np.ndarray:
    """Return the stored frames that any of the fields takes, counted from a window's first."""
    taken = (range(1) if o.field.constant else o.field.steps or range(1) for o in outputs)
    return np.unique(np.concatenate([np.array(frames) for frames in taken]).clip(max=span - 1))
