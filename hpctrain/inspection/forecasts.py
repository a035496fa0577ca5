"""Flags for files that say which of their axes are time and space."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpctrain.base.collectives import Alone
from hpctrain.base.errors import InputError, listing
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.batch import Batch
from hpctrain.data.forecasting import frame_shape_of, other_grid, stored_rows, times_of_frames
from hpctrain.data.grids import Grid
from hpctrain.data.reader.catalog import scan_together
from hpctrain.data.reader.timeline import in_time_order, time_axis
from hpctrain.data.sources.scan import RowGroup, ScannedFile
from hpctrain.data.sources.times import calendar_of, converted
from hpctrain.inspection.arrays import Described

_HELD_OUT = 0.1
_MOST_LEADS = 6
_MOST_BLANK = 1000  # How many windows are read at each end in search of values.
_SECONDS = "seconds since 1970-01-01"


class Forecast(NamedTuple):
    flags: dict[str, list[str]]
    notes: list[str]
    data: ShardedDataset | None = None


def forecast(files: list[str], arrays: list[Described], budget: int) -> Forecast | None:
    """Suggest a forecast of the fields that vary in time, or return None if none does."""
    if not (timed := [array for array in arrays if array.outer]):
        return None
    # Of staggered grids, the one with most fields is the main one.
    on_grid = Counter(tuple(array.names("space")) for array in timed)
    main = max(
        timed, key=lambda a: (len(a.grid), on_grid[tuple(a.names("space"))], math.prod(a.shape))
    )
    is_grid_unknown = not main.grid and len(main.frame_axes) > 1
    if is_grid_unknown and any(axis.name for axis in main.frame_axes):
        return Forecast({}, [_question_of_grid(main)])
    alike = [a for a in timed if a.outer == main.outer and _share_grid(a, main)]
    grid_axes, targets = _grid_axes(
        main, [a for a in alike if a.names("time") == main.names("time")]
    )
    # Such as a forcing that is one number for each frame.
    forcings = [
        a
        for a in timed
        if a.outer == main.outer
        and main.grid
        and not a.frame_axes
        and a.names("time") == main.names("time")
    ]
    constants = [array for array in arrays if not array.outer and _is_constant_of(array, main)]
    chosen = [*targets, *forcings, *constants]
    assert main.outer
    many, row_axis = main.outer

    def fields(steps: range) -> dict[str, Field]:
        return {
            a.path: Field(
                a.path,
                row_axis=row_axis,
                trajectory_axis=many,
                constant=not a.outer,
                steps=steps if a.outer else None,
            )
            for a in chosen
        }

    shards = scan_together(files, fields(range(1)), Alone())
    groups = [group for file in shards for group in file.groups if group.rows]
    has_times = all(map(time_axis, groups))
    series = _are_consecutive(shards) if has_times else _is_one_trajectory(groups)
    length = sum(g.rows for g in groups) if series else max((g.rows for g in groups), default=0)
    if length < 2:
        return Forecast({}, [
            f"No trajectory of {main.path} has more than one step, so there is nothing to "
            "forecast. Give files of more times, or give fit --inputs and --targets."
        ])  # fmt: skip
    window = [2 if length > 2 else 1, 1]
    windowed, period = fields(range(sum(window))), None
    with warnings.catch_warnings(action="ignore"):  # the caller says them
        data = ShardedDataset(files, windowed, memory_budget=budget, series=series)
        if series and (period := _period_with_values(data, targets, sum(window))):
            data = ShardedDataset(files, windowed, memory_budget=budget, series=True, period=period)
    ends = [data.reader.table.read(row, row + 1) for row in (0, len(data) - 1)]
    # Such as terrain, which WRF writes again at every time.
    targets = [array for array in targets if _changes(array, ends)] or targets
    has_gaps = any(np.isnan(row[array.path]).any() for row in ends for array in targets)
    flags: dict[str, Sequence[object]] = {
        "inputs": [array.path for array in chosen],
        "targets": [array.path for array in targets],
        "constants": [array.path for array in constants],
        "trajectory_axis": [] if many is None else [many],
        "row_axis": [row_axis] if row_axis else [],
        "window": window,
        "series": ["true"] if series else [],
        "period": period or [],
        "grid_axes": grid_axes,
        "residual": ["true"],
        "nan_as_missing": ["true"] if has_gaps else [],
        **_validation(data, sum(window), series),
    }
    notes = _channels(data, grid_axes, window[0], targets)
    if period:
        notes.append("The period leaves out the first or last steps, whose values are missing.")
    if is_grid_unknown:
        notes.append(
            f"The file does not say which axes of {main.path} are space, so this takes each step "
            "whole. For a model on the grid, give their places within one step in --grid_axes."
        )
    if series and not has_times and len(groups) > 1:
        notes.append("The files give no times, so they are taken in the order of their names.")
    if left_out := [array.path for array in arrays if array.axes and array.path not in data.shapes]:
        notes.append(
            f"Left out, since their axes are not those of {main.path}: {listing(left_out)}."
        )
    return Forecast({k: list(map(str, words)) for k, words in flags.items() if words}, notes, data)


def _question_of_grid(main: Described) -> str:
    assert main.outer
    many, row_axis = main.outer
    flags = [f"--inputs and --targets {main.path}", "--window"]
    if many is not None:
        flags.append(f"--trajectory_axis {many}")
    if row_axis:
        flags.append(f"--row_axis {row_axis}")
    return (
        f"The file does not say which axes of {main.path} are space. To forecast it, give fit "
        f"{listing(flags)}, and in --grid_axes the places of those among "
        f"{listing(axis.name for axis in main.frame_axes)}, counted from 0."
    )


def _grid_axes(main: Described, alike: list[Described]) -> tuple[list[int], list[Described]]:
    """Return `grid_axes` and the fields that it fits, counted from whichever end fits more."""
    ways = [lambda array: array.grid, lambda array: [n - len(array.frame_axes) for n in array.grid]]
    options = [(way(main), [array for array in alike if way(array) == way(main)]) for way in ways]
    return max(options, key=lambda option: len(option[1]))


def _is_constant_of(array: Described, main: Described) -> bool:
    """Return whether the array is a map on the grid or a parameter of the trajectory.

    A single value in a netCDF file is neither, since it only describes the file.
    """
    if not array.axes:
        return array.path.startswith("scalars/") and bool(main.places("trajectory"))
    if array.places("trajectory") not in ([], main.places("trajectory")):
        return False
    return bool(main.grid) and (not array.frame_axes or _share_grid(array, main))


def _share_grid(one: Described, other: Described) -> bool:
    return one.names("space") == other.names("space") and one.sides == other.sides


def _are_consecutive(shards: list[ScannedFile]) -> bool:
    """Return whether the files are pieces of one trajectory, whose times do not overlap."""
    try:
        in_time_order(shards)
    except InputError:
        return False
    return True


def _is_one_trajectory(groups: list[RowGroup]) -> bool:
    """Return whether groups without times are one trajectory, or one step each."""
    return all(group.trajectories == 1 for group in groups) and (
        len(groups) == 1 or all(group.rows == 1 for group in groups)
    )


def _period_with_values(
    data: ShardedDataset, targets: list[Described], span: int
) -> tuple[str, str] | None:
    """Return the dates of a series without the steps that have no values at its ends, if any."""

    def is_whole(row: int) -> bool:
        window = data.reader.table.read(row, row + 1)
        frames = zip(*(window[array.path][0] for array in targets), strict=True)
        return not any(all(np.isnan(field).all() for field in frame) for frame in frames)

    rows, times = range(len(data)), times_of_frames(data)
    if times is None or times.values is None or not (calendar := calendar_of(times)):
        return None
    first, last = (next(filter(is_whole, way[:_MOST_BLANK]), None) for way in (rows, rows[::-1]))
    if first is None or last is None or (first, last) == (0, rows[-1]):
        return None
    import cftime

    common = times._replace(attributes={"units": _SECONDS, "calendar": calendar})
    seconds = converted(times, common)[stored_rows(data).frames[[first, last]] + [0, span - 1]]
    start, end = cftime.num2date(seconds, _SECONDS, calendar)
    return start.isoformat(), end.isoformat()


def _changes(array: Described, windows: list[Batch]) -> bool:
    """Return whether the array's frames differ within any of these windows, or between them."""
    first, *others = (frame for window in windows for frame in window[array.path][0])
    return not all(np.array_equal(first, frame, equal_nan=True) for frame in others)


def _validation(data: ShardedDataset, span: int, series: bool) -> dict[str, list[object]]:
    """Return the flags for validation, with as many leads as leave it half of its starts."""
    windows = np.diff(data.reader.table.catalog.trajectory_edges)
    windows = windows[windows > 0]
    starts = min(round(_HELD_OUT * len(data)) - span, windows[-1]) if series else windows.min()
    if starts < 1 or not (series or len(windows) > 1):
        return {}
    leads = min(_MOST_LEADS, 1 + starts // 2)
    return {"valid_fraction": [_HELD_OUT], "valid_rollout": [leads] if leads > 1 else []}


def _channels(
    data: ShardedDataset, grid_axes: list[int], frames_in: int, targets: list[Described]
) -> list[str]:
    """Return a note on the channels that a model on the grid takes and gives."""
    if not grid_axes:
        return []
    if contrast := other_grid(data):
        raise InputError(f"{contrast} Inspect the files of each grid apart.")
    frames = {name: frame_shape_of(data, name) for name in data.shapes}
    grid = Grid.of(frames, grid_axes, [array.path for array in targets])
    components = {
        name: math.prod(
            side for axis, side in enumerate(frame.shape) if axis not in grid.axes[name]
        )
        for name, frame in frames.items()
    }
    taken = sum(
        count * (1 if frames[name].is_constant else frames_in) for name, count in components.items()
    )
    given = sum(components[array.path] for array in targets)
    return [
        f"The mlp sees one grid point at a time. A --model of your own gets {taken} channel(s) "
        f"on a grid of {' x '.join(map(str, grid.shape))}, and gives {given}."
    ]
