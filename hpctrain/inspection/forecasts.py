"""Flags for files that say which of their axes are time and space."""

import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError, listing
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.forecasting import frame_shape_of, other_grid
from hpctrain.data.grids import Grid
from hpctrain.data.reader.timeline import in_time_order, time_axis
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.locating import Locator
from hpctrain.data.sources.scan import scan_files
from hpctrain.inspection.contents import Entry, Family

_HELD_OUT = 0.1
_MOST_LEADS = 6


class Described(NamedTuple):
    """An array with what its file says of its axes."""

    path: str
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]

    def places(self, kind: str) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.kind == kind]

    def names(self, kind: str) -> list[str]:
        return [self.axes[number].name for number in self.places(kind)]

    @property
    def grid(self) -> list[int]:
        """The numbers of the spatial axes among the axes of one frame."""
        return [n for n, axis in enumerate(self.frame_axes) if axis.kind == "space"]

    @property
    def frame_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.kind not in ("time", "trajectory")]

    @property
    def outer(self) -> tuple[int | None, int] | None:
        """The array's `trajectory_axis` and `row_axis`, or None if it has no time axis."""
        if not (times := self.places("time")):
            return None
        many = next(iter(self.places("trajectory")), None)
        return many, times[0] - (many is not None and many < times[0])


class Forecast(NamedTuple):
    flags: dict[str, list[str]]
    notes: list[str]
    data: ShardedDataset | None = None


def described(family: Family) -> list[Described]:
    """Return the arrays of numbers that are no coordinates, as the first file has them."""
    found, locator = [], Locator(reads_times=True)
    with closing(source_of(family.files[0])) as file:
        for entry in filter(_is_data, family.entries.values()):
            located = next(iter(locator.locate(file, Field(entry.path)).values()))
            found.append(Described(entry.path, located.found.storage.shape, located.axes))
    return found


def forecast(family: Family, arrays: list[Described], budget: int) -> Forecast | None:
    """Suggest a forecast of the fields that vary in time, or return None if none does."""
    if not (timed := [array for array in arrays if array.outer]):
        return None
    main = max(timed, key=lambda array: (len(array.grid), math.prod(array.shape)))
    if not main.grid and (others := [axis.name for axis in main.frame_axes])[1:]:
        return Forecast({}, [
            f"The file does not say which axes of {main.path} are space. To forecast it, give "
            f"fit --inputs and --targets {main.path}, --window, and in --grid_axes the places of "
            f"those among {listing(others)}, counted from 0."
        ])  # fmt: skip
    alike = [a for a in timed if a.outer == main.outer and a.names("space") == main.names("space")]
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
    (many, row_axis), length = main.outer, main.shape[main.places("time")[0]]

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

    series = _is_series(family.files, fields(range(1)))
    window = [2 if length > 2 or series else 1, 1]
    with warnings.catch_warnings(action="ignore"):  # the caller says them
        data = ShardedDataset(
            family.files, fields(range(sum(window))), memory_budget=budget, series=series
        )
    flags: dict[str, Sequence[object]] = {
        "inputs": [array.path for array in chosen],
        "targets": [array.path for array in targets],
        "constants": [array.path for array in constants],
        "trajectory_axis": [] if many is None else [many],
        "row_axis": [row_axis] if row_axis else [],
        "window": window,
        "series": ["true"] if series else [],
        "grid_axes": grid_axes,
        "residual": ["true"],
        "nan_as_missing": ["true"] if _has_gaps(data, targets) else [],
        **_validation(data, sum(window), series),
    }
    notes = _channels(data, grid_axes, window[0], targets)
    if left_out := [array.path for array in arrays if array.axes and array.path not in data.shapes]:
        notes.append(
            f"Left out, since their axes are not those of {main.path}: {listing(left_out)}."
        )
    return Forecast({k: list(map(str, words)) for k, words in flags.items() if words}, notes, data)


def _is_data(entry: Entry) -> bool:
    if (
        entry.problem
        or not entry.datasets
        or (entry.column and entry.column.dtype.kind not in "biuf")
    ):
        return False
    return not (entry.datasets[0].is_auxiliary or entry.datasets[0].type == "text")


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
    is_position = any(axis in array.path.lower() for axis in ("lat", "lon"))  # of a curved grid
    return (
        bool(main.grid)
        and not is_position
        and (not array.frame_axes or array.names("space") == main.names("space"))
    )


def _is_series(files: list[str], fields: dict[str, Field]) -> bool:
    """Return whether the files hold one trajectory, or pieces whose times do not overlap."""
    scanned = scan_files(files, fields.values())
    if not all(time_axis(group) for file in scanned for group in file.groups if group.rows):
        return sum(group.trajectories for file in scanned for group in file.groups) == 1
    try:
        in_time_order(scanned)
    except InputError:
        return False
    return True


def _has_gaps(data: ShardedDataset, targets: list[Described]) -> bool:
    rows = [data.reader.table.read(row, row + 1) for row in (0, len(data) - 1)]
    return any(np.isnan(row[array.path]).any() for row in rows for array in targets)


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
