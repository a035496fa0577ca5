"""Finds the stored rows that lie in a period, and cuts scanned files down to them."""

import numpy as np

from hpctrain.base.errors import InputError, TooLittleData
from hpctrain.data.periods import Period
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.timeline import dates_axis, frame_times
from hpctrain.data.sizing import edges_of
from hpctrain.data.sources.scan import RowGroup, ScannedFile
from hpctrain.data.sources.times import dates_of


def cut_to(files: list[ScannedFile], period: Period, series: bool, span: int) -> list[ScannedFile]:
    """Return the files as if they held only the period. Files outside it are left out.

    If the period is for one frame of windows of `span` frames, their other frames are kept too.
    """
    groups = [(file, group) for file in files for group in file.groups]
    wanted = [_rows_in(period, file, group) for file, group in groups]
    if not any(wanted):
        raise TooLittleData(f"The data has no time in {period}.{_extent(groups)}")
    if period.frame is not None:
        lengths = [group.rows for _, group in groups]
        wanted = _widened(wanted, lengths, period.frame, span - 1 - period.frame, series)
    rows, kept = iter(wanted), []
    for file in files:
        if taken := [(group, some) for group in file.groups if (some := next(rows))]:
            parts = tuple(part_of(group, some) for group, some in taken)
            kept.append(file._replace(groups=parts, first_row=taken[0][1].start))
    return kept


def frames_in(catalog: Catalog, period: Period) -> Selection:
    """Select the catalog's rows that lie in the period."""
    rows = [_rows_in(period, file, group) for file, group in catalog.groups]
    ends = np.repeat([(some.start, some.stop) for some in rows], catalog.trajectories, axis=0)
    starts, stops = ends.T + catalog.trajectory_edges[:-1]
    return Selection(starts, stops)


def _rows_in(period: Period, file: ScannedFile, group: RowGroup) -> range:
    if not group.rows:
        return range(0)
    times = dates_axis(file, group, period.setting)
    if not len(places := np.flatnonzero(period.holds(times))):
        return range(0)
    first, stop = int(places[0]), int(places[-1]) + 1
    assert times.values is not None
    if np.isfinite(times.values[first:stop]).sum() > len(places):
        raise InputError(
            f"The times of {file.path} are not in order, so {period} is no one run of its rows. "
            "Sort the file by time."
        )
    return range(first, stop)


def _widened(
    wanted: list[range], lengths: list[int], before: int, after: int, series: bool
) -> list[range]:
    """Add the frames before and after the wanted ones, which in a series lie in other files too."""
    if not series:
        return [
            range(max(rows.start - before, 0), min(rows.stop + after, length)) if rows else rows
            for rows, length in zip(wanted, lengths, strict=True)
        ]
    edges = edges_of(np.array(lengths)).tolist()
    filled = [(edge, rows) for edge, rows in zip(edges, wanted, strict=False) if rows]
    start = min(edge + rows.start for edge, rows in filled) - before
    stop = max(edge + rows.stop for edge, rows in filled) + after
    return [
        range(max(start - edge, 0), min(stop - edge, length))
        for edge, length in zip(edges, lengths, strict=False)
    ]


def part_of(group: RowGroup, rows: range) -> RowGroup:
    """Return the group as if each of its trajectories had only these rows."""
    if len(rows) == group.rows:
        return group
    if ragged := [column.storage.path for column in group.columns if column.end_to_end]:
        raise InputError(
            f"The rows of {ragged[0]!r} lie end to end, so a period cannot take a part of a file. "
            "Let the period begin and end with whole files."
        )
    columns = tuple(column.with_rows(slice(rows.start, rows.stop)) for column in group.columns)
    return group._replace(columns=columns, rows=len(rows))


def _extent(groups: list[tuple[ScannedFile, RowGroup]]) -> str:
    """Return a sentence with the first and the last time of the data, if there are any."""
    times = frame_times(groups)
    if times is None or times.values is None or not np.isfinite(times.values).any():
        return ""
    first, last = dates_of(
        times.part(np.array([np.nanargmin(times.values), np.nanargmax(times.values)]))
    )
    return f" Its times run from {first.isoformat()} to {last.isoformat()}."
