"""One call of `fit` from start to end: claim the folder, resume, train, and save."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

from hpctrain.builders.identity import identity_of
from hpctrain.builders.jobs import Ingredients, assemble, first_network, gather_ingredients
from hpctrain.builders.runtime import running
from hpctrain.cluster import signals, slurm
from hpctrain.distributed import failure
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError, Interrupted, RunError
from hpctrain.log import logger
from hpctrain.models.scaled import ScaledModel
from hpctrain.report import console
from hpctrain.runs import checkpoints, model_file, saving
from hpctrain.runs.folder import RunFolder
from hpctrain.runs.writer import RunWriter, note_failure, require_storable
from hpctrain.settings.run_spec import RunSpec
from hpctrain.train.comparison import sample_comparison
from hpctrain.train.job import Job
from hpctrain.train.loop import train
from hpctrain.train.policies import Requests
from hpctrain.workflows.observers import observing
from hpctrain.workflows.summary import facts_of, standing


class Trained(NamedTuple):
    spec: RunSpec  # with what the model decided filled in
    job: Job


def fit(
    spec: RunSpec,
    group: Group,
    data: Any = None,
    valid: Any = None,
    network: ScaledModel | None = None,
) -> Trained:
    """`network` is where training starts if there is no checkpoint. Collective."""
    out = spec.settings.out
    with signals.deferring() if out else nullcontext(), running(spec.settings, group) as runtime:
        parts = gather_ingredients(spec, runtime, data, valid, network)
        run = _Run(parts)
        try:
            return Trained(parts.spec, run.carry_out(network))
        except Interrupted:
            raise
        except BaseException as error:
            if run.writer:
                run.writer.end("failed", {"error": failure.reason_for(error)})
            raise


class _Run:
    """Without `out` there is no keeper. With it, only rank 0 has one."""

    def __init__(self, parts: Ingredients) -> None:
        self._parts, self._settings, self._group = parts, parts.spec.settings, parts.runtime.group
        self.writer: RunWriter | None = None
        if out := self._settings.out:
            identity = identity_of(parts)
            self.writer = self._group.run_on_all(
                lambda: None if self._group.rank else RunWriter(self._settings, identity)
            )
            claim = self._group.bcast(self.writer and self.writer.claim)
            self._group.last_words = partial(note_failure, RunFolder(out), claim)

    def carry_out(self, network: ScaledModel | None) -> Job:
        job, optimizers = self._assemble(network)
        progress = job.progress
        if (done := progress.epoch - (not progress.epoch_step)) > self._settings.epochs:
            raise InputError(f"The run has reached epoch {done}, so epochs must be at least that.")
        limit = job.stopping.reached(progress)
        if limit and self._group.bcast(
            self.writer and self.writer.holds_finished_run(progress.step)
        ):
            _restore_best(job)
            self._group.run_on_all(lambda: self._leave_as_it_is(limit))
            return job
        facts = facts_of(self._parts, job, optimizers)
        if progress.step:  # so that the summary tells how far the run is, however this attempt ends
            facts |= standing(job)
        self._group.run_on_all(lambda: self._begin(job, facts))
        job.save = partial(self._save, job)
        if self._settings.out:
            signals.listen()  # again, in case a library has taken one while it started
        with observing(job, self._parts.spec):
            if stop := train(job):
                self._interrupt(stop, self._save(job, wait=True))
            self._finish(job)
        self._group.run_on_all(self._draw)
        return job

    def _assemble(self, network: ScaledModel | None) -> tuple[Job, list[str]]:
        parts, writer = self._parts, self.writer
        if found := self._settings.out and self._group.run_on_root(
            lambda: writer and writer.newest_checkpoint()
        ):
            saved = saving.decode(found[1], found[0], checkpoints.FORMAT)
            job, optimizers = assemble(
                parts, model_file.rebuild(saved["model"], parts.spec, parts.model)
            )
            job.load_state_dict(saved)
            return job, optimizers
        try:
            network = network or first_network(parts)
        except Interrupted:
            ending = any(self._group.allgather(signals.any_of(signals.ENDINGS)))
            self._group.run_on_all(
                lambda: writer.begin({"ranks": self._group.size}, [], 0) if writer else None
            )
            self._interrupt(Requests(end=ending, requeue=not ending), {"epochs": 0, "step": 0})
        return assemble(parts, network)

    def _leave_as_it_is(self, limit: str) -> None:
        if not self.writer:
            return
        self.writer.end("finished", {})
        advice = "Raise epochs to extend it."
        if limit != "epochs":
            advice = f"It was stopped by {limit}. To train on, set another out, with init_from."
        console.say(f"{self._settings.out} has already finished. {advice}")
        if not self.writer.folder.report.exists():
            self._draw()

    def _begin(self, job: Job, facts: dict[str, Any]) -> None:
        if self.writer:
            require_storable(job)
            self.writer.begin(facts, job.progress.history, job.progress.step)
            job.observers.append(self.writer)
        if self._group.rank == 0:
            console.print_header(facts, job.progress.step)

    def _save(self, job: Job, wait: bool = False) -> dict[str, Any]:
        phase, job.group.phase = job.group.phase, "a save"
        summary = standing(job)
        job.group.run_on_all(lambda: self.writer.save(job, summary, wait) if self.writer else None)
        job.group.phase = phase
        job.interrupts.note_save()
        return summary

    def _interrupt(self, stop: Requests, summary: dict[str, Any]) -> NoReturn:
        def hand_over() -> None:
            if not self.writer:
                return
            requeues = (
                not (stop.end or signals.any_of(signals.ENDINGS)) and self.writer.may_requeue()
            )
            self.writer.end("interrupted", summary, "requeued" if requeues else None)
            console.say(f"Interrupted after step {summary['step']:,}. The same command resumes.")
            if requeues and (name := slurm.this_job()):
                console.say(f"Requeueing job {name}")
                try:
                    slurm.command("scontrol", "requeue", name)
                except RunError as error:
                    logger.warning(
                        f"{error} Submit the job again to go on, with `#SBATCH --requeue`."
                    )

        self._group.run_on_all(hand_over)
        raise Interrupted

    def _finish(self, job: Job) -> None:
        # The checkpoint has the last weights and not the best, so that the run can be extended.
        summary = self._save(job, wait=True)
        _restore_best(job)
        comparison = None
        if self._settings.out and self._settings.report:
            try:
                comparison = sample_comparison(job, job.train.batching.roles.targets)
            except Exception as error:
                if self.writer:
                    logger.warning(f"The report will lack the predictions: {error}")

        def close() -> None:
            if self.writer:
                self.writer.save_model(job, comparison)
                self.writer.end("finished", summary)
            if self._group.rank == 0:
                console.print_close(summary)

        self._group.run_on_all(close)

    def _draw(self) -> None:
        if self.writer and self._settings.report:
            try:
                from hpctrain.report.run_page import write_run_page

                write_run_page(self.writer.folder.path)
            except Exception as error:
                logger.warning(f"Cannot draw the report: {error}")


def _restore_best(job: Job) -> None:
    if job.best and (weights := job.group.run_on_root(job.best.weights)):
        job.network.model.load_state_dict(weights)
