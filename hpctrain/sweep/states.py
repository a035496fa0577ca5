"""The state of each trial, from its files and from SLURM."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from hpctrain.base.errors import InputError, RunError
from hpctrain.base.log import logger
from hpctrain.base.scores import is_score
from hpctrain.cluster import slurm
from hpctrain.report.page import Record
from hpctrain.runs.folder import RunFolder, read_json
from hpctrain.sweep.folder import Sweep, SweepFolder, TrialFolder, changes
from hpctrain.sweep.pruning import Judge

STATES = ("finished", "pruned", "running", "queued", "interrupted", "failed", "pending")
OVER = STATES[:2]
_LOG_BYTES = 4096

_OF_THE_EFFORT = ("epochs", "train_seconds", "rows_per_second")

Judges = Callable[[str], Judge]  # by metric, so that each record is read once


class Standing(NamedTuple):
    """One trial's state and scores."""

    number: int
    state: str
    scores: dict[str, float]  # the metrics and `epochs`, as far as they are known
    reason: str = ""
    rank: int | None = None  # from 1, once it is ranked
    spared_core_hours: float = 0.0  # by pruning, had its other epochs taken as long


class Queue:
    """The sweep's array tasks. SLURM is asked once, and only if an answer is needed."""

    def __init__(self, out: Path, live: dict[str, str] | None = None) -> None:
        self._folder = SweepFolder(out)
        if live is not None:
            self.live = live

    @cached_property
    def live(self) -> dict[str, str] | None:
        try:
            return slurm.live_jobs()
        except RunError as error:
            logger.warning(f"{error} Queued trials cannot be told from the others.")
            return None

    @cached_property
    def _tasks(self) -> dict[str, list[int]]:
        return self._folder.submitted_tasks()

    @cached_property
    def _latest(self) -> dict[int, str]:
        return {number: task for task, numbers in self._tasks.items() for number in numbers}

    def task_of(self, number: int) -> str | None:
        return self._latest.get(number)

    def will_run(self, number: int, note: Record) -> bool:
        task, last = self.task_of(number), note.get("job")
        if task and task != last and task in (self.live or {}):
            return True
        if not last or not (state := (self.live or {}).get(last)):
            return False
        if self.has_moved_on(number, note):
            return False
        return state == "PENDING" or (last == task and note["ended"] == "interrupted")

    def has_moved_on(self, number: int, note: Record) -> bool:
        """Whether the trial failed in a task of several, which goes on with the next one."""
        if len(numbers := self._tasks.get(note["job"], [])) < 2:
            return False
        later = (TrialFolder(self._folder.path, n).note for n in numbers if n > number)
        return note["ended"] == "failed" or (
            not note["ended"] and any(read_json(path).get("job") == note["job"] for path in later)
        )

    def last_words(self, task: str | None) -> str:
        """Name the task's log, and quote its last error if the task had only one trial."""
        if not task or not (log := self._folder.logs / f"{task}.log").is_file():
            return ""
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_BYTES))
            lines = file.read().decode(errors="replace").splitlines()
        errors = [line.strip() for line in lines if "error" in line.lower()]
        is_its_own = errors and len(self._tasks.get(task, ())) == 1
        return f" See logs/{log.name}" + (f": {errors[-1]}" if is_its_own else ".")


def trial_states(sweep: Sweep, live: dict[str, str] | None = None) -> list[Standing]:
    """Return each trial's standing. `live` is SLURM's list of jobs, if the caller has it."""
    queue, judges = Queue(sweep.out, live), cache(partial(Judge, sweep))
    return [standing_of(sweep, number, queue, judges) for number in range(sweep.count)]


def standing_of(sweep: Sweep, number: int, queue: Queue, judges: Judges | None = None) -> Standing:
    """Return one trial's standing. A trial whose files cannot be read has failed."""
    trial = TrialFolder(sweep.out, number)
    try:
        note, summary = own_files(sweep, number, trial)
        while not (over := how_it_ended(sweep, number, summary, judges)):
            if _is_running(trial, note, summary, queue):
                return Standing(number, "running", _so_far(trial))
            state, reason = _unfinished(number, note, summary, queue)
            # The trial may have begun or ended while its lease or SLURM was asked.
            if (again := own_files(sweep, number, trial))[0] == note:
                return Standing(number, state, _so_far(trial) if summary else {}, reason)
            note, summary = again
        spared = _spared(sweep, number, summary) if over == "pruned" else 0.0
        return Standing(number, over, _scores(summary), "", None, spared)
    except InputError as error:
        return Standing(number, "failed", {}, str(error))


def how_it_ended(
    sweep: Sweep, number: int, summary: Record, judges: Judges | None = None
) -> str | None:
    """Return "finished" or "pruned", or None if the trial has more to do, as after an edit."""
    if summary.get("status") != "finished":
        return None
    if summary.get("stopped_by") == "prune":
        metric = sweep.metric_among(summary)
        judge = judges(metric) if judges else Judge(sweep, metric)
        return "pruned" if sweep.prune and judge.upholds_stop(number, summary["epochs"]) else None
    is_extended = summary.get("stopped_by") == "epochs" and summary["epochs"] < sweep.epochs(number)
    return None if is_extended else "finished"


def _spared(sweep: Sweep, number: int, summary: Record) -> float:
    seconds = summary["train_seconds"] * (sweep.epochs(number) / summary["epochs"] - 1)
    return seconds * summary["ranks"] * summary["threads"] / 3600


def own_files(sweep: Sweep, number: int, trial: TrialFolder) -> tuple[Record, Record]:
    """Return a trial's note and summary, or empty ones if they belong to other settings."""
    note, summary = read_json(trial.note), read_json(trial.summary)
    if summary and not note:  # it has just started, or else this is someone else's run
        note = read_json(trial.note)
    if note and not (found := changes(trained_with(note, summary), sweep.identity_of(number))):
        return note, summary
    if (note or summary) and RunFolder(trial.path).has_results():
        cause = "; ".join(found[:8]) if note else "the sweep did not start it"
        raise InputError(f"{trial.path} holds another run: {cause}. Remove that folder.")
    return {}, {}


def trained_with(note: Record, summary: Record) -> Record:
    """Return the settings behind a trial's results. An attempt that never began has none."""
    if summary and note.get("earlier_settings") and not new_summary(note, summary):
        return dict(note["earlier_settings"])
    return dict(note["settings"])


def new_summary(note: Record, summary: Record) -> Record:
    """Return the summary, or an empty one if it was written before the note's attempt."""
    return summary if len(summary.get("attempts", ())) > note["attempts"] else {}


def _is_running(trial: TrialFolder, note: Record, summary: Record, queue: Queue) -> bool:
    from hpctrain.runs.lease import is_in_use  # slow to load, and idle in a finished sweep

    if note and not note["ended"] and is_in_use(trial.turn, queue.live if note["job"] else None):
        return True
    if summary.get("status") != "running":  # as it is if someone resumes the trial with fit
        return False
    return is_in_use(trial.path, queue.live if summary["attempts"][-1]["job"] else None)


def _unfinished(number: int, note: Record, summary: Record, queue: Queue) -> tuple[str, str]:
    if queue.will_run(number, note):
        return "queued", ""
    if not note:
        task = queue.task_of(number)
        words = queue.last_words(task) if task and queue.live is not None else ""
        return "pending", f"Job {task} ended before the trial began.{words}" if words else ""
    if note["ended"] in ("failed", "interrupted"):
        return note["ended"], note["error"] or ""
    if note["ended"]:
        return (
            "pending",
            "It has more epochs to go." if summary else "Its results have been removed.",
        )
    if (summary := new_summary(note, summary)).get("status") in ("failed", "interrupted"):
        return summary["status"], summary.get("error", "")
    who = f"Job {note['job']}" if note["job"] else "Its process"
    return "failed", f"{who} died, perhaps killed or out of memory.{queue.last_words(note['job'])}"


def _scores(record: Record) -> dict[str, float]:
    keys = (key for key in record if key in _OF_THE_EFFORT or is_score(key))
    return {key: record[key] for key in keys if record[key] is not None}


def _so_far(trial: TrialFolder) -> dict[str, float]:
    if not (epochs := RunFolder(trial.path).read_metrics()):
        return {}
    seconds = sum(epoch["seconds"] for epoch in epochs)
    return _scores(epochs[-1] | {"epochs": len(epochs), "train_seconds": seconds})
