"""Trains trials on the ranks at hand, one after another."""

import os
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from hpctrain.base.errors import InputError, Interrupted, file_errors
from hpctrain.base.log import logger
from hpctrain.cluster import signals, slurm
from hpctrain.distributed import failure
from hpctrain.distributed.group import Group
from hpctrain.distributed.local import RanksFailed, run_on_ranks
from hpctrain.distributed.startup import join
from hpctrain.report.page import as_text
from hpctrain.runs.folder import read_json
from hpctrain.runs.lease import Lease
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.unused import warn_of_other_ranks
from hpctrain.sweep.folder import Sweep, SweepFolder, TrialFolder, changes
from hpctrain.sweep.origins import require_same_origins
from hpctrain.sweep.pruning import goes_on
from hpctrain.sweep.states import (
    OVER,
    Queue,
    how_it_ended,
    new_summary,
    own_files,
    trained_with,
    trial_states,
)
from hpctrain.sweep.trials import settings_of


def trials_left(sweep: Sweep) -> list[int]:
    """Return the trials that have more to do.

    Failed trials come last, since a crash ends the process and would block the rest.
    """
    left = [trial for trial in trial_states(sweep) if trial.state not in OVER]
    return [trial.number for trial in sorted(left, key=lambda trial: trial.state == "failed")]


def array_task() -> int | None:
    """Return this task's number in its SLURM array, or None outside an array."""
    task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
    is_inherited = "SLURM_ARRAY_JOB_ID" in os.environ and "_" not in (slurm.this_job() or "_")
    return int(task) if task.isdecimal() and not is_inherited else None


def run_trials(sweep: Sweep, numbers: Sequence[int], started: float) -> int:
    """Train the trials, and return the exit status of the last that failed, or 0. Collective."""
    group, status = join(), 0
    with suppress(OSError):  # if the project has moved, paths can only start here
        os.chdir(sweep.directory)
    line, in_line = deque(numbers), set(numbers)
    while line:
        if any(group.allgather(signals.any_of(signals.ENDINGS))):
            raise Interrupted
        in_line.remove(number := line.popleft())
        coming = in_line.intersection(sweep.group_of[number]) if sweep.prune else set()
        turn = _Turn(sweep, number, group, coming)
        status = turn.carry_out(started) or status
        is_waiting = bool(coming) and group.run_on_root(turn.is_waiting)
        if is_waiting:
            line.append(number)
            in_line.add(number)
    return status


class _Turn:
    """One process's attempt at one trial. Rank 0 holds the lease and writes the note.

    At a rung the trial waits for those of its group that are `coming` later in this process.
    """

    def __init__(self, sweep: Sweep, number: int, group: Group, coming: set[int]) -> None:
        self._sweep, self._number, self._group, self._coming = sweep, number, group, coming
        self._trial = TrialFolder(sweep.out, number)
        self._lease: Lease | None = None
        self._has_begun = self._has_stopped = False

    def carry_out(self, started: float) -> int:
        group = self._group
        try:
            if (status := group.run_on_root(self._begin)) is not None:
                return status
            settings = group.run_on_root(lambda: settings_of(self._sweep, self._number))
            warn_of_other_ranks(settings.ranks, group)
            sweep, number = self._sweep, self._number
            spec = RunSpec(
                settings,
                started=started,
                should_continue=partial(goes_on, sweep, number, self._coming)
                if sweep.prune
                else None,
                check_identity=partial(require_same_origins, sweep, number),
            )
            work = partial(_fit, spec, self._trial)
            if group.size == 1 and (ranks := settings.ranks or 1) > 1:
                run_on_ranks(ranks, work)
            else:
                work()
            self._end("finished")
            self._has_stopped = True
            return 0
        except (Interrupted, KeyboardInterrupt):
            self._end("interrupted")
            raise
        except RanksFailed as failed:
            self._end(
                "failed", self._last_words() or f"The ranks died with status {failed.status}."
            )
            return failed.status
        except (Exception, SystemExit) as error:
            self._end("failed", failure.agree_on_error(group, error).reason)
            return failure.report(group, error)
        finally:
            if self._lease:
                self._lease.release()

    def is_waiting(self) -> bool:
        """Whether the trial has stopped at a rung where its group has yet to be judged."""
        if not self._has_stopped:
            return False
        return not how_it_ended(self._sweep, self._number, read_json(self._trial.summary))

    def _begin(self) -> int | None:
        """Claim the trial, or return an exit status if there is nothing to train."""
        sweep, number, trial = self._sweep, self._number, self._trial
        if (status := self._outcome()) is not None:
            return status
        identity, stored = sweep.identity_of(number), SweepFolder(sweep.out).read()
        if not stored or number >= stored.count or changes(identity, stored.identity_of(number)):
            raise InputError(f"The sweep has changed trial {number} meanwhile. Run it again.")
        with file_errors(f"Cannot write in {trial.path}"):
            trial.turn.mkdir(parents=True, exist_ok=True)
            with suppress(InputError):
                self._lease = Lease(trial.turn)
        if not self._lease:
            return self._say("is in the hands of another process.")
        if (status := self._outcome()) is not None:
            return status
        attempts = len(read_json(trial.summary).get("attempts", ()))
        note, summary = own_files(sweep, number, trial)
        earlier = trained_with(note, summary) if summary else None
        trial.note_start(identity, slurm.this_job(), attempts, earlier)
        self._has_begun = True
        values = (f"{key}: {as_text(value)}" for key, value in sweep.values(number).items())
        signals.write_out(" | ".join([f"Trial: {number}", *values]) + "\n")
        return None

    def _outcome(self) -> int | None:
        note, summary = own_files(self._sweep, self._number, self._trial)
        if over := how_it_ended(self._sweep, self._number, summary):
            return self._say("has been pruned." if over == "pruned" else "has already finished.")
        is_requeued = note and note["job"] and note["job"] == slurm.this_job()
        if is_requeued and Queue(self._sweep.out).has_moved_on(self._number, note):
            return self._say("has already failed in this job.", 1)
        return None

    def _say(self, words: str, status: int = 0) -> int:
        signals.write_out(f"Trial {self._number} {words}\n")
        return status

    def _last_words(self) -> str | None:
        """Return the error that a rank noted as it aborted."""
        note = read_json(self._trial.note)
        return note.get("error") or new_summary(note, read_json(self._trial.summary)).get("error")

    def _end(self, state: str, error: str | None = None) -> None:
        if self._has_begun and self._lease and self._lease.is_held():
            try:
                self._trial.note_end(state, error)
            except InputError as unwritten:
                logger.warning(str(unwritten))


def _fit(spec: RunSpec, trial: TrialFolder) -> None:
    from hpctrain.workflows.fitting import fit

    group = join()
    group.last_words = partial(trial.note_end, "failed")  # until fit has claimed the folder
    fit(spec, group)
