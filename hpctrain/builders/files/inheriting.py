"""Keeps the rows that a model has learned out of the validation of a run that starts from it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpctrain.base.collectives import Communicator
from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.builders.file_splits import TO_VALIDATE_ANYWAY
from hpctrain.builders.files.entries import entries_of, same_files, sides_in, signatures_of
from hpctrain.data.reader.catalog import Catalog
from hpctrain.runs import file_record, identity
from hpctrain.runs.file_record import FileRecord, RecordedFile
from hpctrain.runs.folder import RunFolder
from hpctrain.settings.definitions import Settings

# With another value of these, the user asks for other rows to validate on.
_KIND_OF_SPLIT = ("folds", "fold", "split_by", "split_seed", "series", "has_windows")


def split_of(settings: Settings) -> dict[str, Any]:
    """Return the settings that a record keeps beside the sides of its rows."""
    known = {**dict(settings), "has_windows": bool(settings.window)}
    return {name: known[name] for name in ("targets", "valid_fraction", *_KIND_OF_SPLIT)}


def record_of_source(settings: Settings) -> FileRecord | None:
    """Return the record of the run that `init_from` names, by its folder or by its model."""
    if not settings.init_from:
        return None
    source = Path(settings.init_from)
    run = RunFolder(source.parent if source == RunFolder(source.parent).model else source)
    record = file_record.read(run.path)
    may_leak = not record and run.identity.is_file() and (settings.valid_fraction or settings.folds)
    if may_leak and any("rows per file" in key for key in identity.of_run_in(str(run.path))):
        logger.warning(
            f"{run.path} has no record of its files. If these are the same files with more added, "
            "some validation rows were trained on. Then give the new files as valid."
        )
    return record


def earlier_entries(
    source: FileRecord, catalog: Catalog, settings: Settings, comm: Communicator
) -> dict[str, RecordedFile]:
    """Return the source's entry for each of the catalog's files that it had too. Collective."""
    ours, theirs = split_of(settings), source.split
    changed = [name for name in _KIND_OF_SPLIT if ours[name] != theirs[name]]
    has_same_split = not changed and ours["valid_fraction"] == theirs["valid_fraction"]
    found = same_entries(
        other_entries(source, {}, settings), _signed(catalog, comm), has_same_split
    )
    if found and changed and (ours["folds"] or theirs["folds"] or theirs["valid_fraction"]):
        names = ["window" if name == "has_windows" else name for name in changed]
        raise InputError(
            f"The model was trained on {listing(found, 2)} with another split, so validation would "
            f"get rows that it has learned. Set {listing(names)} as in that run, or do one of "
            f"these. {TO_VALIDATE_ANYWAY}"
        )
    if found and comm.rank == 0 and ours["valid_fraction"] != theirs["valid_fraction"]:
        logger.warning(
            f"The model was trained on {len(found):,} of the files, whose rows keep their sides. "
            "valid_fraction applies to the other files."
        )
    return found


def other_entries(
    source: FileRecord, shared: Mapping[str, RecordedFile], settings: Settings
) -> list[RecordedFile]:
    """Return the files that the source's model has learned these targets from, beyond `shared`."""
    if settings.targets and set(settings.targets).isdisjoint(source.split["targets"]):
        return []
    taken_over = set(map(id, shared.values()))
    entries = (*source.inherited, *source.latest().values())
    return [entry for entry in entries if entry.rows and id(entry) not in taken_over]


def same_entries(
    earlier: Sequence[RecordedFile], present: Sequence[RecordedFile], has_same_split: bool
) -> dict[str, RecordedFile]:
    """Return the earlier entry of each present file that has one, by its present path.

    A file that has been edited is known by its path. Where the splits are the same, a mistake does
    no harm, so a name and a number of rows are enough.
    """
    now = {entry.path: entry for entry in present}
    moved = same_files(earlier, {entry.path: entry.signature for entry in present})
    alike = {_name_and_rows(entry): entry.path for entry in present if has_same_split}
    found = {}
    for find in (  # The better evidence comes later, and wins.
        lambda entry: alike.get(_name_and_rows(entry)),
        lambda entry: entry.path if _is_no_shorter(now.get(entry.path), entry) else None,
        lambda entry: moved.get(entry.path),
    ):
        for entry in earlier:
            if (path := find(entry)) and _counts_rows_alike(entry, now[path]):
                found[path] = entry
    return found


def warn_of_learned_rows(
    source: FileRecord, valid: Catalog, settings: Settings, comm: Communicator
) -> None:
    """Warn if the source's model was trained on validation data that is given apart. Collective."""
    entries = same_entries(other_entries(source, {}, settings), _signed(valid, comm), False)
    known, held = sides_in(valid, entries)
    if comm.rank == 0 and len(known) > len(held):
        logger.warning(
            f"The model has been trained on {len(known) - len(held):,} of the validation rows, as "
            f"in {listing(entries, 2)}, so their loss says nothing about new data."
        )


def _signed(catalog: Catalog, comm: Communicator) -> list[RecordedFile]:
    entries = entries_of(catalog)
    signatures = signatures_of(list(entries), comm)
    return [entry._replace(signature=signatures[path]) for path, (_, entry) in entries.items()]


def _name_and_rows(entry: RecordedFile) -> tuple[str, int]:
    return Path(entry.path).name, entry.rows


def _is_no_shorter(now: RecordedFile | None, before: RecordedFile) -> bool:
    return now is not None and now.first_row + now.rows >= before.first_row + before.rows


def _counts_rows_alike(before: RecordedFile, now: RecordedFile) -> bool:
    """Whether a row has one number in both. Several trajectories must have kept their times."""
    if before.trajectory_rows != now.trajectory_rows:
        return False
    return not now.trajectory_rows or before.first_row == now.first_row
