"""One call of `fit` from start to end: claim the folder, resume, train, and save."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

from hpctrain.base.errors import DataChanged, InputError, Interrupted
from hpctrain.base.log import logger
from hpctrain.builders import subjects
from hpctrain.builders.jobs import JobBuilder
from hpctrain.builders.runtime import running
from hpctrain.cluster import requeueing, signals, slurm
from hpctrain.cluster.time_limit import warning_before
from hpctrain.data.reader.checksums import ChecksumPass
from hpctrain.distributed import failure
from hpctrain.distributed.broadcast import broadcast, digest_of_all
from hpctrain.distributed.group import Group
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.models.state import weights_of
from hpctrain.report import console
from hpctrain.runs import attempts, checkpoints, code_copy
from hpctrain.runs.folder import RunFolder
from hpctrain.runs.writer import RunWriter, require_storable
from hpctrain.settings.run_spec import RunSpec
from hpctrain.train.evaluation import sample_predictions
from hpctrain.train.job import Job
from hpctrain.train.loop import train
from hpctrain.train.policies import Requests
from hpctrain.train.response import response_of
from hpctrain.workflows.observers import observing
from hpctrain.workflows.resuming import resumed_job
from hpctrain.workflows.summary import facts_of, standing

_COPIES_IN_A_CHECKPOINT = 4  # of the weights, with an optimizer's state and an average


class Trained(NamedTuple):
    spec: RunSpec  # with what the model decided filled in
    job: Job


def fit(
    spec: RunSpec,
    group: Group,
    data: object = None,
    valid: object = None,
    start: ScaledModel | None = None,
) -> Trained:
    """`start` is where training begins if there is no checkpoint. Collective."""
    deferring = signals.deferring() if spec.settings.out else nullcontext()
    with deferring, running(spec.settings, group) as runtime:
        seconds_left = group.run_on_root(slurm.seconds_left) if spec.settings.out else None
        if spec.code.is_blank:
            spec = replace(
                spec, code=group.run_on_root(partial(code_copy.code_to_train, spec.settings))
            )
        with warning_before(seconds_left, runtime.pace):
            return _fit(JobBuilder(spec, runtime, data, valid, start))


def _fit(builder: JobBuilder) -> Trained:
    run = _Run(builder)
    try:
        job = run.carry_out()
    except BaseException as error:
        if not isinstance(error, Interrupted):
            if run.writer:
                run.writer.end("failed", {"error": failure.reason_for(error)})
            # This returns only if all ranks have failed, and so can all go on below.
            failure.agree_on_error(builder.runtime.group, error)
        run.give_back_state()
        raise
    run.give_back_state()
    return Trained(builder.spec, job)


class _Run:
    """Without `out` there is no writer. With it, only rank 0 has one."""

    def __init__(self, builder: JobBuilder) -> None:
        self._builder = builder
        settings, group = self._settings, self._group = builder.spec.settings, builder.runtime.group
        self.writer: RunWriter | None = None
        self._job: Job | None = None
        checksums = ChecksumPass(signals.should_stop_first_pass)
        for loader in filter(None, (builder.train, builder.valid)):
            loader.pin_values(group, checksums)
        stopped, cached = zip(
            *group.allgather((checksums.was_stopped, checksums.has_cached_more)), strict=True
        )
        self._has_checksums = not any(stopped)
        if settings.out:
            identity = builder.run_identity(with_data=self._has_checksums)
            if self._has_checksums and (check := builder.spec.check_identity):
                group.run_on_root(partial(check, identity))
            claim_folder = partial(RunWriter, settings, identity, builder.spec.code)
            self.writer = group.run_on_all(lambda: None if group.rank else claim_folder())
            if self.writer:
                self.writer.has_cached_checksums = any(cached)
            claim = group.bcast(self.writer.claim if self.writer else None)
            folder = RunFolder(settings.out)
            group.last_words = partial(attempts.note_failure, folder, claim)
            group.come_back = partial(attempts.come_back, folder, claim, settings.max_requeues)

    def give_back_state(self) -> None:
        """The user may go on with their own optimizer, however the run has ended. Collective."""
        if self._job and self._builder.spec.objects.get("optimizer"):
            self._job.parallel.gather_state(everywhere=True)

    def carry_out(self) -> Job:
        if not self._has_checksums:
            begin = self.writer.begin_without_job if self.writer else None
            self._interrupt_before_job(
                self._group.run_on_all(lambda: begin(self._group.size) if begin else {})
            )
        job = self._job = self._resumed_or_new_job()
        group, writer = self._group, self.writer
        group.run_on_root(lambda: writer.add_to_identity(self._builder.made) if writer else None)
        progress = job.progress
        if (begun := progress.epochs_begun) > self._settings.epochs:
            raise InputError(f"The run has reached epoch {begun}, so epochs must be at least that.")
        limit = job.stopping.reached(progress)
        if limit and group.bcast(writer and writer.holds_finished_run(progress)):
            _take_final_weights(job)
            group.run_on_all(lambda: self._leave_as_it_is(limit))
            return job
        facts = facts_of(job, self._builder)
        weights = sum(parameter.nbytes for parameter in job.scaled.parameters())
        self._builder.runtime.pace.expect_save(_COPIES_IN_A_CHECKPOINT * weights)
        if progress.step:  # so that the summary tells how far the run is, however this attempt ends
            facts |= standing(job)
        group.run_on_all(lambda: self._begin(job, facts))
        if self._settings.out:
            signals.listen()  # again, in case a library has taken one while it started
        with observing(job, self._builder.spec) as observers:
            observers = [writer, *observers] if writer else observers
            try:
                stop = train(job, observers, partial(self._save, job))
            except DataChanged:  # The steps so far saw only the data that the run began with.
                job.stepper.set_mode(training=True)
                self._save(job, wait=True)
                raise
            if stop:
                self._interrupt(stop, self._save(job, wait=True))
            self._finish(job)
        group.run_on_all(self._draw)
        return job

    def _resumed_or_new_job(self) -> Job:
        group, writer = self._group, self.writer
        if path := group.run_on_root(lambda: writer.newest_checkpoint() if writer else None):
            saved = checkpoints.read_on_root(group, path, subjects.optimizer_state_for_other_ranks)
            return resumed_job(self._builder, saved)
        try:
            return self._builder.new_job()
        except Interrupted:
            group.run_on_all(lambda: writer.begin({"ranks": group.size}, [], 0) if writer else None)
            self._interrupt_before_job({"epochs": 0, "step": 0})

    def _interrupt_before_job(self, summary: State) -> NoReturn:
        ending = any(self._group.allgather(signals.any_of(signals.ENDINGS)))
        self._interrupt(Requests(end=ending, requeue=not ending), summary)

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

    def _begin(self, job: Job, facts: State) -> None:
        if self.writer:
            require_storable(job, self._settings)
            self.writer.begin(facts, job.progress.history, job.progress.step)
        if self._group.rank == 0:
            console.print_header(facts, job.progress.step)

    def _save(self, job: Job, wait: bool = False) -> State:
        phase, job.group.phase = job.group.phase, "a save"
        writer = self.writer
        with job.ready_to_save(writes=bool(self._settings.out)):
            summary = standing(job)
            job.group.run_on_all(lambda: writer.save(job, summary, wait) if writer else None)
        if seconds := job.group.bcast(self.writer and self.writer.save_seconds):
            self._builder.runtime.pace.note_save(seconds)
        job.group.phase = phase
        job.interrupts.note_save()
        return summary

    def _interrupt(self, stop: Requests, summary: State) -> NoReturn:
        def hand_over() -> None:
            if not self.writer:
                return
            console.say(f"Interrupted after step {summary['step']:,}. The same command resumes.")
            is_ending = stop.end or signals.any_of(signals.ENDINGS)
            requeues = not is_ending or requeueing.is_ended_to_come_back()
            self.writer.end("interrupted", summary, requeues)

        self._group.run_on_all(hand_over)
        raise Interrupted

    def _finish(self, job: Job) -> None:
        # The checkpoint has the last weights and not the best, so that the run can be extended.
        summary = self._save(job, wait=True)
        _take_final_weights(job)
        if self.writer:
            summary["weights_digest"] = digest_of_all(weights_of(job.scaled))
        response = response_of(job.scaled) if self._settings.out else None
        comparison = None
        if self._settings.out and self._settings.report:
            try:
                loader, reached = job.valid or job.train, job.progress.reached
                sample = sample_predictions(job.task, loader, job.group, reached)
                comparison = {"data": "validation" if job.valid else "training", **sample}
            except Exception as error:
                if self.writer:
                    logger.warning(f"The report will lack the predictions: {error}")

        def close() -> None:
            if self.writer:
                self.writer.save_model(job, comparison, response)
                self.writer.end("finished", summary)
            if self._group.rank == 0:
                console.print_close(summary, job.monitor)

        self._group.run_on_all(close)

    def _draw(self) -> None:
        if self.writer and self._settings.report:
            try:
                from hpctrain.report.run_page import write_run_page

                write_run_page(self.writer.folder.path)
            except Exception as error:
                logger.warning(f"Cannot draw the report: {error}")


def _take_final_weights(job: Job) -> None:
    """Those that were validated: an optimizer's for evaluation, an average, or the best."""
    job.stepper.set_mode(training=False)
    if job.average:
        job.average.put_in()
    if job.best and (weights := broadcast(job.group, job.group.run_on_all(job.best.weights))):
        job.load_weights(weights)
