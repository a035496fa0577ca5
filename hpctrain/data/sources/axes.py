"""What a file says of an array's axes: their names, what they count, and their coordinates."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hpctrain.data.sources.conventions import text_in
from hpctrain.data.sources.source import Kind

# The attributes of a coordinate that a source must pass on.
COORDINATE_ATTRIBUTES = (
    "units",
    "calendar",
    "axis",
    "standard_name",
    "long_name",
    "positive",
    "formula_terms",
)
# The attributes that name other arrays, which a source must pass on too.
LINKING_ATTRIBUTES = ("coordinates", "grid_mapping", "bounds")

_SPELLINGS = {"lat": "latitude", "lon": "longitude", "long": "longitude"}
_TIME = re.compile(r"t|(valid_)?times?(_counter)?")
_SPACE = re.compile(
    r"n?[xyzij](_\w+)?|(grid_|r|n)?(lat|lon)(g?itude)?|(south_north|west_east)(_stag)?"
)
_TRAJECTORY = re.compile(r"(ensemble_?)?members?(_id)?|ensemble|number|realization|trajectory|run")


class Axis(NamedTuple):
    """One axis of an array.

    Attributes:
        name: Empty, if the file gives none.
        values: Its coordinates, if they are known: numbers, or text labels. Times are numbers.
        attributes: What the file says of those.
        joins_files: Whether these are times by which `pack` says where a trajectory goes on.
        bounds: The two edges of each place's cell, if the file gives them.
        places: The file's place for each of this axis's, if matching has moved them.
        variable: The array that holds the values, if its name is not the axis's.
    """

    name: str = ""
    kind: Kind = ""
    values: np.ndarray | None = None
    attributes: Mapping[str, str] = {}
    joins_files: bool = False
    bounds: np.ndarray | None = None
    variable: str = ""
    places: np.ndarray | None = None

    @property
    def key(self) -> str:
        """The axis's name in a form that is equal for its usual spellings."""
        return key_of(self.name)

    @property
    def has_labels(self) -> bool:
        """Whether the coordinates are text."""
        return self.values is not None and self.values.dtype.kind == "U"

    def part(self, places: slice | np.ndarray) -> "Axis":
        """Return the axis with only the coordinates at these places."""
        if self.values is None:
            return self
        bounds = None if self.bounds is None else self.bounds[places]
        return self._replace(values=self.values[places], bounds=bounds)


def key_of(name: str) -> str:
    return _SPELLINGS.get(name.lower(), name.lower())


def kind_of(name: str, attributes: Mapping[str, object]) -> Kind:
    """Tell what an axis counts, by netCDF's conventions or else by the usual names.

    Vertical levels do not count as space, since each level behaves differently.
    """
    units, letter = text_in(attributes, "units").lower(), text_in(attributes, "axis").upper()
    name = name.lower()
    if " since " in units or " as %y" in units or letter == "T" or _TIME.fullmatch(name):
        return "time"
    if letter == "Z" or "positive" in attributes:
        return ""
    if letter in ("X", "Y") or re.fullmatch(r"degrees?_?[ne]\w*", units) or _SPACE.fullmatch(name):
        return "space"
    return "trajectory" if _TRAJECTORY.fullmatch(name) else ""
