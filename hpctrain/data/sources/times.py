"""Exact arithmetic on time coordinates: their units, calendars and steps.

Times stay the numbers that a file stores. Whole numbers never pass through floats.
"""

import math
import re
from datetime import timedelta
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hpctrain.data.sources.axes import Axis

# The time between frames may vary by this factor, as months do, and still be no jump.
_TOLERATED = 1.4
_SINCE = re.compile(" since ", re.IGNORECASE)
_DAY = 86400
_MEAN_MONTH = 30.436875 * _DAY
_MICROSECOND = timedelta(microseconds=1)
_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_SECONDS_IN = {
    spelling: Fraction(seconds)
    for seconds, spellings in {
        "86400": "days day d",
        "3600": "hours hour hrs hr h",
        "60": "minutes minute mins min",
        "1": "seconds second secs sec s",
        "1e-3": "milliseconds millisecond msec ms",
        "1e-6": "microseconds microsecond usec us",
        "1e-9": "nanoseconds nanosecond ns",
    }.items()
    for spelling in spellings.split()
}


class TimeStep(NamedTuple):
    """The usual time between frames.

    Attributes:
        unit: "seconds", "months" of a calendar, or a file's own units if those are no known ones.
        is_even: Whether all frames are this far apart, except where time jumps.
    """

    amount: float
    unit: str
    is_even: bool = True

    def times(self, count: int) -> "TimeStep":
        """Return the step that is `count` times as long."""
        return self._replace(amount=self.amount * count)

    def matches(self, other: "TimeStep") -> bool:
        """Return whether both are the same step. A step without a unit may be in any."""
        ours, theirs = self.amount, other.amount
        tolerated = 1.01 if self.is_even and other.is_even else _TOLERATED
        if {self.unit, other.unit} == {"months", "seconds"}:
            # A few frames, or those of a 360-day calendar, do not tell 30 days from a month.
            ours, theirs = (s.amount * _MEAN_MONTH ** (s.unit == "months") for s in (self, other))
            tolerated = max(tolerated, 1.02)
        elif self.unit != other.unit:
            return not (self.unit and other.unit)
        return max(ours, theirs) <= min(ours, theirs) * tolerated

    def __str__(self) -> str:
        amount, unit = self.amount, self.unit
        if unit == "seconds":
            whole = (u for u in ("days", "hours", "minutes") if amount % _SECONDS_IN[u] == 0)
            unit = next(whole, unit)
            amount /= _SECONDS_IN[unit]
        return f"{amount:g} {unit.removesuffix('s') if amount == 1 else unit}".rstrip()


class _Units(NamedTuple):
    """The length of a unit of time, and the date that it counts from, in seconds since 1970."""

    seconds: Fraction
    origin: Fraction


def calendar_of(axis: Axis) -> str | None:
    """Return the usual name of the axis's calendar, or None if its times are no dates."""
    return _calendar(axis) if _units_of(axis) else None


def scale_of(axis: Axis) -> str:
    """Return words for what the times count, which are equal if times can be compared."""
    if calendar := calendar_of(axis):
        return f"dates of the {calendar.replace('proleptic_gregorian', 'standard')} calendar"
    units = axis.attributes.get("units")
    return f"times in {units}" if units else "times without a unit"


def converted(axis: Axis, like: Axis) -> np.ndarray:
    """Return the axis's times in the units of `like`, which has the same scale."""
    assert axis.values is not None
    own, wanted = _units_of(axis), _units_of(like)
    if own is None or wanted is None or own == wanted:
        return axis.values
    offset = (own.origin - wanted.origin) / wanted.seconds
    return _linear(axis.values, own.seconds / wanted.seconds, offset)


def dates_of(axis: Axis) -> np.ndarray:
    """Return the times, which must be dates, as those of cftime. A missing time gives None."""
    import cftime

    units = _units_of(axis)
    assert units is not None and axis.values is not None
    is_known = np.isfinite(axis.values)
    since_origin = _linear(axis.values[is_known], units.seconds * 10**6, Fraction())
    if since_origin.dtype.kind == "f":
        since_origin = since_origin.round()
        seconds = (since_origin / 1e6).round() * 1e6  # A float of days is rarely a whole second.
        since_origin = np.where(
            np.abs(since_origin - seconds) <= 1e-15 * np.abs(seconds), seconds, since_origin
        )
    microseconds = since_origin.astype(np.int64) + int(units.origin * 10**6)
    dates = np.full(axis.values.shape, None)
    if microseconds.size:
        dates[is_known] = cftime.num2date(
            microseconds, "microseconds since 1970-01-01", _calendar(axis)
        )
    return dates


def numbers_of(dates: Any, like: Axis) -> np.ndarray:
    """Return dates of cftime as numbers in the units of `like`. None gives NaN."""
    import cftime

    units, dates = _units_of(like), np.asarray(dates, object)
    assert units is not None
    epoch = cftime.datetime(1970, 1, 1, calendar=_calendar(like))
    is_known = np.array([date is not None for date in dates.flat], bool).reshape(dates.shape)
    ticks = np.zeros(dates.shape, np.int64)
    origin = int(units.origin * 10**6)
    ticks[is_known] = [(date - epoch) // _MICROSECOND - origin for date in dates[is_known]]
    numbers = _linear(ticks, 1 / (units.seconds * 10**6), Fraction())
    return numbers if is_known.all() else np.where(is_known, numbers, np.nan)


def gaps_of(times: np.ndarray) -> np.ndarray:
    """Return the differences between consecutive times, which are NaN beside a missing one."""
    return np.diff(_widened(times)).astype(np.float64)


def usual_gap(gaps: np.ndarray) -> float | None:
    """Return the usual time between frames: the lower quartile, so that most may be jumps."""
    forward = np.sort(gaps[gaps > 0])
    return float(forward[(len(forward) - 1) // 4]) if len(forward) else None


def are_jumps(gaps: np.ndarray, usual: float) -> np.ndarray:
    """Return which gaps are too far from the usual one for a window to span them."""
    return ~((gaps <= usual * _TOLERATED) & (gaps >= usual / _TOLERATED))


def step_of(axis: Axis) -> TimeStep | None:
    """Return the usual step between the axis's times, or None if no time follows another."""
    if axis.values is None or not (usual := usual_gap(gaps := gaps_of(axis.values))):
        return None
    places = np.flatnonzero(~are_jumps(gaps, usual))
    regular, rounding = gaps[places], 0.0
    if axis.values.dtype.kind == "f":
        rounding = float(np.spacing(np.nanmax(np.abs(axis.values))))
    is_even = bool(np.ptp(regular) <= 1e-3 * usual + 2 * rounding)
    amount = float(regular.mean()) if np.ptp(regular) else usual
    if not (seconds := _seconds_in_unit(axis)):
        return TimeStep(amount, _unit_name(axis), is_even)
    amount = float(Fraction(amount) * seconds)
    if (
        calendar_of(axis)
        and amount >= 28 * _DAY
        and (months := _months_apart(axis, places, is_even))
    ):
        return TimeStep(float(months), "months")
    if round(amount) and abs(amount - round(amount)) <= rounding * seconds / len(regular):
        amount = float(round(amount))  # An hour is no exact float of days.
    return TimeStep(amount, "seconds", is_even)


def advanced(axis: Axis, step: TimeStep, counts: np.ndarray | int) -> np.ndarray:
    """Return the axis's times plus `counts` steps, in its units. The two arrays are broadcast."""
    assert axis.values is not None
    if calendar_of(axis) and step.unit == "months":
        return numbers_of(
            _months_later(dates_of(axis), np.multiply(counts, round(step.amount))), axis
        )
    seconds = _seconds_in_unit(axis)
    length = Fraction(repr(float(step.amount)))
    if step.unit == "seconds" and seconds:
        length /= seconds
    return _widened(axis.values) + _linear(np.asarray(counts), length, Fraction())


def _months_apart(axis: Axis, places: np.ndarray, is_even: bool) -> int:
    """Return how many calendar months lie between the times at `places` and the next, or 0."""
    before, after = dates_of(axis.part(places)), dates_of(axis.part(places + 1))
    pairs = list(zip(before, after, strict=True))
    months = {12 * (b.year - a.year) + b.month - a.month for a, b in pairs}
    if len(months) > 1:
        return 0
    count = months.pop()
    # Equal gaps, such as 30 days, are months only if they keep their place in the month.
    if is_even and not (_months_later(np.append(before, after[-1]), count)[:-1] == after).all():
        return 0
    return count


def _months_later(dates: np.ndarray, months: np.ndarray | int) -> np.ndarray:
    """Move dates by whole months. Those in the middle or at the end of their months stay there."""

    def start(date: Any, later: int = 0) -> Any:
        year, month = divmod(12 * date.year + date.month - 1 + int(later), 12)
        return date.replace(
            year=year, month=month + 1, day=1, hour=0, minute=0, second=0, microsecond=0
        )

    known = [date for date in dates.flat if date is not None]
    is_fixed_day = (
        len({date.day for date in known}) == 1 and len({d.daysinmonth for d in known}) > 1
    )
    in_middle = not is_fixed_day and all(d - start(d) == start(d, 1) - d for d in known)
    at_end = all(date.day == date.daysinmonth for date in known)

    def moved(date: Any, later: int) -> Any:
        if date is None:
            return None
        first = start(date, later)
        if in_middle:
            return first + (start(first, 1) - first) / 2
        day = first.daysinmonth if at_end else min(date.day, first.daysinmonth)
        return date.replace(year=first.year, month=first.month, day=day)

    return np.asarray(np.frompyfunc(moved, 2, 1)(dates, months))


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64, copy=False)


def _linear(values: np.ndarray, factor: Fraction, offset: Fraction) -> np.ndarray:
    """Return `values * factor + offset`, as whole numbers where those are given and result."""
    divisor = math.lcm(factor.denominator, offset.denominator)
    scale, shift = int(factor * divisor), int(offset * divisor)
    values = _widened(values)
    if values.dtype.kind == "i":
        largest = max(int(np.abs(values).max(initial=1)) * scale + abs(shift), divisor)
        scaled = (values if largest < 2**63 else values.astype(object)) * scale + shift
        if largest // divisor < 2**63 and not np.any(scaled % divisor):
            return np.asarray(scaled // divisor, np.int64)
        return np.asarray(scaled / divisor, np.float64)
    return (values * float(scale) + float(shift)) / float(divisor)


def _unit_name(axis: Axis) -> str:
    return _SINCE.split(axis.attributes.get("units", ""))[0].strip()


def _seconds_in_unit(axis: Axis) -> Fraction | None:
    units = _units_of(axis)
    return units.seconds if units else _SECONDS_IN.get(_unit_name(axis).lower())


def _calendar(axis: Axis) -> str:
    name = axis.attributes.get("calendar", "standard").lower()
    return _CALENDARS.get(name, name)


def _units_of(axis: Axis) -> _Units | None:
    return _parsed(axis.attributes.get("units", ""), _calendar(axis))


@lru_cache(maxsize=4096)
def _parsed(units: str, calendar: str) -> _Units | None:
    if len(parts := _SINCE.split(units)) != 2:
        return None
    import cftime

    unit, origin = parts
    is_nano = _SECONDS_IN.get(unit.strip().lower()) == Fraction("1e-9")  # which cftime lacks
    try:
        zero, one = cftime.num2date(
            [0, 1], f"microseconds since {origin}" if is_nano else units, calendar
        )
        epoch = cftime.datetime(1970, 1, 1, calendar=calendar, has_year_zero=zero.has_year_zero)
    except (ValueError, TypeError, OverflowError):  # such as months, which have no one length
        return None
    seconds = Fraction((one - zero) // _MICROSECOND, 10**9 if is_nano else 10**6)
    return _Units(seconds, Fraction((zero - epoch) // _MICROSECOND, 10**6))
