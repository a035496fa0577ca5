"""What a sweep is, and the files in its folder that store it, which docs/sweeps.md describes."""

import json
import math
import time
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from hpctrain import atomic
from hpctrain._options import merged_value
from hpctrain.errors import InputError, file_errors
from hpctrain.report.page import Record
from hpctrain.runs.folder import FORMAT, read_json
from hpctrain.scores import full_key


@dataclass(frozen=True)
class Sweep:
    """Plain values only, so that it can be stored as it is.

    Attributes:
        directory: Where relative paths start.
        source: The file's content.
        settings: What all trials share, as it was written.
        identity: The part of that which shapes results.
        optimizer_files: The lines that each named file had.
        keys: The swept settings, in the file's order.
        grid: The values of those that were given as lists.
        drawn: The samples of the others, in lists of equal length.
    """

    out: Path
    directory: str
    source: dict[str, object]
    settings: dict[str, object]
    identity: dict[str, object]
    optimizer_files: dict[str, list[str]]
    keys: list[str]
    grid: dict[str, list[object]]
    drawn: dict[str, list[object]]
    metric: str | None
    slurm: object

    @cached_property
    def count(self) -> int:
        """The number of trials."""
        samples = max(map(len, self.drawn.values()), default=1)
        return samples * math.prod(map(len, self.grid.values()))

    @property
    def monitor(self) -> str | None:
        """The one that all trials share."""
        given = None if "monitor" in self.keys else self.settings.get("monitor")
        return None if str(given).lower() in ("none", "null") else full_key(str(given))

    def values(self, number: int) -> dict[str, object]:
        """The last list turns fastest and the samples slowest, so more samples only add trials."""
        found = {}
        for key, values in reversed(self.grid.items()):
            number, place = divmod(number, len(values))
            found[key] = values[place]
        return {key: found[key] if key in found else self.drawn[key][number] for key in self.keys}

    def identity_of(self, number: int) -> dict[str, object]:
        """All that shapes this trial's result."""
        found = dict(self.identity)
        for key, value in self.values(number).items():
            found[key] = merged_value(found.get(key), value)
        if lines := self.optimizer_files.get(str(found.get("optimizer_file"))):
            found["optimizer_file"] = lines
        return found


def changes(old: dict[str, object], new: dict[str, object]) -> list[str]:
    """How two identities differ, in words."""
    if old == new:
        return []
    texts = {key: (_written(old, key), _written(new, key)) for key in old | new}
    return [f"{key} was {was} and is now {now}" for key, (was, now) in texts.items() if was != now]


def _written(identity: dict[str, object], key: str) -> str:
    return json.dumps(identity[key], sort_keys=True) if key in identity else "unset"


_STORED = [field.name for field in fields(Sweep) if field.name != "out"]


def trial_name(number: int) -> str:
    """The name of the trial's folder within the sweep's."""
    return f"trial-{number:04}"


class SweepFolder:
    """The sweep's own files, beside the folders of its trials."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "sweep.json"
        self.script = path / "sweep.sbatch"
        self.results = path / "results.csv"
        self.best = path / "best.yaml"
        self.jobs = path / "jobs"
        self.logs = path / "logs"

    def read(self) -> Sweep | None:
        """The stored sweep, or None if the folder holds none."""
        if not (stored := read_json(self.manifest)):
            return None
        if missing := [name for name in _STORED if name not in stored]:
            raise InputError(f"{self.manifest} lacks {missing[0]}. Remove it, and use the file.")
        return Sweep(self.path, **{name: stored[name] for name in _STORED})

    def write(self, sweep: Sweep) -> None:
        _write(self.manifest, {name: getattr(sweep, name) for name in _STORED})

    def note_submission(self, job: str, tasks: dict[int, list[int]]) -> None:
        _write(self.jobs / f"{job}.json", {"job": job, "time": time.time(), "tasks": tasks})

    def submitted_tasks(self) -> dict[str, list[int]]:
        """The trials of each array task, such as `100_1`, with the latest submission last."""
        submissions = sorted(map(read_json, self.jobs.glob("[0-9]*.json")), key=lambda s: s["time"])
        return {
            f"{submission['job']}_{task}": trials
            for submission in submissions
            for task, trials in submission["tasks"].items()
        }


class TrialFolder:
    """A run folder with a note, which also covers the time before `fit` claims the folder."""

    def __init__(self, out: Path, number: int) -> None:
        self.path = out / trial_name(number)
        self.note = self.path / "trial.json"
        self.summary = self.path / "summary.json"
        self.turn = self.path / ".turn"  # holds the lease of the process that works on the trial

    def note_start(self, identity: dict[str, object], job: str | None, attempts: int) -> None:
        """`attempts` is the number that the summary lists already."""
        _write(self.note, {"settings": identity, "job": job, "attempts": attempts, "ended": None})

    def note_end(self, state: str, error: str | None = None) -> None:
        _write(self.note, read_json(self.note) | {"ended": state, "error": error})


def _write(path: Path, content: Record) -> None:
    with file_errors(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(path, json.dumps({"format": FORMAT, **content}) + "\n")
