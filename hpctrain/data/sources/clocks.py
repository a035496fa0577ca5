"""The computed fields `time:day` and `time:year`, which give the time as a sine and a cosine."""

from functools import lru_cache

import numpy as np

from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.source import Source
from hpctrain.data.sources.storage import Box, Storage
from hpctrain.data.sources.times import calendar_of, converted, numbers_of

DAY = "time:day"
CLOCKS = DAY, "time:year"
CLOCK_AXIS = "sine_and_cosine"  # The one axis of a frame, which is never part of a grid.

_DTYPE = np.dtype(np.float64)
_SECONDS_PER_DAY = 86400
_DAYS_PER_YEAR = {"360_day": 360, "noleap": 365, "all_leap": 366}


class ClockColumn(Column):
    """A column whose values are computed from the times of its rows, and not read."""

    @classmethod
    def of(cls, name: str, times: Axis, rows: int) -> "ClockColumn":
        storage = Storage(name, (rows, 2), _DTYPE, is_raw=False)
        axes = times, Axis(CLOCK_AXIS)
        return cls(storage, 0, None, rows, (2,), _DTYPE, 2 * _DTYPE.itemsize, axes=axes)

    def values(self, file: Source, trajectory: int, rows: range, part: Box = ()) -> np.ndarray:
        return clock_values(self.storage.path, self.axes[0].part(slice(rows.start, rows.stop)))

    def is_stored_as(self, row_shape: tuple[int, ...], dtype: np.dtype) -> bool:
        return False


def clock_values(name: str, times: Axis) -> np.ndarray:
    """Return the field `name` at these dates, with sine and cosine along a new last axis."""
    calendar = calendar_of(times)
    assert calendar
    seconds = converted(times, _seconds_axis(calendar))
    if name == DAY:
        angle = 2 * np.pi * (seconds % _SECONDS_PER_DAY / _SECONDS_PER_DAY)
    else:
        angle = 2 * np.pi * _fraction_of_year(seconds, calendar)
    # The sine of half a turn must be 0, or standardizing would blow its rounding error up.
    return np.stack([np.sin(angle), np.cos(angle)], axis=-1).round(14)


def _fraction_of_year(seconds: np.ndarray, calendar: str) -> np.ndarray:
    if calendar in _DAYS_PER_YEAR:
        length = _DAYS_PER_YEAR[calendar] * _SECONDS_PER_DAY
        return seconds % length / length
    if not len(known := seconds[np.isfinite(seconds)]):
        return seconds
    years = 1970 + known / (365.25 * _SECONDS_PER_DAY)
    starts = _year_starts(int(years.min()) - 2, int(years.max()) + 2, calendar)
    places = np.minimum(starts.searchsorted(seconds, "right"), len(starts) - 1)
    return (seconds - starts[places - 1]) / (starts[places] - starts[places - 1])


@lru_cache(maxsize=256)
def _year_starts(first: int, last: int, calendar: str) -> np.ndarray:
    """Return the start of each of these years, in seconds since 1970."""
    import cftime

    if calendar != "proleptic_gregorian":  # The other calendars with leap years have no year 0.
        first = max(first, 1)
    dates = [cftime.datetime(year, 1, 1, calendar=calendar) for year in range(first, last + 1)]
    return numbers_of(dates, _seconds_axis(calendar))


def _seconds_axis(calendar: str) -> Axis:
    return Axis(attributes={"units": "seconds since 1970-01-01", "calendar": calendar})
