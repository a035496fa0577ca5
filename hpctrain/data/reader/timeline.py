"""What time coordinates decide: the order of files, and where time jumps."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.scan import RowGroup, ScannedFile
from hpctrain.data.sources.times import (
    TimeStep,
    are_jumps,
    calendar_of,
    converted,
    gaps_of,
    scale_of,
    step_of,
    usual_gap,
)

_IGNORING = "To take the steps as they are stored, set decode to false."


def time_axis(group: RowGroup) -> Axis | None:
    """Return the first time axis with coordinates among the group's columns."""
    axes = (column.time for column in group.columns)
    known = (a for a in axes if a and a.values is not None and (a.kind == "time" or a.joins_files))
    return next(known, None)


def dates_axis(file: ScannedFile, group: RowGroup, user: str) -> Axis:
    """Return the group's times, or refuse them if they are no dates. `user` is what needs them."""
    axis = time_axis(group)
    if axis is None or not calendar_of(axis):
        found = "no times" if axis is None or axis.joins_files else scale_of(axis)
        raise InputError(
            f"{user} needs dates, but the rows of {file.path} have {found}. Give them a time "
            "coordinate with units such as 'hours since 2020-01-01', and leave decode on."
        )
    return axis


def frame_times(groups: Sequence[tuple[ScannedFile, RowGroup]]) -> Axis | None:
    """Return the exact time of every stored frame, in the units of the first file.

    The result is None unless all files give times that can be compared.
    """
    filled = [group for _, group in groups if group.rows]
    axes = [axis for group in filled if (axis := time_axis(group)) and not axis.joins_files]
    if len(axes) < len(filled) or len(set(map(scale_of, axes))) != 1:
        return None
    return _joined([a for a, g in zip(axes, filled, strict=True) for _ in range(g.trajectories)])


def in_time_order(files: list[ScannedFile]) -> list[ScannedFile]:
    """Sort the files of a series by time. Files without times stay in their order."""
    filled = [(file, group) for file in files for group in file.groups if group.rows]
    for file, group in filled:
        if group.trajectories > 1:
            raise InputError(
                f"series joins the files into one trajectory, but {file.path} holds "
                f"{group.trajectories}. Leave series out, or take one with a slice such as u[0]."
            )
    scales = {(axis := time_axis(g)) and scale_of(axis): file.path for file, g in filled}
    if len(scales) > 1:
        said = [f"{path} has {scale or 'no times'}" for scale, path in scales.items()]
        raise InputError(
            f"The files are no series, since their times cannot be compared: {said[0]}, and "
            f"{said[1]}. {_IGNORING}"
        )
    if None in scales or not filled:
        return files
    axes = {id(group): axis for _, group in filled if (axis := time_axis(group))}
    spans = {}
    for file, group in filled:
        times = converted(axes[id(group)], axes[id(filled[0][1])])
        if not len(known := times[np.isfinite(times)]):
            raise InputError(
                f"All times of {file.path} are missing, so it has no place in the series. Leave "
                "it out."
            )
        spans[id(group)] = known[0], known[-1]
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
    """The step between the stored frames of some groups, and the places where time jumps.

    Attributes:
        jumps: For each group in which time jumps, the frames that come after a jump. A frame whose
            time is missing has a jump on both sides.
        goes_on: For each group, whether it continues the one before.
        step: The usual time between frames, if the files give times.
        step_origin: The path of a file that has this step.
    """

    def __init__(self, groups: Sequence[tuple[ScannedFile, RowGroup]], series: bool) -> None:
        numbers = [number for number, (_, group) in enumerate(groups) if group.rows]
        axes = {n: axis for n in numbers if (axis := time_axis(groups[n][1]))}
        whole = _joined(list(axes.values())) if series and axes else None
        times = {n: converted(axis, whole or axis) for n, axis in axes.items()}
        interval = usual_gap(gaps_of(converted(whole, whole))) if whole else None
        self.jumps: dict[int, np.ndarray] = {}
        self.goes_on = np.zeros(len(groups), bool)
        for number, own in times.items():
            gaps = gaps_of(own)
            if (gaps < 0).any() and not (gaps >= 0).any():
                raise InputError(
                    f"In {groups[number][0].path}, time runs backwards. Turn the fields round with "
                    f"a slice such as u[::-1]. {_IGNORING}"
                )
            usual = 1.0 if axes[number].joins_files else interval or usual_gap(gaps)
            if len(places := np.flatnonzero(are_jumps(gaps, usual) if usual else np.isnan(gaps))):
                self.jumps[number] = places + 1
        for before, number in pairwise(numbers):
            are_packed = is_packed(groups[before][1]) and is_packed(groups[number][1])
            if are_packed or whole:
                gap = gaps_of(np.append(times[before][-1], times[number][0]))
                self.goes_on[number] = not are_jumps(gap, 1.0 if are_packed else interval or 1.0)[0]
            else:
                self.goes_on[number] = series
            self.goes_on[before + 1 : number] = True  # empty files part nothing
        timed = [(groups[n][0].path, axis) for n, axis in axes.items() if not axis.joins_files]
        self.step, self.step_origin = _common_step(timed, whole)


def is_packed(group: RowGroup) -> bool:
    """Return whether the group's times are the marks that `pack` gives trajectories."""
    return bool((axis := time_axis(group)) and axis.joins_files)


def _joined(axes: Sequence[Axis]) -> Axis:
    """Return the times of several axes end to end, in the units of the first."""
    first, bounds = axes[0], None
    if all(axis.bounds is not None for axis in axes):
        bounds = np.concatenate([converted(a._replace(values=a.bounds), first) for a in axes])
    return first._replace(values=np.concatenate([converted(a, first) for a in axes]), bounds=bounds)


def _common_step(
    timed: Sequence[tuple[str, Axis]], series: Axis | None
) -> tuple[TimeStep | None, str]:
    """Return the step of these files and a file that has it, or refuse files whose steps differ.

    `series` holds the times of all the files, if they are one series.
    """
    # In a series, the one gap of a file with two frames may be a jump.
    fewest = 3 if series else 2
    enough = [(path, a) for path, a in timed if a.values is not None and len(a.values) >= fewest]
    steps = [(step, path) for path, axis in enough if (step := step_of(axis))]
    for step, path in steps[1:]:
        if not step.matches(steps[0][0]):
            raise InputError(
                f"The time step of {path} is {step}, but that of {steps[0][1]} is {steps[0][0]}. "
                "One model cannot advance by both, so leave out the files of one step, or "
                f"resample them. {_IGNORING}"
            )
    if series and timed:
        return step_of(series), steps[0][1] if steps else timed[0][0]
    return steps[0] if steps else (None, "")
