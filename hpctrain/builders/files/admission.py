"""Judges new files. Each is read on one rank, and all ranks get the verdict."""

from collections.abc import Sequence
from typing import NamedTuple

from hpctrain.base.errors import DataChanged, InputError, listing
from hpctrain.builders.files.entries import entry_of
from hpctrain.cluster import signals
from hpctrain.data import ShardedDataset
from hpctrain.data.comparing import MARKS, has_packed_gap
from hpctrain.data.growing import Fit, matched_file, scan_new_file
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.extents import first_rows
from hpctrain.data.reader.file_digests import contents_of
from hpctrain.data.sources.arrivals import Arrival, Arrivals
from hpctrain.data.sources.file_states import signature_of, state_of
from hpctrain.data.sources.scan import ScannedFile
from hpctrain.distributed.group import Group
from hpctrain.runs.file_record import RecordedFile


class Admitted(NamedTuple):
    """A file as it was scanned, the same in the form of the training data, and its entry."""

    scanned: ScannedFile
    matched: ScannedFile
    entry: RecordedFile


def seen_by_all(arrivals: Arrivals | None, group: Group) -> list[Arrival]:
    """Let rank 0 look, and return the files that every rank sees as it does. Collective.

    A shared file system shows a file to its hosts at different times. The others come again.
    """
    if not (found := group.bcast(arrivals.look() if arrivals else None)):
        return []
    seen = group.allgather([state_of(one.path) == one.state for one in found])
    return [one for one, *by_rank in zip(found, *seen, strict=True) if all(by_rank)]


def with_contents(
    entry: RecordedFile, file: ScannedFile, catalog: Catalog, state: Sequence[int] | None = None
) -> RecordedFile:
    """Return the entry with a digest of the file, or check its digest if the file was touched."""
    state = list(state or state_of(file.path) or ())
    if entry.digest and state == entry.state:
        return entry
    digest, not_finite = contents_of(file, catalog.fields)
    if entry.digest == digest:  # With its old state, the file is offered again for any new rows.
        return entry
    if entry.digest:
        raise DataChanged(
            f"{file.path} has other values than when the run took it in. Put it back to resume "
            "the run, or set another out, with init_from to start from this run's weights."
        )
    entry = entry._replace(signature=signature_of(file.path), digest=digest)
    return entry._replace(state=state, not_finite=list(not_finite))


class Admission:
    """The checks of one file against the data so far. No method is collective.

    Args:
        may_have_gaps: The paths of the fields in which NaN does no harm.
        has_weights: Whether the run reads weights.
    """

    def __init__(self, fit: Fit, may_have_gaps: set[str], has_weights: bool) -> None:
        self._fit, self._may_have_gaps, self._has_weights = fit, may_have_gaps, has_weights

    def judged(
        self, arrival: Arrival, data: ShardedDataset, before: RecordedFile | None
    ) -> Admitted | str | None:
        """Return the file, or why it is left out, or None if it must be looked at again.

        An empty reason means that it has no new rows. `before` is its entry, if it has one.
        """
        if signals.should_stop_first_pass():
            return None
        try:
            verdict = self._admitted(arrival, data, before) or ""
        except InputError as error:
            if not arrival.is_quiet:  # Another program may be copying a shard.
                return None
            verdict = str(error)
        return verdict if state_of(arrival.path) == arrival.state else None

    def again(self, entry: RecordedFile, data: ShardedDataset) -> Admitted:
        """Return a file as it was when the run recorded it, or refuse it."""
        if (whole := scan_new_file(data, entry.path)) is None:
            raise InputError(f"{entry.path} no longer has the rows that the run took in.")
        file = first_rows(whole, entry.rows)
        with_contents(entry, file, data.reader.table.catalog.stored)
        return Admitted(file, matched_file(data, file, self._fit), entry)

    def _admitted(
        self, arrival: Arrival, data: ShardedDataset, before: RecordedFile | None
    ) -> Admitted | None:
        if (file := scan_new_file(data, arrival.path)) is None:
            return None
        catalog = data.reader.table.catalog.stored
        if before and before.rows:
            if contents_of(first_rows(file, before.rows), catalog.fields).digest != before.digest:
                raise InputError(
                    f"The earlier rows of {file.path} have changed, so the run cannot resume. Let "
                    "its writer give a file its name only once it is complete."
                )
            if file.rows == before.rows:
                return None
        matched = matched_file(data, file, self._fit)
        entry = with_contents(entry_of(file), file, catalog, arrival.state)
        if fields_with_gaps := sorted(set(entry.not_finite) - self._may_have_gaps):
            raise InputError(
                f"{file.path} has NaN or infinity in {listing(map(repr, fields_with_gaps))}, and "
                "the first files have none there."
            )
        is_marked = any(column.has_missing_marks for g in file.groups for column in g.columns)
        if (
            is_marked
            and not self._has_weights
            and has_packed_gap(file.path, data.reader.table.budget)
        ):
            raise InputError(f"{file.path} has missing targets, which need the weights {MARKS!r}.")
        return Admitted(file, matched, entry)
