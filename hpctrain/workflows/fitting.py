"""One call of `fit` from start to end: claim the folder, resume, train, and save."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

from hpctrain.builders.identity import identity_of
from hpctrain.builders.jobs import Ingredients, assemble, first_network, gather_ingredients
from hpctrain.builders.runtime import on_machine
from hpctrain.cluster import signals, slurm
from hpctrain.distributed import failure
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError, Interrupted, RunError, warn
from hpctrain.models.scaled import Network
from hpctrain.report import console
from hpctrain.runs import checkpoints, model_file, saving
from hpctrain.runs.folder import RunFolder
from hpctrain.runs.writer import Keeper, note_failure, require_storable
from hpctrain.settings.run_spec import Plan
from hpctrain.train.comparison import sample_comparison
from hpctrain.train.job import Job
from hpctrain.train.loop import train
from hpctrain.train.policies import Requests
from hpctrain.workflows.observers import observing
from hpctrain.workflows.summary import facts_of, standing


class Trained(NamedTuple):
    plan: Plan  # with what the model decided filled in
    job: Job


def fit(
    plan: Plan, group: Group, data: Any = None, valid: Any = None, network: Network | None = None
) -> Trained:
    """`network` is where training starts if there is no checkpoint. Collective."""
    out = plan.settings.out
    with signals.deferring() if out else nullcontext(), on_machine(plan.settings, group) as machine:
        parts = gather_ingredients(plan, machine, data, valid, network)
        run = _Run(parts)
        try:
            return Trained(parts.plan, run.carry_out(network))
        except Interrupted:
            raise
        except BaseException as error:
            if run.keeper:
                run.keeper.end("failed", {"error": failure.reason_for(error)})
            raise


class _Run:
    """Without `out` there is no keeper. With it, only rank 0 has one."""

    def __init__(self, parts: Ingredients) -> None:
        self._parts, self._settings, self._group = parts, parts.plan.settings, parts.machine.group
        self.keeper: Keeper | None = None
        if out := self._settings.out:
            identity = identity_of(parts)
            self.keeper = self._group.each(
                lambda: None if self._group.rank else Keeper(self._settings, identity)
            )
            claim = self._group.bcast(self.keeper and self.keeper.claim)
            self._group.last_words = partial(note_failure, RunFolder(out), claim)

    def carry_out(self, network: Network | None) -> Job:
        job, optimizers = self._assemble(network)
        progress = job.progress
        if (done := progress.epoch - (not progress.epoch_step)) > self._settings.epochs:
            raise InputError(f"The run has reached epoch {done}, so epochs must be at least that.")
        limit = job.limits.reached(progress)
        if limit and self._group.bcast(
            self.keeper and self.keeper.holds_finished_run(progress.step)
        ):
            _restore_best(job)
            self._group.each(lambda: self._leave_as_it_is(limit))
            return job
        facts = facts_of(self._parts, job, optimizers)
        if progress.step:  # so that the summary tells how far the run is, however this attempt ends
            facts |= standing(job)
        self._group.each(lambda: self._begin(job, facts))
        job.save = partial(self._save, job)
        if self._settings.out:
            signals.listen()  # again, in case a library has taken one while it started
        with observing(job, self._parts.plan):
            if stop := train(job):
                self._interrupt(stop, self._save(job, wait=True))
            self._finish(job)
        self._group.each(self._draw)
        return job

    def _assemble(self, network: Network | None) -> tuple[Job, list[str]]:
        parts, keeper = self._parts, self.keeper
        if found := self._settings.out and self._group.first(
            lambda: keeper and keeper.newest_checkpoint()
        ):
            saved = saving.decode(found[1], found[0], checkpoints.FORMAT)
            job, optimizers = assemble(
                parts, model_file.rebuild(saved["model"], parts.plan, parts.model)
            )
            job.load_state_dict(saved)
            return job, optimizers
        try:
            network = network or first_network(parts)
        except Interrupted:
            ending = any(self._group.allgather(signals.any_of(signals.ENDINGS)))
            self._group.each(
                lambda: keeper.begin({"ranks": self._group.size}, [], 0) if keeper else None
            )
            self._interrupt(Requests(end=ending, requeue=not ending), {"epochs": 0, "step": 0})
        return assemble(parts, network)

    def _leave_as_it_is(self, limit: str) -> None:
        if not self.keeper:
            return
        self.keeper.end("finished", {})
        advice = "Raise epochs to extend it."
        if limit != "epochs":
            advice = f"It was stopped by {limit}. To train on, set another out, with init_from."
        console.say(f"{self._settings.out} has already finished. {advice}")
        if not self.keeper.folder.report.exists():
            self._draw()

    def _begin(self, job: Job, facts: dict[str, Any]) -> None:
        if self.keeper:
            require_storable(job)
            self.keeper.begin(facts, job.progress.history, job.progress.step)
            job.observers.append(self.keeper)
        if self._group.rank == 0:
            console.print_header(facts, job.progress.step)

    def _save(self, job: Job, wait: bool = False) -> dict[str, Any]:
        phase, job.group.phase = job.group.phase, "a save"
        summary = standing(job)
        job.group.each(lambda: self.keeper.save(job, summary, wait) if self.keeper else None)
        job.group.phase = phase
        job.alarm.note_save()
        return summary

    def _interrupt(self, stop: Requests, summary: dict[str, Any]) -> NoReturn:
        def hand_over() -> None:
            if not self.keeper:
                return
            requeues = (
                not (stop.end or signals.any_of(signals.ENDINGS)) and self.keeper.may_requeue()
            )
            self.keeper.end("interrupted", summary, "requeued" if requeues else None)
            console.say(f"Interrupted after step {summary['step']:,}. The same command resumes.")
            if requeues and (name := slurm.this_job()):
                console.say(f"Requeueing job {name}")
                try:
                    slurm.command("scontrol", "requeue", name)
                except RunError as error:
                    warn(f"{error} Submit the job again to go on, with `#SBATCH --requeue`.")

        self._group.each(hand_over)
        raise Interrupted

    def _finish(self, job: Job) -> None:
        # The checkpoint has the last weights and not the best, so that the run can be extended.
        summary = self._save(job, wait=True)
        _restore_best(job)
        comparison = None
        if self._settings.out and self._settings.report:
            try:
                comparison = sample_comparison(job, job.train.batching.layout.targets)
            except Exception as error:
                if self.keeper:
                    warn(f"The report will lack the predictions: {error}")

        def close() -> None:
            if self.keeper:
                self.keeper.save_model(job, comparison)
                self.keeper.end("finished", summary)
            if self._group.rank == 0:
                console.print_close(summary)

        self._group.each(close)

    def _draw(self) -> None:
        if self.keeper and self._settings.report:
            try:
                from hpctrain.report.run_page import write_run_page

                write_run_page(self.keeper.folder.path)
            except Exception as error:
                warn(f"Cannot draw the report: {error}")


def _restore_best(job: Job) -> None:
    if job.best and (weights := job.group.first(job.best.weights)):
        job.network.model.load_state_dict(weights)
