"""Tells a family's data from its clocks and coordinates, and what the data's axes count."""

import re
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.locating import Located, Locator
from hpctrain.data.sources.source import Source
from hpctrain.inspection.contents import Entry, Family

_CLOCK = re.compile(
    r"d?t|(sim_?|x|valid_)?times?(_(centered|instant|counter))?|(i?time_?)?steps?|timestamps?"
    r"|dates?|clock|iterations?|cycles?|dayssincestartofsim"
)
_COORDINATE = re.compile(
    r"(x|c|nav_)?(lat|long?)(itudes?)?(_(u|v|t|m|rho|psi))?|(lat|lon|[xyz])(cell|edge|vertex)"
    r"|(\w+_)?(bounds|bnds|vertices)(_\w+)?|coord(inate)?s|grid|mesh|pbc|cell|lattice"
    r"|indexto\w+|n?(cells|edges|vertices)on\w+|\w+_(face|edge)_(nodes|edges|faces|links)"
)
_MESH_AXIS = re.compile(
    r"n?_?(cells?|edges?|vertices|nodes?|col)|values|(grid_?)?points?|n\w+_(face|edge|node)"
)
_TEMPERATURE = re.compile(r"k|kelvin|celsius|(°|deg(rees?)?_?)[ck]")
_VALUES_READ = 1000


class Described(NamedTuple):
    """An array with what is known of its axes."""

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
    def sides(self) -> list[int]:
        """The lengths of the spatial axes."""
        return [self.shape[number] for number in self.places("space")]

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


class NumericArrays(NamedTuple):
    """The arrays of numbers in a family's first file.

    Attributes:
        data: Those that a model may learn.
        coordinates: The paths of the others: clocks, coordinates, and the bounds of cells.
        clock: The path of an array of rising times, if the file has one and names no axes.
        grid: The paths of rising x, y and z along the axes of such a file's fields.
    """

    data: list[Described]
    coordinates: set[str]
    clock: str | None
    grid: list[str]


def arrays_of(family: Family) -> NumericArrays:
    """Sort the family's arrays, by what the file says of them and else by names and values."""
    entries = {path: entry for path, entry in family.entries.items() if _holds_numbers(entry)}
    locator = Locator(reads_times=True)
    with closing(source_of(family.files[0])) as file:
        located = {}
        steps = range(1) if len(family.files) > 1 else None  # Each file may be one frame.
        for path in entries:
            with suppress(InputError):  # A grid mapping has only attributes, and no value to read.
                located[path] = next(iter(locator.locate(file, Field(path, steps=steps)).values()))
        shapes = {path: one.found.storage.shape for path, one in located.items()}
        named = {name for one in located.values() for name in _coordinate_names(one)}
        coordinates = {
            path for path, one in located.items() if _last(path) in named or _says_where(path, one)
        }
        unnamed = {path: entries[path] for path, one in located.items() if not one.axes}
        clocks = (p for p in unnamed if p in coordinates and _CLOCK.fullmatch(_last(p).lower()))
        clock = next((path for path in clocks if _rises(file, unnamed[path])), None)
        grid = _grid_coordinates(file, unnamed, shapes)
    coordinates.update(grid)
    data = []
    for path in (path for path in located if path not in coordinates):
        axes = _named_axes(located[path])
        if clock and not axes:
            axes = _axes_by_lengths(shapes[path], shapes[clock], {p: shapes[p][0] for p in grid})
        data.append(Described(path, shapes[path], axes))
    return NumericArrays(data, coordinates, clock, grid)


def _holds_numbers(entry: Entry) -> bool:
    if entry.problem or not entry.datasets:
        return False
    if entry.column and entry.column.dtype.kind not in "biuf":
        return False
    return not (entry.datasets[0].is_auxiliary or entry.datasets[0].type == "text")


def _last(path: str) -> str:
    return path.replace(":", "/").rpartition("/")[2]


def _coordinate_names(array: Located) -> set[str]:
    """Return the names of the arrays that the file gives as this one's coordinates."""
    others = [*array.coordinates.auxiliary, *array.coordinates.grid_mappings]
    names = [one.name for one in others] + [one.bounds.name for one in others if one.bounds]
    return {_last(name) for name in [*names, *(axis.variable for axis in array.axes)] if name}


def _says_where(path: str, array: Located) -> bool:
    """Return whether the array's name or units are those of a clock or a coordinate."""
    name, units = _last(path).lower(), array.found.meaning.units.lower()
    if " since " in units or re.fullmatch(r"degrees?_?(north|east|n|e)", units):
        return True
    if not _CLOCK.fullmatch(name) or _TEMPERATURE.fullmatch(units):
        return bool(_COORDINATE.fullmatch(name))
    # A field on a grid that is called t is a temperature.
    if array.axes:
        return all(axis.kind in ("time", "trajectory") for axis in array.axes)
    return sum(side > 1 for side in array.found.storage.shape) <= 2


def _rises(file: Source, entry: Entry) -> bool:
    """Return whether the values rise: those of the first row, if rows have several."""
    if (column := entry.column) is None or not column.rows:
        return False
    rows = 1 if np.prod(column.row_shape) > 1 else min(column.rows, _VALUES_READ)
    values = column.values(file, 0, range(rows)).ravel()
    return len(values) > 1 and bool((values[1:] > values[:-1]).all())


def _grid_coordinates(
    file: Source, entries: dict[str, Entry], shapes: dict[str, tuple[int, ...]]
) -> list[str]:
    """Return the arrays x, y and z, if they rise and are as long as some field's inner axes."""
    lines = {_last(p): p for p in entries if _last(p) in ("x", "y", "z") and len(shapes[p]) == 1}
    found = [lines[name] for name in sorted(lines) if _rises(file, entries[lines[name]])]
    if not found or found[0] != lines.get("x"):
        return []
    sides = {shapes[path][0] for path in found}
    return found if any(sides <= set(shape[1:]) for shape in shapes.values()) else []


def _named_axes(array: Located) -> tuple[Axis, ...]:
    """Return the file's axes, with a mesh's axis as space, and a lone member as no trajectory."""
    axes: list[Axis] = []
    for axis, length in zip(array.axes, array.found.storage.shape, strict=False):
        is_after_time = any(earlier.kind == "time" for earlier in axes)
        if not axis.kind and _MESH_AXIS.fullmatch(axis.name.lower()):
            axes.append(axis._replace(kind="space"))
        elif axis.kind == "trajectory" and length == 1 and is_after_time:
            axes.append(axis._replace(kind=""))
        else:
            axes.append(axis)
    return tuple(axes)


def _axes_by_lengths(
    shape: tuple[int, ...], clock: tuple[int, ...], grid: dict[str, int]
) -> tuple[Axis, ...]:
    """Name the axes whose lengths are the clock's and the grid's, if only one way fits."""
    if len(clock) == 2 and clock[1] == 1:
        clock = clock[:1]
    sides = (*clock, *grid.values())
    starts = [n for n in range(3 - len(clock)) if shape[n : n + len(sides)] == sides]
    if len(starts) != 1:
        return ()
    axes = [Axis("trajectory", "trajectory")] if starts[0] + len(clock) == 2 else []
    axes += [Axis("time", "time"), *(Axis(name, "space") for name in grid)]
    return (*axes, *[Axis()] * (len(shape) - len(axes)))
