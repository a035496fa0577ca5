"""The files of a sweep's folder, which docs/sweeps.md describes."""

import json
import time
from dataclasses import fields
from pathlib import Path
from typing import Any

from hpctrain import atomic
from hpctrain.errors import InputError
from hpctrain.runs.folder import FORMAT, read_json
from hpctrain.sweep.definition import Sweep

_STORED = [field.name for field in fields(Sweep) if field.name != "out"]


def trial_name(number: int) -> str:
    return f"trial-{number:04}"


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "sweep.json"
        self.script = path / "sweep.sbatch"
        self.results = path / "results.csv"
        self.best = path / "best.yaml"
        self.jobs = path / "jobs"
        self.logs = path / "logs"

    def read(self) -> Sweep | None:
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

    @property
    def turn(self) -> Path:
        """Holds the lease of the process that works on the trial."""
        return self.path / ".turn"

    def note_start(self, identity: dict[str, Any], job: str | None, attempts: int) -> None:
        """`attempts` is the number that the summary lists already."""
        _write(self.note, {"settings": identity, "job": job, "attempts": attempts, "ended": None})

    def note_end(self, state: str, error: str | None = None) -> None:
        _write(self.note, read_json(self.note) | {"ended": state, "error": error})


def _write(path: Path, content: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(path, json.dumps({"format": FORMAT, **content}) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
