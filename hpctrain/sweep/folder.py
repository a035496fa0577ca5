"""The `Sweep` class, and the files that store it. docs/sweeps.md describes those."""

import json
import math
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, file_errors
from hpctrain.base.options import DEFAULT_EPOCHS, as_float, merged_value
from hpctrain.base.scores import OF_ENSEMBLES, full_key, more_is_better, pools_units
from hpctrain.report.page import Record
from hpctrain.runs import upgrade
from hpctrain.runs.folder import FORMAT, read_json
from hpctrain.runs.upgrade import SWEEP_FORMAT

_USUAL = ("valid_rmse", "valid_accuracy", "valid_loss")
_OPENINGS = {
    "results.csv": "rank,trial,state,",
    "averages.csv": "rank,trials,state,",
    "best.yaml": "# The settings of trial-",
    "sweep.sbatch": "#!/bin/bash\n# Written by `hpctrain sweep submit`.",
}


@dataclass(frozen=True)
class Sweep:
    """A sweep's definition, in plain values so that it can be stored as it is.

    Attributes:
        directory: Where relative paths start.
        source: The file's content.
        settings: What all trials share, as it was written.
        identity: The shared settings that results depend on.
        optimizer_files: The lines that each named file had.
        keys: The swept settings, in the file's order.
        grid: The values of the swept settings that were given as lists.
        drawn: The samples of those that were given as ranges, in lists of equal length.
        prune: `min_epochs` and `factor`, or nothing.
        average_over: The swept settings in which the trials of a group differ.
        has_former_ranking: Whether an earlier release began the sweep, and so its default metric
            stays the RMSE that pools all targets.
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
    prune: dict[str, int] = field(default_factory=dict)
    average_over: list[str] = field(default_factory=list)
    has_former_ranking: bool = False

    @cached_property
    def count(self) -> int:
        """The number of trials."""
        samples = max(map(len, self.drawn.values()), default=1)
        return samples * math.prod(map(len, self.grid.values()))

    @property
    def monitor(self) -> str | None:
        """The key of the `monitor` setting, if all trials have the same one."""
        given = None if "monitor" in self.keys else self.settings.get("monitor")
        return None if str(given).lower() in ("none", "null") else full_key(str(given))

    @cached_property
    def groups(self) -> list[list[int]]:
        """The trials that are ranked as one. Without `average_over`, each is alone."""
        if not self.average_over:
            return [[number] for number in range(self.count)]
        found: dict[str, list[int]] = {}
        for number in range(self.count):
            found.setdefault(repr(self.values_of_group(number)), []).append(number)
        return list(found.values())

    @cached_property
    def group_of(self) -> dict[int, list[int]]:
        """Each trial's group."""
        return {number: group for group in self.groups for number in group}

    def metric_among(self, measured: Collection[str] = ()) -> str:
        """Return the metric to rank by: `metric`, the monitor, or a usual one that is measured."""
        usual = next((key for key in _USUAL if key in measured), _USUAL[0])
        if all(f"valid_{name}" in measured for name in OF_ENSEMBLES):
            usual = "valid_crps"  # The error of the mean would favour members that are all alike.
        if pools_units(usual, measured) and not self.has_former_ranking:
            usual = "valid_r2"  # the mean of each target's, so that no unit outweighs the others
        return self.metric or self.monitor or usual

    def sign_of(self, metric: str) -> int:
        """Return 1 if a lower value of the metric is better, and else -1."""
        mode = str(self.settings.get("monitor_mode")).lower() if metric == self.monitor else None
        return -1 if mode == "max" or (mode != "min" and more_is_better(metric)) else 1

    def epochs(self, number: int) -> float:
        return epochs_of(self.values(number) if "epochs" in self.keys else self.settings)

    def values_of_key(self, key: str) -> list[object]:
        """Return the list or the samples of one swept setting."""
        return self.grid[key] if key in self.grid else self.drawn[key]

    def values_of_group(self, number: int) -> dict[str, object]:
        """Return the swept values that a trial shares with the others of its group."""
        return {k: v for k, v in self.values(number).items() if k not in self.average_over}

    def values(self, number: int) -> dict[str, object]:
        """Return a trial's value of each swept setting.

        The last list changes fastest and the samples slowest, so more samples only add trials.
        """
        found = {}
        for key, values in reversed(self.grid.items()):
            number, place = divmod(number, len(values))
            found[key] = values[place]
        return {key: found[key] if key in found else self.drawn[key][number] for key in self.keys}

    def identity_of(self, number: int) -> dict[str, object]:
        """Return all the settings that a trial's result depends on."""
        found = dict(self.identity)
        for key, value in self.values(number).items():
            found[key] = merged_value(found.get(key), value)
        if lines := self.optimizer_files.get(str(found.get("optimizer_file"))):
            found["optimizer_file"] = lines
        return found


def with_splits(average_over: list[str], keys: list[str]) -> list[str]:
    """Add the swept splits of the data to `average_over`, as no split is better than another."""
    splits = (key for key in keys if key in ("fold", "split_seed"))
    return list(dict.fromkeys([*average_over, *splits]))


def changes(old: dict[str, object], new: dict[str, object]) -> list[str]:
    """Describe how two trials' identities differ. More epochs only extend a trial."""
    if old == new:
        return []
    if epochs_of(new) >= epochs_of(old):
        old, new = old | {"epochs": None}, new | {"epochs": None}
    texts = {key: (_written(old, key), _written(new, key)) for key in old | new}
    return [f"{key} was {was} and is now {now}" for key, (was, now) in texts.items() if was != now]


def epochs_of(identity: dict[str, object]) -> float:
    given = as_float(identity.get("epochs"))
    return DEFAULT_EPOCHS if math.isnan(given) else given


def _written(identity: dict[str, object], key: str) -> str:
    return json.dumps(identity[key], sort_keys=True) if key in identity else "unset"


_STORED = [one.name for one in fields(Sweep) if one.name != "out"]


def _what_runs(sweep: Sweep) -> list[object]:
    """Return the parts of a sweep that decide which code and commands it runs."""
    values = sweep.keys, sweep.grid, sweep.drawn
    return ["sweep", sweep.directory, sweep.settings, *values, sweep.optimizer_files, sweep.slurm]


def trial_name(number: int) -> str:
    """Return the name of a trial's folder within the sweep's."""
    return f"trial-{number:04}"


class SweepFolder:
    """The sweep's own files, beside the folders of its trials."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "sweep.json"
        self.script = path / "sweep.sbatch"
        self.results = path / "results.csv"
        self.averages = path / "averages.csv"
        self.best = path / "best.yaml"
        self.jobs = path / "jobs"
        self.logs = path / "logs"

    def read(self) -> Sweep | None:
        """Return the stored sweep, or None if the folder holds none."""
        if not (stored := read_json(self.manifest, SWEEP_FORMAT)):
            return None
        stored = upgrade.sweep(stored)
        if missing := [name for name in _STORED if name not in stored]:
            raise InputError(f"{self.manifest} lacks {missing[0]}. Remove it, and use the file.")
        stored["average_over"] = with_splits(stored["average_over"], stored["keys"])
        return Sweep(self.path, **{name: stored[name] for name in _STORED})

    def write(self, sweep: Sweep) -> None:
        """Store a sweep that the user's own file has given, with their signature."""
        from hpctrain.runs.signing import sign  # which a status has no time to import

        stored = {name: getattr(sweep, name) for name in _STORED}
        signature = sign(_what_runs(sweep))
        _write(self.manifest, {"format": SWEEP_FORMAT, **stored, "signature": signature})

    def write_ranking(self, metric: str | None, average_over: list[str]) -> None:
        """Change how the stored sweep is ranked. It then no longer stands for any file."""
        stored = read_json(self.manifest, SWEEP_FORMAT)
        source = {"out": stored["source"].get("out")}
        ranking = {"metric": metric, "average_over": average_over, "source": source}
        _write(self.manifest, stored | ranking)

    def is_own(self, sweep: Sweep) -> bool:
        """Whether the user has stored this sweep, so that its code and shell lines may run.

        Earlier releases signed nothing, and a node may not see the user's key. It is then enough
        that the file is the user's, and lies where it was written.
        """
        from hpctrain.runs.signing import is_signed

        if is_signed(_what_runs(sweep), read_json(self.manifest, SWEEP_FORMAT).get("signature")):
            return True
        out = Path(sweep.directory, str(sweep.source.get("out")))
        # /proc has links that lead to the working directory, wherever that is.
        is_fixed = out.is_absolute() and not any(
            above.resolve().is_relative_to("/proc") for above in out.parents
        )
        is_mine = self.manifest.stat().st_uid == os.geteuid()
        return is_mine and is_fixed and out.exists() and out.samefile(self.path)

    def may_replace(self, path: Path) -> bool:
        """Whether one of the sweep's outputs is absent, or begins as the sweep writes it."""
        opening = _OPENINGS[path.name].encode()
        try:
            with path.open("rb") as file:
                return file.read(len(opening)) == opening
        except FileNotFoundError:
            return not path.is_symlink()
        except IsADirectoryError:
            return False

    def note_submission(self, job: str, tasks: dict[int, list[int]]) -> None:
        _write(self.jobs / f"{job}.json", {"job": job, "time": time.time(), "tasks": tasks})

    def submitted_tasks(self) -> dict[str, list[int]]:
        """Return the trials of each array task, such as `100_1`, the latest submission last."""
        submissions = sorted(map(read_json, self.jobs.glob("[0-9]*.json")), key=lambda s: s["time"])
        return {
            f"{submission['job']}_{task}": trials
            for submission in submissions
            for task, trials in submission["tasks"].items()
        }


class TrialFolder:
    """A trial's run folder, with a note that also covers the time before `fit` claims it."""

    def __init__(self, out: Path, number: int) -> None:
        self.path = out / trial_name(number)
        self.note = self.path / "trial.json"
        self.summary = self.path / "summary.json"
        self.turn = self.path / ".turn"  # holds the lease of the process that works on the trial

    def note_start(
        self,
        identity: dict[str, object],
        job: str | None,
        attempts: int,
        earlier: Record | None = None,
    ) -> None:
        """Note that the trial starts.

        Args:
            attempts: The number of attempts that its summary already lists.
            earlier: The settings of the last of those attempts.
        """
        note = {"settings": identity, "job": job, "attempts": attempts, "ended": None}
        _write(self.note, note | {"earlier_settings": earlier} if earlier else note)

    def note_end(self, state: str, error: str | None = None) -> None:
        _write(self.note, read_json(self.note) | {"ended": state, "error": error})


def _write(path: Path, content: Record) -> None:
    with file_errors(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(path, json.dumps({"format": FORMAT, **content}) + "\n")
