"""One call of `fit` from start to end: claim the folder, resume, train, and save."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

from hpctrain.base.errors import DataChanged, InputError, Interrupted, listing
from hpctrain.base.log import logger
from hpctrain.builders import subjects
from hpctrain.builders.files.following import GrowingFiles
from hpctrain.builders.jobs import JobBuilder
from hpctrain.builders.runtime import running
from hpctrain.cluster import requeueing, signals, slurm
from hpctrain.cluster.time_limit import warning_before
from hpctrain.data.reader.checksums import ChecksumPass
from hpctrain.distributed import failure
from hpctrain.distributed.broadcast import digest_of_all
from hpctrain.distributed.group import Group
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.models.state import trained_in_half_precision, weights_of
from hpctrain.parallel.sharded import LARGE_BYTES
from hpctrain.report import console
from hpctrain.runs import attempts, checkpoints, code_copy, model_file
from hpctrain.runs.folder import RunFolder
from hpctrain.runs.frozen_weights import frozen_names
from hpctrain.runs.share_files import ShareWriter
from hpctrain.runs.writer import Content, RunWriter, checkpoint_of, require_storable
from hpctrain.settings.run_spec import RunSpec
from hpctrain.train.epoch_record import final_scores
from hpctrain.train.evaluation import sample_predictions
from hpctrain.train.job import Job
from hpctrain.train.loop import train
from hpctrain.train.policies import Requests
from hpctrain.train.response import response_of
from hpctrain.workflows.label_scores import labelled_rows, scores_by_label
from hpctrain.workflows.observers import observing, require_fitting_callbacks
from hpctrain.workflows.resuming import judge_new_files, resumed_job
from hpctrain.workflows.summary import facts_of, standing

T = TypeVar("T")
_COPIES_IN_A_CHECKPOINT = 4  # of the weights, with an optimizer's state and an average
_SECONDS_TO_SHOW = 60  # A network file system may take that long to show a new file.


class Trained(NamedTuple):
    """The result of `fit`. The spec also has what the model has decided, and its files."""

    spec: RunSpec
    job: Job


def fit(
    spec: RunSpec,
    group: Group,
    data: object = None,
    valid: object = None,
    start: ScaledModel | None = None,
) -> Trained:
    """Train a run, or resume the one in `out`. Collective.

    `start` is the model that training begins with if there is no checkpoint.
    """
    deferring = signals.deferring() if spec.settings.out else nullcontext()
    with deferring, running(spec.settings, group) as runtime:
        group.run_on_root(partial(require_fitting_callbacks, spec))
        seconds_left = group.run_on_root(slurm.seconds_left) if spec.settings.out else None
        if spec.code.is_blank:
            code = group.run_on_root(partial(code_copy.code_to_train, spec.settings))
            spec = replace(spec, code=code)
        with warning_before(seconds_left, runtime.pace):
            builder = JobBuilder(spec, runtime, data, valid, start)
            job = _RunAttempt(builder).run()
            return Trained(replace(builder.spec, earlier_files=builder.files.record), job)


def require_unchanged(spec: RunSpec, group: Group) -> None:
    """Refuse a run with results as `fit` would, if its data or code has changed. Collective.

    Nothing is trained, and the run's files stay as they are.
    """
    with running(spec.settings, group) as runtime:
        _RunAttempt(JobBuilder(spec, runtime)).check()


class _RunAttempt:
    """One attempt at a run, on one rank. Its methods stand in the order in which they happen.

    Only rank 0 has a writer, and only if `out` is set.
    """

    def __init__(self, builder: JobBuilder) -> None:
        self._builder, self._settings = builder, builder.spec.settings
        self._group = builder.runtime.group
        self._writer: RunWriter | None = None
        self._job: Job | None = None
        self._shares: ShareWriter | None = None  # if each rank saves a part
        self._labels = labelled_rows(self._settings, builder.valid, self._group)

    def run(self) -> Job:
        has_checksums, has_cached_checksums = self._checksum_data()
        if self._settings.out:
            self._claim_folder(has_checksums, has_cached_checksums)
        try:
            if not has_checksums:
                ranks = self._group.size
                summary = self._with_writer(lambda writer: writer.begin_without_job(ranks))
                self._interrupt_before_job(summary or {})
            job = self._job = self._resumed_or_new_job()
            self._require_resumable(job)
            if not self._keep_finished_run(job):
                self._catch_up(job)
                self._begin(job)
                self._train(job)
                self._group.run_on_all(self._write_report)
        except BaseException as error:
            if not isinstance(error, Interrupted):
                if self._writer:
                    self._writer.end("failed", {"error": failure.reason_for(error)})
                # This returns only if all ranks have failed, and so can all go on below.
                failure.agree_on_error(self._group, error)
            self._give_back_optimizer_state()
            raise
        self._give_back_optimizer_state()
        return job

    def check(self) -> None:
        """Make the checks with which `run` begins, and let the folder go."""
        has_checksums, has_cached_checksums = self._checksum_data()
        if not has_checksums:
            raise Interrupted
        self._claim_folder(has_checksums, has_cached_checksums)
        try:
            if self._group.run_on_root(RunFolder(self._settings.out or "").has_checkpoints):
                self._require_resumable(self._resumed_or_new_job())
        finally:
            if self._writer:
                self._writer.end("finished", {})

    def _checksum_data(self) -> tuple[bool, bool]:
        """Return whether all checksums are there, and whether any new ones were cached."""
        checksums = ChecksumPass(signals.should_stop_first_pass)
        for loader in filter(None, (self._builder.train, self._builder.valid)):
            loader.pin_values(self._group, checksums)
        everyone = self._group.allgather((checksums.was_stopped, checksums.has_cached_more))
        stopped, cached = zip(*everyone, strict=True)
        return not any(stopped), any(cached)

    def _claim_folder(self, has_checksums: bool, has_cached_checksums: bool) -> None:
        spec, settings, group = self._builder.spec, self._settings, self._group
        identity = self._builder.run_identity(with_data=has_checksums)
        if has_checksums and spec.check_identity:
            group.run_on_root(partial(spec.check_identity, identity))
        new_writer = partial(RunWriter, settings, identity, spec.code)
        self._writer = group.run_on_all(lambda: None if group.rank else new_writer())
        if self._writer:
            self._writer.has_cached_checksums = has_cached_checksums
        # Any rank may have to record a failure, or to requeue the job after a stall.
        claim = group.bcast(self._writer.claim if self._writer else None)
        folder = RunFolder(settings.out or "")
        group.last_words = partial(attempts.note_failure, folder, claim)
        group.come_back = partial(attempts.come_back, folder, claim, settings.max_requeues)

    def _resumed_or_new_job(self) -> Job:
        group, writer = self._group, self._writer
        if path := group.run_on_root(lambda: writer.newest_checkpoint() if writer else None):
            if self._builder.divides_model:
                saved = checkpoints.read_in_pieces(group, path)
            else:
                saved = checkpoints.read_on_root(
                    group, path, subjects.optimizer_state_for_other_ranks
                )
            has_failed = writer is not None and writer.summary.get("status") == "failed"
            return resumed_job(self._builder, saved, has_failed)
        try:
            return self._builder.new_job()
        except Interrupted:
            self._with_writer(lambda writer: writer.begin({"ranks": group.size}, [], 0))
            self._interrupt_before_job({"epochs": 0, "step": 0})

    def _require_resumable(self, job: Job) -> None:
        """Make the checks of a resume that need the built job."""
        group, writer, made = self._group, self._writer, self._builder.made
        group.run_on_root(lambda: writer.add_to_identity(made) if writer else None)
        if (begun := job.progress.epochs_begun) > self._settings.epochs:
            raise InputError(f"The run has reached epoch {begun}, so epochs must be at least that.")
        has_finished = writer is not None and writer.summary.get("status") == "finished"
        group.run_on_root(partial(judge_new_files, self._builder, job, has_finished))

    def _keep_finished_run(self, job: Job) -> bool:
        """Return whether the folder already holds the finished run, and if so load its weights."""
        if not (limit := job.stopping.reached(job.progress)):
            return False
        is_whole = self._writer is not None and self._writer.holds_finished_run(job.progress)
        if not self._group.bcast(is_whole):
            return False

        def release(writer: RunWriter) -> None:
            writer.end("finished", {})
            advice = "Raise epochs to extend it."
            if limit != "epochs":
                advice = f"It was stopped by {limit}. To train on, set another out, with init_from."
            console.say(f"{self._settings.out} has already finished. {advice}")
            if not writer.folder.report.exists():
                self._write_report()

        _take_final_weights(job)
        self._with_writer(release)
        return True

    def _catch_up(self, job: Job) -> None:
        """Take in the data that came before the checkpoint, and record what comes from now on."""
        self._builder.files.read_later_instalments()
        job.supply.catch_up(job.progress)
        if isinstance(job.supply, GrowingFiles):
            job.supply.keep = lambda new: self._with_writer(lambda writer: writer.add_files(new))

    def _begin(self, job: Job) -> None:
        """Record the attempt in the folder, and print the header."""
        facts, progress = facts_of(job, self._builder), job.progress
        weights = sum(parameter.nbytes for parameter in job.scaled.parameters())
        self._builder.runtime.pace.expect_save(_COPIES_IN_A_CHECKPOINT * weights)
        if progress.step:  # so that the summary tells how far the run is, however this attempt ends
            facts |= standing(job)

        def begin() -> None:
            if self._writer:
                require_storable(job, self._settings)
                record = self._builder.files.record
                self._writer.begin(facts, progress.history, progress.step, record)
            if self._group.rank == 0:
                console.print_header(facts, progress.step)
                _warn_of_half_precision(job)
                subjects.warn_of_unused_weights(self._settings, job.train)

        self._group.run_on_all(begin)
        if self._settings.out:
            self._shares = self._share_writer(job, Path(self._settings.out))
            signals.listen()  # again, in case a library has taken one while it started

    def _share_writer(self, job: Job, out: Path) -> ShareWriter | None:
        """Return a writer if each rank is to save its share of the state. Collective."""
        shares, parallel = ShareWriter(out, self._group), job.parallel
        if not parallel.divides_model:
            is_large = sum(one.nbytes for one in parallel.parameters) >= LARGE_BYTES
            return shares if parallel.is_sharded and is_large and shares.is_seen_by_all(1) else None
        if not shares.is_seen_by_all(_SECONDS_TO_SHOW):
            raise InputError(
                f"Each rank saves its share of a sharded model, and not all of them see {out}. "
                "Set out to a folder on a shared file system."
            )
        return shares

    def _train(self, job: Job) -> None:
        with observing(job, self._builder.spec) as observers:
            if self._writer:
                observers = [self._writer, *observers]
            try:
                stop = train(job, observers, partial(self._save, job))
            except DataChanged:  # The steps so far saw only the data that the run began with.
                job.stepper.set_mode(training=True)
                self._save(job, wait=True)
                raise
            # The checkpoint has the last weights and not the best, so that a run can be extended.
            summary = self._save(job, wait=True, stops=bool(stop))
            if stop:
                self._interrupt(stop, summary)
            self._finish(job, summary)

    def _save(self, job: Job, wait: bool = False, stops: bool = False) -> State:
        """Write a checkpoint, and return the summary of the run as far as it is saved."""
        phase, job.group.phase = job.group.phase, "a save"
        in_shares = self._shares is not None and job.parallel.is_sharded
        own: Content = partial(checkpoint_of, job, self._settings)
        if in_shares and not self._writer:
            own = job.optimizer_states
        with job.ready_to_save(bool(self._settings.out), in_shares):
            summary = standing(job)
            content = self._with_shares_saved(job, own)
            if stops:
                summary = (
                    self._with_writer(lambda w: w.save_to_stop(job, summary, content)) or summary
                )
            else:
                self._with_writer(lambda writer: writer.save(job, summary, wait, content))
        if seconds := job.group.bcast(self._writer.save_seconds if self._writer else None):
            self._builder.runtime.pace.note_save(seconds)
        job.group.phase = phase
        job.interrupts.note_save()
        return summary

    def _with_shares_saved(self, job: Job, content: Content) -> Content | None:
        """Let each rank save its part of `content`, and return the rest. Collective.

        A failure to write is put off to the writer, which knows whether the run can bear it.
        """
        if self._shares is None:
            return None
        like = self._group.bcast(self._with_writer(RunWriter.ready_for_shares))
        state, rest = self._group.run_on_all(content), Future[State]()
        try:
            rest.set_result(self._shares.take_out(state, frozen_names(job.scaled.model), like))
        except OSError as error:
            rest.set_exception(error)
        return rest.result

    def _finish(self, job: Job, summary: State) -> None:
        """Write the model and the last summary, and print the closing lines."""
        _take_final_weights(job)
        if self._writer and not job.parallel.divides_model:
            summary["weights_digest"] = digest_of_all(weights_of(job.scaled))
        if job.supply.may_grow:
            summary |= final_scores(job)
            self._labels = labelled_rows(self._settings, job.valid, self._group)
        if self._labels:
            summary["by_label"] = scores_by_label(job, self._labels)
        comparison = self._predictions_for_report(job)
        # No call of the model may follow, since it could change a counter that is saved.
        response = response_of(job.scaled) if self._settings.out else None
        described = partial(model_file.describe, job, self._settings)
        content = self._with_shares_saved(job, described) if job.parallel.divides_model else None

        def close() -> None:
            if self._writer:
                self._writer.save_model(job, comparison, response, content)
                self._writer.end("finished", summary)
            if self._group.rank == 0:
                console.print_close(summary, job.monitor)

        self._group.run_on_all(close)

    def _predictions_for_report(self, job: Job) -> State | None:
        if not (self._settings.out and self._settings.report):
            return None
        try:
            loader, reached = job.valid or job.train, job.progress.reached
            sample = sample_predictions(job.task, loader, job.group, reached)
            for name, shown in sample["maps"].items():
                sample["maps"][name] = subjects.labelled_map(shown, loader, self._settings)
            return {"data": "validation" if job.valid else "training", **sample}
        except Exception as error:
            if self._writer:
                logger.warning(f"The report will lack the predictions: {error}")
            return None

    def _write_report(self) -> None:
        if self._writer and self._settings.report:
            try:
                from hpctrain.report.run_page import write_run_page

                write_run_page(self._writer.folder.path)
            except Exception as error:
                logger.warning(f"Cannot draw the report: {error}")

    def _give_back_optimizer_state(self) -> None:
        """Make the state of the user's own optimizer whole on all ranks, so that they can go on."""
        if self._job and self._builder.spec.objects.get("optimizer"):
            self._job.parallel.gather_state(everywhere=True)

    def _interrupt_before_job(self, summary: State) -> NoReturn:
        ending = any(self._group.allgather(signals.any_of(signals.ENDINGS)))
        self._interrupt(Requests(end=ending, requeue=not ending), summary)

    def _interrupt(self, stop: Requests, summary: State) -> NoReturn:
        """Record the interruption, requeue the job if it is to come back, and raise."""

        def hand_over(writer: RunWriter) -> None:
            console.say(f"Interrupted after step {summary['step']:,}. The same command resumes.")
            is_ending = stop.end or signals.any_of(signals.ENDINGS)
            requeues = not is_ending or requeueing.is_ended_to_come_back()
            writer.end("interrupted", summary, requeues)

        self._with_writer(hand_over)
        raise Interrupted

    def _with_writer(self, work: Callable[[RunWriter], T]) -> T | None:
        """Call `work` on the rank that has the writer, and raise its error on all. Collective."""
        return self._group.run_on_all(lambda: work(self._writer) if self._writer else None)


def _warn_of_half_precision(job: Job) -> None:
    if names := trained_in_half_precision(job.scaled.model):
        logger.warning(
            f"These weights are trained in 16 bits, which round small updates away: "
            f"{listing(names, 3)}. Call float() on the model after building it, and set precision "
            "to compute in 16 bits."
        )


def _take_final_weights(job: Job) -> None:
    """Load the weights that were validated: the optimizer's own, the average, or the best."""
    job.stepper.set_mode(training=False)
    if job.average:
        job.average.put_in()
    if job.best:
        job.load_best_weights()
