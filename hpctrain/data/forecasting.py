"""Windows, patches, times and axes of a data set's fields, for hpctrain's own use."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpctrain.base.collectives import Communicator
from hpctrain.data.dataset import ShardedDataset, with_reader
from hpctrain.data.grids import Crop, FrameShape
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.splitting import frames_under
from hpctrain.data.reader.timeline import conversion_of, time_axis, times_of
from hpctrain.data.reader.window_table import WindowTable
from hpctrain.data.reader.windows import Windows, with_frames
from hpctrain.data.sources.axes import Axis


def frame_shape_of(data: ShardedDataset, name: str) -> FrameShape:
    """Return the shape and the axis names of one frame of a field."""
    output = data.reader.table.outputs[name]
    return FrameShape(output.frame_shape, output.meaning.axes, output.field.constant)


def other_grid(data: ShardedDataset) -> str | None:
    """Return a sentence if some files hold a field at different coordinates."""
    catalog = data.reader.table.catalog
    return (catalog.stored if isinstance(catalog, Windows) else catalog).other_grid


def narrowed_in_time(data: ShardedDataset, frames: Mapping[str, range | None]) -> ShardedDataset:
    """Return the same windows with only these fields, each with only the given frames."""
    table = data.reader.table
    outputs = {name: with_frames(table.outputs[name], some) for name, some in frames.items()}
    return with_reader(data, data.reader.with_outputs(outputs))


def with_longer_windows(data: ShardedDataset, frames: Mapping[str, range | None]) -> ShardedDataset:
    """Return the same stored frames in new windows, whose fields have the given frames."""
    table = data.reader.windows
    old = table.catalog
    fields = {
        name: replace(field, steps=frames.get(name, field.steps))
        for name, field in old.fields.items()
    }
    windows = Windows(old.stored, fields, old.series, old.stride)
    longer = table.changed(
        catalog=windows, selection=Selection.first(len(windows)), outputs=windows.outputs
    )
    return data if fields == old.fields else with_reader(data, data.reader.of_table(longer))


def croppable(data: ShardedDataset, comm: Communicator) -> ShardedDataset:
    """Turn plain rows into windows of one frame, since only windows can be cropped. Collective."""
    table = data.reader.table
    if isinstance(table, WindowTable):
        return data
    windows = Windows(table.catalog, table.catalog.fields)
    reader = data.reader.of_table(
        WindowTable(windows, table.selection, table.outputs, table.budget, table.room)
    )
    reader.share_if_small(comm)
    return with_reader(data, reader)


def cropped(data: ShardedDataset, crop: Crop) -> ShardedDataset:
    """Return the data with each row cut to a patch, which the seed and the epoch place."""
    return with_reader(data, data.reader.cropped(crop))


def each_frame(data: ShardedDataset) -> ShardedDataset:
    """Return the frames that the windows use as plain rows, each once, for one pass."""
    table = data.reader.windows
    windows, used = table.catalog, frames_under(table, Selection.first(len(table)))
    fields = {name: replace(field, steps=None) for name, field in windows.fields.items()}
    single = Windows(windows.stored, fields)
    outputs = {name: single.outputs[name] for name in table.outputs}
    frames = table.changed(
        catalog=single, selection=used, outputs=outputs, room=table.room // 4 + 1
    )
    return with_reader(data, data.reader.of_table(frames))


def read_windows(
    data: ShardedDataset, rows: range, frames: Mapping[str, range | None]
) -> dict[str, np.ndarray]:
    """Return these frames of some fields for a few windows, from memory if they are there."""
    return data.reader.read_windows(rows, frames)


class Times(NamedTuple):
    """The times of some windows, in the units of `axis`.

    Attributes:
        values: The time of one frame of each.
        trajectories: Which trajectory each belongs to.
        interval: The time between frames, if that is always the same.
    """

    axis: Axis
    values: np.ndarray
    trajectories: np.ndarray
    interval: float | None


def times_at(data: ShardedDataset, frame: int) -> Times | None:
    """Return the time of that frame of every window, if all files give times on one scale."""
    windows = data.reader.windows.catalog
    groups = [group for _, group in windows.groups if group.rows]
    axes = [axis for group in groups if (axis := time_axis(group)) and not axis.joins_files]
    if len(axes) < len(groups) or len({conversion_of(axis).scale for axis in axes}) > 1:
        return None
    common = np.concatenate(
        [np.tile(t, g.trajectories) for g in groups if (t := times_of(g)) is not None]
    )
    times, starts = (
        conversion_of(axes[0]).own(common),
        windows.starts(data.reader.table.selection.rows()),
    )
    gaps = np.delete(np.diff(times), np.unique(windows.segment_edges)[1:-1] - 1)
    is_even = len(gaps) > 0 and np.allclose(gaps, gaps[0], rtol=1e-3, atol=0)
    trajectories = windows.stored.trajectory_edges.searchsorted(starts, "right") - 1
    return Times(
        axes[0],
        times[starts + frame],
        np.zeros_like(trajectories) if windows.series else trajectories,
        float(gaps.mean()) if is_even else None,
    )


def axes_of(data: ShardedDataset, name: str) -> list[Axis]:
    """Return the axes of one frame of a field in the first file, turned as the batches are."""
    output = data.reader.table.outputs[name]
    column = next(g for _, g in data.reader.table.catalog.groups if g.rows).columns[output.column]
    if not (column.axes and column.is_box):
        return [Axis()] * len(output.frame_shape)
    return [column.axes[number] for number in column.inner_axes]
