"""Turns times that are not stored as CF says into numbers with CF's units.

Those are dates as text, numpy's dates and durations, and the absolute time axis of CDO.
"""

import re
from datetime import timedelta
from typing import Any

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.times import numbers_of

_NOT_A_TIME = np.iinfo(np.int64).min  # xarray writes a missing date as this number.
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_DATE = re.compile(
    r"(-?\d{4,})-(\d\d)(?:-(\d\d)(?:[_T ](\d\d)(?:[:.](\d\d)(?:[:.](\d\d)(?:\.(\d+))?)?)?Z?)?)?"
)
_ABSOLUTE = re.compile(r"(day|month|year) as %Y(%m(%d)?)?(\.%f)?")


def as_numbers(axis: Axis) -> Axis:
    """Return a time axis with numbers for values, of which missing ones are NaN.

    An InputError continues "the coordinate NAME ".
    """
    assert axis.values is not None
    if axis.values.dtype.kind in "Mm":
        return _from_numpy(axis, axis.values)
    if axis.has_labels or _ABSOLUTE.fullmatch(axis.attributes.get("units", "")):
        return _from_dates(axis, axis.values)
    if axis.values.dtype == np.int64 and (is_missing := axis.values == _NOT_A_TIME).any():
        return axis._replace(values=np.where(is_missing, np.nan, axis.values))
    return axis


def _from_numpy(axis: Axis, values: np.ndarray) -> Axis:
    kind, is_missing = values.dtype.kind, np.isnat(values)
    exact = (u for u in _UNITS if ((values.astype(f"{kind}8[{u}]") == values) | is_missing).all())
    unit = next(exact, "ns")

    def numbers(times: np.ndarray) -> np.ndarray:
        whole = times.astype(f"{kind}8[{unit}]").astype(np.int64)
        return np.where(np.isnat(times), np.nan, whole) if np.isnat(times).any() else whole

    units = {"units": _UNITS[unit]}
    if kind == "M":
        units = {"units": f"{_UNITS[unit]} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return axis._replace(
        values=numbers(values),
        attributes={**axis.attributes, **units},
        bounds=None if axis.bounds is None else numbers(axis.bounds),
    )


def _from_dates(axis: Axis, values: np.ndarray) -> Axis:
    calendar = axis.attributes.get("calendar", "proleptic_gregorian")
    period = axis.attributes.get("units", "").partition(" ")[0]

    def date(value: Any) -> Any:
        try:
            if isinstance(value, str):
                return _date_of_text(value, calendar)
            return _date_of_digits(value, period, calendar)
        except (ValueError, OverflowError):
            raise InputError(
                f"holds {value!r}, which is no date of the {calendar} calendar."
            ) from None

    to_dates = np.frompyfunc(date, 1, 1)
    dates = to_dates(values)
    unit = "microseconds" if any(d is not None and d.microsecond for d in dates.flat) else "seconds"
    units = {"units": f"{unit} since 1970-01-01", "calendar": calendar}
    axis = axis._replace(attributes={**axis.attributes, **units})
    bounds = None if axis.bounds is None else numbers_of(to_dates(axis.bounds), axis)
    return axis._replace(values=numbers_of(dates, axis), bounds=bounds)


def _date_of_text(text: str, calendar: str) -> Any:
    """Return the date of a text such as 2010-06-01_12:00:00, or None if the text is empty."""
    import cftime

    if not text:
        return None
    if not (match := _DATE.fullmatch(text.strip())):
        raise ValueError(text)
    year, month, day, *clock, fraction = match.groups("")
    hour, minute, second = (int(part or 0) for part in clock)
    midnight = cftime.datetime(int(year), int(month), int(day or 1), calendar=calendar)
    microsecond = int(f"{fraction:0<6.6}")
    return midnight.replace(hour=hour, minute=minute, second=second, microsecond=microsecond)


def _date_of_digits(number: float, period: str, calendar: str) -> Any:
    """Return the date of a number such as 20000131.5, whose fraction is one of the `period`."""
    import cftime

    if np.isnan(number):
        return None
    whole, fraction = divmod(number, 1)
    digits = {"day": whole, "month": whole * 100 + 1, "year": whole * 10000 + 101}[period]
    year, rest = divmod(int(digits), 10000)
    start = cftime.datetime(year, *divmod(rest, 100), calendar=calendar)
    days = 1 if period == "day" else start.daysinmonth
    if period == "year":
        days = (start.replace(year=year + 1) - start).days
    return start + timedelta(seconds=round(fraction * days * 86400))
