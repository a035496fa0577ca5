"""Period, the times from one ISO date to another, which any calendar can interpret."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.times import calendar_of, numbers_of

_ISO_DATE = re.compile(
    r"(\d{4})(?:-?(\d\d)(?:-?(\d\d)(?:[T ](\d\d)(?::?(\d\d)(?::?(\d\d)(?:\.(\d+))?)?)?Z?)?)?)?"
)
# The least and the greatest value in any calendar, from the year down to the microsecond.
_EARLIEST = (0, 1, 1, 0, 0, 0, 0)
_LATEST = (9999, 12, 31, 23, 59, 59, 999_999)


@dataclass(frozen=True)
class Period:
    """The times from the beginning of one date to the end of another, as xarray slices them.

    Attributes:
        start, end: ISO dates of any precision, such as 2020, 2020-03 or 2020-03-01T06.
        setting: The name that messages give the period.
        frame: If given, only this frame of a window must lie in the period, and not all of them.
    """

    start: str
    end: str
    setting: str = "period"
    frame: int | None = None

    def __post_init__(self) -> None:
        if _first_moment(self.start) > _last_moment(self.end):
            raise InputError(f"ends at {self.end}, before it starts at {self.start}.")

    @classmethod
    def of(cls, given: "Sequence[object] | Period") -> "Period":
        """Return the period between two dates that a user has given in Python."""
        if isinstance(given, Period):
            return given
        try:
            start, end = map(str, given)
            return cls(start, end)
        except InputError as error:
            raise InputError(f"period {error}") from None
        except ValueError:
            raise InputError(f"period takes two dates, and not {given!r}.") from None

    def __str__(self) -> str:
        return f"{self.setting} {self.start} {self.end}"

    def holds(self, times: Axis) -> np.ndarray:
        """Return which of these times, which must be dates, lie in the period."""
        calendar, values = calendar_of(times), times.values
        assert calendar and values is not None
        try:
            edges = [_date(_first_moment(self.start), calendar), _date_after(self.end, calendar)]
        except ValueError:
            raise InputError(
                f"{self} names a date that the data's calendar, {calendar}, does not have. A year "
                "or a month, such as 2020-02, stands for all of its days."
            ) from None
        start, stop = numbers_of(edges, times)
        if values.dtype.kind == "f":  # An hour is no exact float of days.
            values = values + 2 * np.spacing(np.abs(values, dtype=np.float64))
        return (start <= values) & (values < stop)


def _parts(text: str) -> tuple[tuple[int, ...], int]:
    """Return the numbers that a date gives, and the microseconds of its last digit of seconds."""
    if match := _ISO_DATE.fullmatch(text):
        *whole, decimals = match.groups()
        numbers = [int(number) for number in whole if number]
        if decimals:
            numbers.append(int(decimals[:6].ljust(6, "0")))
        if all(low <= n <= high for n, low, high in zip(numbers, _EARLIEST, _LATEST, strict=False)):
            return tuple(numbers), 10 ** max(0, 6 - len(decimals or ""))
    raise InputError(f"takes ISO dates, such as 2020, 2020-03 or 2020-03-01T06, and not {text!r}.")


def _first_moment(text: str) -> tuple[int, ...]:
    numbers, _ = _parts(text)
    return numbers + _EARLIEST[len(numbers) :]


def _last_moment(text: str) -> tuple[int, ...]:
    numbers, microseconds = _parts(text)
    if len(numbers) == len(_LATEST):
        return (*numbers[:-1], numbers[-1] + microseconds - 1)
    return numbers + _LATEST[len(numbers) :]


def _date_after(text: str, calendar: str) -> Any:
    """Return the first moment after the year, month, day or shorter time that `text` names."""
    year, month, day, *clock = _last_moment(text)
    if len(_parts(text)[0]) < 3:
        day = _date((year, month, 1), calendar).daysinmonth
    return _date((year, month, day, *clock), calendar) + timedelta(microseconds=1)


def _date(numbers: tuple[int, ...], calendar: str) -> Any:
    import cftime

    year, month, day, hour, minute, second, microsecond = numbers + _EARLIEST[len(numbers) :]
    return cftime.datetime(year, month, day, hour, minute, second, microsecond, calendar=calendar)
