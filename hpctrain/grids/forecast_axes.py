"""The coordinates of predictions along their rows: times, and for forecasts also the leads."""

import numpy as np

from hpctrain.base.log import logger
from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import StoredRows, coordinate_of, stored_rows, times_of_frames
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.coordinates import Coordinate
from hpctrain.data.sources.times import TimeStep, advanced, calendar_of
from hpctrain.grids.scalar_coordinates import is_timing
from hpctrain.settings.definitions import Settings

_LEAD = "lead"
# A computed time and a stored one are the same if they differ by less than this part of a step.
_ROUNDING = 0.05


def leading_coordinates(
    data: ShardedDataset, settings: Settings, model_step: TimeStep | None
) -> tuple[tuple[str, ...], list[Coordinate]]:
    """Return the dimensions that come before a frame's own, and the coordinates along them.

    Args:
        model_step: The time between leads in training, for data that has too few frames to tell.
    """
    rows, times = stored_rows(data), times_of_frames(data)
    if settings.window:  # A forecast starts at its last input frame.
        rows = rows._replace(frames=rows.frames + (settings.window[0] - 1) * settings.dilation)
        dimensions, found = _of_forecasts(data, settings, rows, times, model_step)
    elif times is None:
        dimensions, found = _of_untimed_rows(rows)
    else:
        dimension, found = _along_rows(times.part(rows.frames), rows, "row")
        dimensions = (dimension,)
    further = [*_members(rows, dimensions[0]), *_auxiliary(rows, dimensions[0])]
    if settings.window:
        further = [one for one in further if not is_timing(one)]
    named = {one.name for one in found if one.axes == dimensions[:1]}
    return dimensions, found + [one for one in further if one.name not in named]


def _of_forecasts(
    data: ShardedDataset,
    settings: Settings,
    rows: StoredRows,
    times: Axis | None,
    model_step: TimeStep | None,
) -> tuple[tuple[str, ...], list[Coordinate]]:
    """Describe the forecasts that start at the frames of `rows`."""
    counts = np.arange(1, settings.rollout * settings.window[1] + 1)
    leads = settings.dilation * counts
    lead = Coordinate.of(_LEAD, (_LEAD,), leads, {"long_name": "time steps ahead"})
    if times is None:
        return ("start", _LEAD), [lead, *_trajectory(rows, "start")]
    starts = times.part(rows.frames)
    clock = {key: times.attributes[key] for key in ("units", "calendar") if key in times.attributes}
    of_starts = {**times.attributes, "long_name": "time of the last input step"}
    of_leads = clock | {"long_name": "time that is forecast"}
    if calendar_of(times):
        of_leads["standard_name"] = "time"
    starts = starts._replace(attributes=of_starts, bounds=None)
    dimension, found = _along_rows(starts, rows, "start")
    frame_step = data.reader.windows.catalog.timeline.step
    step = frame_step.times(settings.dilation) if frame_step else model_step
    if step and step.is_even:
        name = "forecast_time" if times.name == "valid_time" else "valid_time"
        ahead = _ahead(times, rows.frames, step, counts, settings.dilation)
        found.append(coordinate_of(ahead._replace(attributes=of_leads), name, (dimension, _LEAD)))
    return (dimension, _LEAD), [lead, *found]


def _ahead(
    times: Axis, frames: np.ndarray, step: TimeStep, counts: np.ndarray, dilation: int
) -> Axis:
    """Return the times `counts` steps after some frames, as stored wherever the data has them."""

    def later(stored: np.ndarray) -> np.ndarray:
        starts = stored[frames, None]
        computed = advanced(times._replace(values=starts), step, counts)
        nearest = stored[np.minimum(frames[:, None] + counts * dilation, len(stored) - 1)]
        tolerance = _ROUNDING * (computed[:, :1] - starts) / dilation
        return np.where(np.abs(computed - nearest) < tolerance, nearest, computed)

    assert times.values is not None
    ahead = times._replace(values=later(times.values))
    if times.bounds is None:
        return ahead
    return ahead._replace(bounds=np.stack([later(edges) for edges in times.bounds.T], -1))


def _of_untimed_rows(rows: StoredRows) -> tuple[tuple[str, ...], list[Coordinate]]:
    """Describe rows such as stations or members, which keep their dimension's name."""
    axes = [column.time or Axis() for column, _ in rows.columns]
    first, parts = axes[0], [a.values for a in axes if a.values is not None and not a.joins_files]
    alike = {(axis.name, axis.attributes.get("units"), axis.has_labels) for axis in axes}
    if not first.name or len(alike) > 1:
        return ("row",), _trajectory(rows, "row")
    if len(parts) < len(axes):
        dimension, found = first.name, _trajectory(rows, first.name)
    else:
        bounds = _bounds_of_rows(rows, [axis.bounds for axis in axes])
        whole = first._replace(values=rows.picked_from(parts), bounds=bounds)
        dimension, found = _along_rows(whole, rows, "row")
    return (dimension,), found


def _along_rows(axis: Axis, rows: StoredRows, counted: str) -> tuple[str, list[Coordinate]]:
    """Return the dimension of the rows, and their coordinates.

    The axis is the dimension if its values are in order, as CF demands. Otherwise, as with several
    trajectories, the rows are only counted, along `counted`.
    """
    assert axis.values is not None
    name, before, after = axis.name or "time", axis.values[:-1], axis.values[1:]
    if axis.has_labels:
        is_index = len(np.unique(axis.values)) == len(axis.values)
    else:
        is_ordered = (after > before).all() or (after < before).all()
        is_index = bool(is_ordered and np.isfinite(axis.values).all())
    if is_index:
        return name, [coordinate_of(axis, name, (name,))]
    attributes = {key: text for key, text in axis.attributes.items() if key != "axis"}
    own = coordinate_of(axis._replace(attributes=attributes), name, (counted,))
    return counted, [own, *_trajectory(rows, counted)]


def _trajectory(rows: StoredRows, dimension: str) -> list[Coordinate]:
    if not (rows.trajectories.any() and rows.has_trajectories):
        return []
    attributes = {"long_name": "number of the trajectory"}
    return [Coordinate.of("trajectory", (dimension,), rows.trajectories, attributes)]


def _members(rows: StoredRows, dimension: str) -> list[Coordinate]:
    """Return the source's own coordinate of each row's trajectory, if all files have one."""
    parts = []
    for column, _ in rows.columns:
        if column.trajectory_axis is None or not column.axes:
            return []
        if (axis := column.axes[column.trajectory_axis]).values is None:
            return []
        parts.append(axis.values.repeat(column.rows))
    attributes = {key: text for key, text in axis.attributes.items() if key != "axis"}
    return [Coordinate.of(axis.name, (dimension,), np.concatenate(parts)[rows.frames], attributes)]


def _auxiliary(rows: StoredRows, dimension: str) -> list[Coordinate]:
    """Return the auxiliary coordinates that have one value for each row, such as a station's."""
    first = rows.columns[0][0]
    if not first.time:
        return []
    of_files = [{one.name: one for one in c.coordinates.auxiliary} for c, _ in rows.columns]
    found = []
    for name, one in of_files[0].items():
        if first.time.name not in one.axes:
            continue
        parts = [known[name] for known in of_files if name in known]
        kinds = {(len(part.axes), part.attributes.get("units")) for part in parts}
        if len(parts) < len(of_files) or kinds != {(1, one.attributes.get("units"))}:
            logger.warning(
                f"The coordinate {name!r} is left out of the predictions, since it is not one "
                "value for each row, in the same units in all files."
            )
            continue
        # An analysis that ends before its forcing has rows without a value, where nothing starts.
        pairs = zip(parts, rows.columns, strict=True)
        values = rows.picked_from([np.resize(part.values, c.rows) for part, (c, _) in pairs])
        bounds = _bounds_of_rows(rows, [p.bounds.values if p.bounds else None for p in parts])
        axis = Axis(values=values, bounds=bounds)
        found.append(coordinate_of(axis, name, (dimension,))._replace(attributes=one.attributes))
    return found


def _bounds_of_rows(rows: StoredRows, of_files: list[np.ndarray | None]) -> np.ndarray | None:
    """Return the vertices of each row's cell, if all files give as many."""
    known = [bounds for bounds in of_files if bounds is not None]
    if len(known) < len(of_files) or len({bounds.shape[1] for bounds in known}) > 1:
        return None
    pairs = zip(known, rows.columns, strict=True)
    padded = [np.resize(bounds, (column.rows, bounds.shape[1])).T for bounds, (column, _) in pairs]
    return np.stack([rows.picked_from(vertex) for vertex in zip(*padded, strict=True)], -1)
