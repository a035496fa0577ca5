"""Successive halving through the sweep's folder.

A group is judged at a rung by its mean, and so only once all its trials have reached that rung. The
decision appears whole and only once, in the folder of the group's first trial. So the others, and a
trial that is killed and comes that way again, find the same.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, near_choices
from hpctrain.base.log import logger
from hpctrain.base.scores import is_score
from hpctrain.report.page import Record
from hpctrain.runs.folder import RunFolder, read_json, write_json
from hpctrain.sweep.folder import Sweep, trial_name
from hpctrain.sweep.yardstick import unequal_yardstick

_FILE = "decision.json"
_MOST_RIVALS = 1000  # or the cost of all decisions would grow with the square of the trials


def goes_on(sweep: Sweep, number: int, coming: Collection[int], record: Record) -> bool:
    """Whether a trial trains on after the epoch of `record`.

    It also stops to wait for trials of its group that are `coming` later in this process.
    """
    group, epoch = sweep.group_of[number], record["epoch"]
    rungs = list(_rungs(sweep, epoch))
    if len(group) == 1:  # Only the trials of a larger group can pass a rung before its decision.
        rungs = [rung for rung in rungs if rung == epoch]
    if not rungs:
        return True
    metric = sweep.metric_among(record)
    if metric not in record:
        hint = near_choices(metric, filter(is_score, record))
        raise InputError(f"prune ranks by {metric}, which this trial does not measure. {hint}")
    judge = Judge(sweep, metric)
    judge.take_in(number, record)
    for rung in rungs:
        if decision := judge.decide(group, rung):
            if not decision["goes_on"] and judge.place(group, rung)[0] > 1:
                return False
        elif rung == epoch and any(judge.is_behind(n, rung) for n in group if n in coming):
            return False
    return True


class Judge:
    """Compares groups at rungs by one metric. It reads each trial's record once."""

    def __init__(self, sweep: Sweep, metric: str) -> None:
        self._sweep, self._metric, self._sign = sweep, metric, sweep.sign_of(metric)
        self._is_fair = not unequal_yardstick(sweep, metric)
        self._records: dict[tuple[int, int], Record | None] = {}
        self._means: dict[int, dict[int, float]] = {}

    def take_in(self, number: int, record: Record) -> None:
        """Add a trial's own newest record, which may not have reached its file yet."""
        self._records[number, record["epoch"]] = record

    def is_behind(self, number: int, rung: int) -> bool:
        """Whether the trial has yet to reach a rung at which its group would be judged."""
        return self._is_fair and self._record(number, rung) is None

    def place(self, group: list[int], rung: int) -> tuple[int, int]:
        """Return the group's place at a rung and the number of groups. An unjudged one is first."""
        if (ours := self._mean(group, rung)) is None:
            return 1, 1
        others = [mean for first, mean in self._rivals(rung).items() if first != group[0]]
        better = sum(self._badness(mean) < self._badness(ours) for mean in others)
        return 1 + better, 1 + len(others)

    def decide(self, group: list[int], rung: int) -> Record:
        """Return the decision on a group at a rung, making it if it is due. It is empty before."""
        path = self._path(group, rung)
        if decision := read_json(path / _FILE):
            return decision
        if (mean := self._mean(group, rung)) is None:
            return {}
        place, reached = self.place(group, rung)
        decision = {"trials": group, "epoch": rung, "metric": self._metric, "value": mean}
        decision |= {"place": place, "of": reached, "goes_on": place <= self._kept(reached)}
        try:
            _publish(path, decision)
        except OSError as error:
            logger.warning(f"Cannot write {path}: {error.strerror}.")
        return read_json(path / _FILE) or decision

    def upholds_stop(self, number: int, epochs: int) -> bool:
        """Whether a trial that `prune` has stopped is out for good, and not waiting or wronged.

        A stop lasts only while the folder holds a group that was better at that rung.
        """
        group, rungs = self._sweep.group_of[number], list(_rungs(self._sweep, epochs))
        for rung in reversed(rungs):
            place, reached = self.place(group, rung)
            if place == 1:
                continue
            if decision := read_json(self._path(group, rung) / _FILE):
                if not decision["goes_on"]:
                    return True
            elif rung == epochs and (len(group) == 1 or place > self._kept(reached)):
                return True  # It was stopped under another rule, and this one agrees.
        return False

    def _kept(self, reached: int) -> int:
        return max(1, reached // self._sweep.prune["factor"])

    def _badness(self, mean: float) -> float:
        return self._sign * mean if math.isfinite(mean) else math.inf

    def _rivals(self, rung: int) -> dict[int, float]:
        """Return the mean of each group that has reached the rung, by the group's first trial."""
        if rung not in self._means:
            groups = self._sweep.groups
            panel = groups[:: math.ceil(len(groups) / _MOST_RIVALS)]
            means = ((group[0], self._mean(group, rung)) for group in panel)
            self._means[rung] = {first: mean for first, mean in means if mean is not None}
        return self._means[rung]

    def _mean(self, group: list[int], rung: int) -> float | None:
        """Return a group's mean at a rung, or None until all its trials are there.

        A trial that has finished early counts with its final result.
        """
        if not self._is_fair or not any(self._record(number, rung) for number in group):
            return None
        total = 0.0
        for number in group:
            if not (record := self._record(number, rung) or self._early_result(number)):
                return None
            value = record.get(self._metric)
            total += math.nan if value is None else value
        return total / len(group)

    def _record(self, number: int, rung: int) -> Record | None:
        if (number, rung) not in self._records:
            self._records[number, rung] = self._run(number).read_epoch(rung)
        return self._records[number, rung]

    def _early_result(self, number: int) -> Record | None:
        with suppress(InputError):
            summary = read_json(self._run(number).summary)
            if summary.get("status") == "finished" and summary["stopped_by"] != "prune":
                is_extended = summary["epochs"] < self._sweep.epochs(number)
                return None if summary["stopped_by"] == "epochs" and is_extended else summary
        return None

    def _run(self, number: int) -> RunFolder:
        return RunFolder(self._sweep.out / trial_name(number))

    def _path(self, group: list[int], rung: int) -> Path:
        """Return a decision's folder. Its name depends on the rule, so a new rule decides anew."""
        rule = json.dumps([self._metric, self._sweep.prune["factor"], group])
        digest = hashlib.sha256(rule.encode()).hexdigest()[:12]
        return self._run(group[0]).path / "decisions" / f"epoch-{rung}-{digest}"


def _rungs(sweep: Sweep, epochs: int) -> Iterator[int]:
    """Yield the epochs after which groups are judged, up to and including `epochs`."""
    rung = sweep.prune["min_epochs"]
    while rung <= epochs:
        yield rung
        rung *= sweep.prune["factor"]


def _publish(path: Path, decision: Record) -> None:
    """Write a decision, unless another process has already done so.

    This needs no lock, since no file system renames a folder over one that is not empty.
    """
    draft = atomic.partial_name(path)
    draft.mkdir(parents=True)
    try:
        write_json(draft / _FILE, decision)
        atomic.publish(draft, path)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not path.exists():
            raise
