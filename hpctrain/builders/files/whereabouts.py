"""Finds the files of a run's record among those that are there when it resumes."""

from typing import NamedTuple

from hpctrain.builders.files.entries import same_files
from hpctrain.data.sources.arrivals import Arrivals
from hpctrain.data.sources.file_states import signature_of, state_of
from hpctrain.runs.file_record import FileRecord
from hpctrain.settings.definitions import Settings


class Whereabouts(NamedTuple):
    """How the files under `train` and `valid` differ from a record.

    Attributes:
        moved: The present path of each file that has another.
        missing: The files that the run has used, and that are gone.
        unrecorded: The files that the run has not met.
        former_rows: The rows that the run began with, of each file that may have more by now.
    """

    moved: dict[str, str]
    missing: set[str]
    unrecorded: list[str]
    former_rows: dict[str, int]


def whereabouts(record: FileRecord, settings: Settings) -> Whereabouts:
    entries = [*record.latest().values(), *record.valid]
    present = dict.fromkeys(Arrivals([*settings.train, *settings.valid]).present())
    known = {entry.path for entry in entries}
    known.update(path for instalment in record.instalments for path in instalment.left_out)
    absent = [entry for entry in entries if entry.path not in present]
    others = [path for path in present if path not in known]
    moved = same_files(absent, {path: signature_of(path) for path in others}) if absent else {}
    missing = {entry.path for entry in absent if entry.is_used and entry.path not in moved}
    former_rows = {
        entry.path: entry.rows
        for entry in record.moved(moved).first
        if entry.digest and list(state_of(entry.path) or ()) != entry.state
    }
    found = set(moved.values())
    return Whereabouts(moved, missing, [path for path in others if path not in found], former_rows)
