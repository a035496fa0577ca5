"""`files.jsonl`: the files that each pass of a run had, and the side that each of their rows is on.

Data arrives in instalments, and each is one line. The first has the files that the run began with.
"""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, file_errors
from hpctrain.runs.folder import RunFolder

FORMAT = 1


class RecordedFile(NamedTuple):
    """A file as a run has taken it in. Rows are stored rows, so time steps if there are windows.

    Attributes:
        signature: What the file is known by after a move.
        first_row: Where the rows begin in the file, if a period has cut it.
        trajectory_rows: The rows of its first trajectory if it has several, or else 0.
        held_out: The start and the stop of each run of rows that is never trained on.
        is_used: False for a file that was there but gave nothing, as one outside the period.
        state: Its size and time of modification. Only a run that follows its data notes the rest.
        digest: That of all its values.
        not_finite: The fields in which it has NaN or infinity.
    """

    path: str
    signature: str = ""
    rows: int = 0
    first_row: int = 0
    trajectory_rows: int = 0
    held_out: list[list[int]] = []  # noqa: RUF012  (never changed in place)
    is_used: bool = True
    state: list[int] | None = None
    digest: str | None = None
    not_finite: list[str] = []  # noqa: RUF012


class Instalment(NamedTuple):
    """The files that were taken in when a pass began, and the reasons for leaving others out.

    A file of an earlier instalment comes again if its writer has added rows to it.
    """

    data_pass: int
    files: list[RecordedFile]
    left_out: Mapping[str, str] = {}


@dataclass
class FileRecord:
    """All instalments of a run.

    Attributes:
        split: The settings that chose the held-out rows, and the targets.
        valid: The files of the setting `valid`.
        inherited: The files of the runs that this one went on from.
        keeps_sides: Whether some of the first files are among those, and are split as they were.
    """

    instalments: list[Instalment]
    split: dict[str, Any]
    valid: list[RecordedFile] = field(default_factory=list)
    inherited: list[RecordedFile] = field(default_factory=list)
    keeps_sides: bool = False

    @property
    def first(self) -> list[RecordedFile]:
        return self.instalments[0].files

    @property
    def is_followed(self) -> bool:
        """Whether the run has followed its data at some time."""
        return any(file.digest for file in self.first)

    def latest(self) -> dict[str, RecordedFile]:
        """Return the newest entry of each file, by its path."""
        return latest_of(self.instalments)

    def moved(self, paths: Mapping[str, str]) -> "FileRecord":
        """Return the record with the present path of each file that has another now."""

        def renamed(files: list[RecordedFile]) -> list[RecordedFile]:
            return [file._replace(path=paths.get(file.path, file.path)) for file in files]

        instalments = [one._replace(files=renamed(one.files)) for one in self.instalments]
        return FileRecord(
            instalments, self.split, renamed(self.valid), self.inherited, self.keeps_sides
        )


def latest_of(instalments: Iterable[Instalment]) -> dict[str, RecordedFile]:
    """Return each file's newest entry, in the order in which the files first came with rows."""
    found: dict[str, RecordedFile] = {}
    for instalment in instalments:
        for file in instalment.files:
            if file.path in found and not found[file.path].is_used:
                del found[file.path]
            found[file.path] = file
    return found


def read(run: str | Path) -> FileRecord | None:
    """Read a run's record, without a last line that a killed job left incomplete."""
    path = RunFolder(run).files
    with file_errors(f"Cannot read {path}"):
        if not path.is_file():
            return None
        *lines, _ = path.read_bytes().split(b"\n")
    try:
        first, *_ = stored = list(map(json.loads, lines))
        if not (is_newer := first["format"] > FORMAT):
            return FileRecord(
                [Instalment(one["pass"], _files(one["files"]), one["left_out"]) for one in stored],
                dict(first["split"]),
                _files(first["valid"]),
                _files(first["inherited"]),
                first["keeps_sides"],
            )
    except (ValueError, KeyError, TypeError):
        is_newer = False
    if is_newer:
        raise InputError(f"{path} was written by a newer hpctrain. Upgrade to open it.")
    raise InputError(
        f"{path} is damaged. Restore it. Without it, the run can go on only with the files that it "
        "began with, and init_from cannot keep its validation rows apart."
    )


def write(folder: RunFolder, record: FileRecord) -> None:
    first, *later = map(_as_stored, record.instalments)
    first = {"format": FORMAT, **first, "split": record.split, "keeps_sides": record.keeps_sides}
    first |= {"valid": _entries(record.valid), "inherited": _entries(record.inherited)}
    atomic.write_text(folder.files, "".join(json.dumps(one) + "\n" for one in (first, *later)))


def append(folder: RunFolder, instalment: Instalment) -> None:
    """Add a line, which is on the disk before any step is taken with its files."""
    with folder.files.open("a", encoding="utf-8") as file:
        file.write(json.dumps(_as_stored(instalment)) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _as_stored(instalment: Instalment) -> dict[str, Any]:
    data_pass, files, left_out = instalment
    return {"pass": data_pass, "files": _entries(files), "left_out": left_out}


def _entries(files: list[RecordedFile]) -> list[dict[str, Any]]:
    defaults = RecordedFile._field_defaults
    return [{k: v for k, v in file._asdict().items() if v != defaults.get(k)} for file in files]


def _files(entries: list[dict[str, Any]]) -> list[RecordedFile]:
    return [RecordedFile(**entry) for entry in entries]
