"""Joins admitted files to the data, without those that would stop the run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpctrain.base.errors import InputError
from hpctrain.builders.files.admission import Admitted
from hpctrain.data import ShardedDataset
from hpctrain.data.growing import rows_from, with_files


class Joined(NamedTuple):
    """All the data, the new files that are in it, and the reason for each that is not."""

    whole: ShardedDataset
    admitted: list[Admitted]
    reasons: dict[str, str]


def note_digests(admitted: list[Admitted], whole: ShardedDataset) -> None:
    """Let the reader tell whether these files are still the same, once they have been touched."""
    catalog = whole.reader.table.catalog.stored
    assert catalog.digests
    catalog.digests = catalog.digests.including((a.scanned, a.entry.digest or "") for a in admitted)


def joined(
    data: ShardedDataset,
    admitted: list[Admitted],
    read_before: Sequence[ShardedDataset],
    try_rows: Callable[[ShardedDataset], None],
) -> Joined:
    """Add the files whose times fit, and whose rows pass `try_rows`. Collective.

    A file that is taken in stays for good, so one bad label would otherwise stop every resume.
    """

    def added(earlier: ShardedDataset, some: list[Admitted]) -> ShardedDataset:
        whole = with_files(earlier, [one.matched for one in some], read_before)
        note_digests(some, whole)
        try_rows(rows_from(whole, [one.entry.path for one in some]))
        return whole

    try:
        return Joined(added(data, admitted) if admitted else data, admitted, {})
    except InputError:
        result = Joined(data, [], {})
    for one in admitted:
        try:
            result = result._replace(whole=added(result.whole, [one]))
            result.admitted.append(one)
        except InputError as error:
            result.reasons[one.entry.path] = str(error)
    return result
