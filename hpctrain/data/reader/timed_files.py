"""Scans files and applies what their times decide: order, period and computed fields."""

from collections.abc import Mapping

from hpctrain.base.collectives import Communicator, run_on_root
from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.periods import Period
from hpctrain.data.reader.catalog import scan_together
from hpctrain.data.reader.extents import Extents
from hpctrain.data.reader.period_rows import cut_to
from hpctrain.data.reader.timeline import dates_axis, in_time_order
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.clocks import CLOCKS, ClockColumn
from hpctrain.data.sources.paths import Paths, find_files
from hpctrain.data.sources.scan import RowGroup, ScannedFile, scan_files


def timed_files(
    paths: Paths,
    fields: Mapping[str, Field],
    comm: Communicator,
    series: bool = False,
    period: Period | None = None,
) -> list[ScannedFile]:
    """Return the scanned files, with a column for each field and only the period. Collective."""
    clocks = {name: field for name, field in fields.items() if field.path in CLOCKS}
    if clocks:
        clocks = run_on_root(comm, lambda: _not_stored(clocks, find_files(paths)[0]))
    stored = {name: field for name, field in fields.items() if name not in clocks}
    for clock in clocks.values():
        if clock.constant:
            raise InputError(f"{clock.path!r} changes with time, so take it out of constants.")
        if all(field.constant for field in stored.values()):
            raise InputError(
                f"{clock.path!r} is computed from the times of the other fields, so give at least "
                "one more that has rows."
            )
    files = scan_together(paths, stored, comm, reads_times=bool(period or clocks))
    if isinstance(paths, Extents) and not paths.period:
        files = paths.cut(files)
    if series:
        files = in_time_order(files)
    if period:
        span = max(field.steps[-1] + 1 if field.steps else 1 for field in stored.values())
        files = cut_to(files, period, series, span)
    if isinstance(paths, Extents) and paths.period and paths.period == period:
        files = paths.cut(files)
    if not clocks:
        return files
    places = {place: clocks[name].path for place, name in enumerate(fields) if name in clocks}
    return [
        file._replace(groups=tuple(_with_clocks(file, group, places) for group in file.groups))
        for file in files
    ]


def _not_stored(clocks: Mapping[str, Field], path: str) -> dict[str, Field]:
    """Leave out the fields that a file really holds, as a compound `time` with a `day` does."""
    computed = {}
    for name, field in clocks.items():
        try:
            scan_files([path], [field])
        except InputError:
            computed[name] = field
    return computed


def _with_clocks(file: ScannedFile, group: RowGroup, places: Mapping[int, str]) -> RowGroup:
    columns = list(group.columns)
    for place, name in places.items():
        times = dates_axis(file, group, repr(name)) if group.rows else Axis()
        columns.insert(place, ClockColumn.of(name, times, group.rows))
    return group._replace(columns=tuple(columns))
