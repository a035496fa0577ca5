"""Where well-known models keep the coordinates that their files do not name as CF says."""

from collections.abc import Mapping

from hpctrain.data.sources.conventions import text_in, texts_of
from hpctrain.data.sources.source import Source

# The arrays that may hold the dates of an axis, by the axis's name, with the best first.
DATES = {
    # WRF's Times is exact, and its XTIME is minutes in float32. The others are those of MPAS.
    "Time": ("Times", "xtime", "xtime_startMonthly", "xtime_startDaily", "XTIME"),
    "time_counter": ("time_centered", "time_instant"),  # NEMO
    "time": ("dates",),  # anemoi
}


def _positions(latitude: str, longitude: str, north: str, east: str) -> dict[str, dict[str, str]]:
    return {
        latitude: {"standard_name": "latitude", "units": north},
        longitude: {"standard_name": "longitude", "units": east},
    }


# The auxiliary coordinates of an axis, by the axis's name, with the attributes that they may lack.
POSITIONS = {
    "cell": _positions("latitudes", "longitudes", "degrees_north", "degrees_east"),  # anemoi
    "nCells": _positions("latCell", "lonCell", "radians", "radians"),  # MPAS
    "nEdges": _positions("latEdge", "lonEdge", "radians", "radians"),
    "nVertices": _positions("latVertex", "lonVertex", "radians", "radians"),
}

_ANEMOI_AXES = ("time", "variable", "ensemble", "cell")
_MPAS_CALENDARS = {"gregorian_noleap": "noleap", "noleap": "noleap", "360day": "360_day"}


def implied_axes(file: Source, path: str, rank: int) -> tuple[str, ...]:
    """Return the axes of an array that names none, as those of anemoi's first stores do not."""
    if (path, rank) == ("data", 4) and all(map(file.has, ("dates", *POSITIONS["cell"]))):
        return _ANEMOI_AXES
    return ()


def implied_calendar(file: Source) -> dict[str, str]:
    """Return the attribute `calendar` for dates in text, if the file is of MPAS and has one."""
    calendar = _MPAS_CALENDARS.get(text_in(file.attributes(""), "config_calendar_type").strip())
    return {"calendar": calendar} if calendar else {}


def implied_labels(file: Source, axis: str) -> tuple[str, ...]:
    """Return the labels of an axis that are among the file's attributes: anemoi's variables."""
    if axis != "variable":
        return ()
    attributes = file.attributes("")
    if (
        isinstance(places := attributes.get("name_to_index"), Mapping)
        and "variables" not in attributes
    ):
        return tuple(sorted(places, key=places.__getitem__))
    return texts_of(attributes.get("variables", ()))
