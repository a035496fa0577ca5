"""Windows, patches, times and axes of a data set's fields, for hpctrain's own use."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpctrain.base.collectives import Communicator
from hpctrain.data.dataset import ShardedDataset, with_reader
from hpctrain.data.grids import Crop, FrameShape
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.splitting import frames_under
from hpctrain.data.reader.timeline import frame_times
from hpctrain.data.reader.window_table import WindowTable
from hpctrain.data.reader.windows import Windows, with_frames
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.coordinates import Coordinate


def frame_shape_of(data: ShardedDataset, name: str) -> FrameShape:
    """Return the shape and the axis names of one frame of a field."""
    output = data.reader.table.outputs[name]
    return FrameShape(output.frame_shape, output.meaning.axes, output.field.constant)


def other_grid(data: ShardedDataset) -> str | None:
    """Return a sentence if some files hold a field at different coordinates."""
    return data.reader.table.catalog.stored.other_grid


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


class StoredRows(NamedTuple):
    """Where the rows of a data set lie among the stored frames.

    Attributes:
        frames: The number of each row's first frame, counted through all files.
        trajectories: Which trajectory each row belongs to.
        has_trajectories: Whether those numbers tell more than which file a plain row is from.
        columns: For each group with frames, the first field that is no constant, and the group's
            number of trajectories. The field has the auxiliary coordinates of the others too.
    """

    frames: np.ndarray
    trajectories: np.ndarray
    has_trajectories: bool
    columns: list[tuple[Column, int]]

    def picked_from(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Return each row's value, given the values along the row axis of each of `columns`."""
        counts = (count for _, count in self.columns)
        return np.concatenate(list(map(np.tile, parts, counts)))[self.frames]


def stored_rows(data: ShardedDataset) -> StoredRows:
    """Return where each row of the data is stored."""
    table = data.reader.table
    catalog, frames, is_series = table.catalog, table.selection.rows(), False
    has_trajectories = isinstance(catalog, Windows)
    if isinstance(catalog, Windows):
        frames, is_series = catalog.starts(frames), catalog.series
        catalog = catalog.stored
    trajectories = catalog.trajectory_edges.searchsorted(frames, "right") - 1
    outputs = table.outputs.values()
    place = min(outputs, key=lambda output: output.field.constant).column
    groups = (group for _, group in catalog.groups if group.rows)
    columns = [(_with_all_auxiliary(g.columns[place], g.columns), g.trajectories) for g in groups]
    return StoredRows(
        frames,
        np.zeros_like(trajectories) if is_series else trajectories,
        has_trajectories or any(column.trajectory_axis is not None for column, _ in columns),
        columns,
    )


def _with_all_auxiliary(column: Column, group: Sequence[Column]) -> Column:
    """Return the column with the auxiliary coordinates of all the group's fields that have rows."""
    found: dict[str, Coordinate] = {}
    for other in (column, *group):
        if other.time:
            for one in other.coordinates.auxiliary:
                found.setdefault(one.name, one)
    auxiliary = tuple(found.values())
    return column._replace(coordinates=column.coordinates._replace(auxiliary=auxiliary))


def times_of_frames(data: ShardedDataset) -> Axis | None:
    """Return the exact time of every stored frame, if all files give times on one scale."""
    return frame_times(data.reader.table.catalog.groups)


def coordinate_of(axis: Axis, name: str, dimensions: tuple[str, ...]) -> Coordinate:
    """Return the values and bounds of an axis as a coordinate along the given dimensions."""
    assert axis.values is not None
    found = Coordinate.of(name, dimensions, axis.values, axis.attributes)
    if axis.bounds is None:
        return found
    bounds = Coordinate.of(f"{name}_bnds", (*dimensions, "bnds"), axis.bounds, {})
    return found._replace(bounds=bounds)


def column_of(data: ShardedDataset, name: str) -> Column:
    """Return a field as the first file holds it, rearranged as the batches are."""
    table = data.reader.table
    return next(g for _, g in table.catalog.groups if g.rows).columns[table.outputs[name].column]


def in_order_of_files(data: ShardedDataset, names: Iterable[str]) -> list[str]:
    """Sort fields by the first of the given files that holds them, with the constants last."""
    table = data.reader.table
    catalog = table.catalog.stored
    shard = next(file for file, group in catalog.groups if group.rows)
    numbers = {path: number for number, path in enumerate(catalog.given_paths)}

    def rank(name: str) -> tuple[bool, int]:
        home = column_of(data, name).home
        return table.outputs[name].field.constant, numbers.get(home[1] if home else shard.path, 0)

    return sorted(names, key=rank)


def axes_of(data: ShardedDataset, name: str) -> list[Axis]:
    """Return the axes of one frame of a field in the first file, turned as the batches are."""
    output, column = data.reader.table.outputs[name], column_of(data, name)
    if not (column.axes and column.is_box):
        return [Axis()] * len(output.frame_shape)
    return [column.axes[number] for number in column.inner_axes]
