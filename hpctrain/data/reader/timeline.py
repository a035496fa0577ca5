"""What time coordinates decide: the order of files, and where time jumps."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.scan import RowGroup, ScannedFile

# The time between frames may vary by this factor, as months do, and still be no jump.
_TOLERATED = 1.4
_SECONDS = "seconds since 1970-01-01"
_CALENDARS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}
_IGNORING = "To take the steps as they are stored, set decode to false."


class TimeConversion(NamedTuple):
    """Converts a file's times to ones that compare with those of any file on the same `scale`."""

    scale: str
    factor: float = 1.0
    offset: float = 0.0

    def common(self, times: np.ndarray) -> np.ndarray:
        return times * np.float64(self.factor) + self.offset

    def own(self, times: np.ndarray) -> np.ndarray:
        return (times - self.offset) / self.factor


def time_axis(group: RowGroup) -> Axis | None:
    """Return the first time axis with coordinates among the group's columns."""
    axes = (column.time for column in group.columns)
    known = (a for a in axes if a and a.values is not None and (a.kind == "time" or a.joins_files))
    return next(known, None)


def conversion_of(axis: Axis) -> TimeConversion:
    return _conversion(
        axis.attributes.get("units", ""), axis.attributes.get("calendar", "standard").lower()
    )


def times_of(group: RowGroup) -> np.ndarray | None:
    """Return the times of the group's frames on their common scale, if the file gives them."""
    axis = time_axis(group)
    return None if axis is None or axis.values is None else conversion_of(axis).common(axis.values)


def in_time_order(files: list[ScannedFile]) -> list[ScannedFile]:
    """Sort the files of a series by time. Files without times stay in their order."""
    filled = [(file, group) for file in files for group in file.groups if group.rows]
    for file, group in filled:
        if group.trajectories > 1:
            raise InputError(
                f"series joins the files into one trajectory, but {file.path} holds "
                f"{group.trajectories}. Leave series out, or take one with a slice such as u[0]."
            )
    scales = {(axis := time_axis(g)) and conversion_of(axis).scale: file.path for file, g in filled}
    if len(scales) > 1:
        said = [f"{path} has {scale or 'no times'}" for scale, path in scales.items()]
        raise InputError(
            f"The files are no series, since their times cannot be compared: {said[0]}, and "
            f"{said[1]}. {_IGNORING}"
        )
    if None in scales or not filled:
        return files
    spans = {id(g): (t[0], t[-1]) for _, g in filled if (t := times_of(g)) is not None}
    firsts = {file.path: spans[id(group)][0] for file, group in reversed(filled)}
    files = sorted(files, key=lambda file: firsts.get(file.path, -np.inf))
    ends = [(file.path, *spans[id(g)]) for file in files for g in file.groups if g.rows]
    for (earlier, _, last), (later, first, _) in pairwise(ends):
        if first <= last:
            who = f"{earlier} and {later}" if earlier != later else f"the groups of {later}"
            raise InputError(
                f"The times of {who} overlap, so they are no series. Leave out one of them, or "
                "repeated steps with a slice such as u[1:]. For separate trajectories, leave out "
                "series."
            )
    return files


class Timeline:
    """The places where time jumps in the stored frames of some groups.

    Attributes:
        jumps: For each group in which time jumps, the frames that come after a jump.
        goes_on: For each group, whether it continues the one before.
        interval: The usual time between frames, on the common scale, if there is one.
    """

    def __init__(self, groups: Sequence[tuple[ScannedFile, RowGroup]], series: bool) -> None:
        numbers = [number for number, (_, group) in enumerate(groups) if group.rows]
        times = {n: found for n in numbers if (found := times_of(groups[n][1])) is not None}
        self.interval = (
            _usual(np.diff(np.concatenate(list(times.values())))) if series and times else None
        )
        self.jumps: dict[int, np.ndarray] = {}
        self.goes_on = np.zeros(len(groups), bool)
        for number, own in times.items():
            gaps = np.diff(own)
            if len(gaps) and (gaps < 0).all():
                raise InputError(
                    f"In {groups[number][0].path}, time runs backwards. Turn the fields round with "
                    f"a slice such as u[::-1]. {_IGNORING}"
                )
            usual = 1.0 if is_packed(groups[number][1]) else self.interval or _usual(gaps)
            if usual and len(places := np.flatnonzero(_are_jumps(gaps, usual))):
                self.jumps[number] = places + 1
        for before, number in pairwise(numbers):
            are_packed = is_packed(groups[before][1]) and is_packed(groups[number][1])
            if are_packed or (series and times):
                gap = times[number][:1] - times[before][-1]
                self.goes_on[number] = not _are_jumps(
                    gap, 1.0 if are_packed else self.interval or 1.0
                )[0]
            else:
                self.goes_on[number] = series
            self.goes_on[before + 1 : number] = True  # empty files part nothing


def is_packed(group: RowGroup) -> bool:
    """Return whether the group's times are the marks that `pack` gives trajectories."""
    return bool((axis := time_axis(group)) and axis.joins_files)


def _usual(gaps: np.ndarray) -> float | None:
    """Return the usual time between frames: the lower quartile, so that most may be jumps."""
    forward = gaps[gaps > 0]
    return float(np.quantile(forward, 0.25, method="lower")) if len(forward) else None


def _are_jumps(gaps: np.ndarray, usual: float) -> np.ndarray:
    return (gaps > usual * _TOLERATED) | (gaps < usual / _TOLERATED)


@lru_cache(maxsize=4096)
def _conversion(units: str, calendar: str) -> TimeConversion:
    if " since " in units.lower():
        import cftime

        try:
            dates = cftime.num2date([0, 1], units, calendar)
            offset = float(cftime.date2num(dates[0], _SECONDS, calendar))
        except ValueError:  # such as months, which have no one length
            pass
        else:
            scale = f"dates of the {_CALENDARS.get(calendar, calendar)} calendar"
            return TimeConversion(scale, (dates[1] - dates[0]).total_seconds(), offset)
    return TimeConversion(f"times in {units}" if units else "times without a unit")
