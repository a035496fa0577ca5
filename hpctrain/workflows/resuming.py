"""Resumes a job, and checks that its code and files are what the checkpoint was trained with."""

from collections.abc import Sequence
from pathlib import Path

from hpctrain.base.errors import InputError, listing, plural
from hpctrain.base.log import logger
from hpctrain.builders.jobs import JobBuilder
from hpctrain.builders.optimizers import runs_own_code
from hpctrain.cluster import slurm
from hpctrain.data.comparing import former_gaps
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.scaled import State
from hpctrain.report import console
from hpctrain.runs import code_copy
from hpctrain.runs.folder import RunFolder
from hpctrain.settings.files_read import require_unchanged
from hpctrain.settings.run_spec import RunSpec
from hpctrain.train import probe
from hpctrain.train.job import Job

_NEW_RUN = "set another out, with init_from to start from this run's weights"


def resumed_job(builder: JobBuilder, checkpoint: State, has_failed: bool = False) -> Job:
    """Return the job at its checkpoint, unless it would now compute something else. Collective.

    `has_failed` says on rank 0 whether the last attempt ended with an error. The code may then
    have been mended, as long as the probe shows the same loss.
    """
    spec, record = builder.spec, checkpoint["model"]["code"]

    def compare_files() -> None:
        for setting, recorded in checkpoint["model"]["files_read"].items():
            if setting != "metrics":  # which a resume may change
                require_unchanged(recorded, spec.code.all_files_read())
        if checkpoint["code_digest"] is None:  # as in the checkpoints of earlier releases
            _require_same_gaps(builder)

    builder.runtime.group.run_on_root(compare_files)
    job = builder.resumed_job(checkpoint)
    saved = checkpoint["probe"]
    now = job.take_probe() if saved else None

    def compare() -> None:
        changes = job.code_digest.changes_since(checkpoint["code_digest"])
        if changes and has_failed and probe.vouches(saved, now) and not _makes_updates(spec):
            console.say(f"The run had failed, and goes on with the change in {listing(changes)}.")
        elif record and (edited := code_copy.edited_files(record, spec.code)):
            _require_harmless(spec, record, edited, probe.vouches(saved, now) and not changes)
        elif not probe.agree(saved, now):
            _refuse_other_loss(spec, has_callbacks=any(job.callbacks))
        elif changes:
            _refuse_other_code(spec, changes)

    job.group.run_on_root(compare)
    return job


def judge_new_files(builder: JobBuilder, job: Job, has_finished: bool) -> None:
    """Without `follow`, say that new files are left out, or refuse to extend a finished run."""
    settings, record, found = builder.spec.settings, builder.files.record, builder.files.found
    if settings.follow or not (record and found and found.unrecorded):
        return
    count = len(found.unrecorded)
    new = f"{count:,} more {plural('file', count)} ({listing(found.unrecorded, 2)})"
    if has_finished and not (record.is_followed and job.stopping.reached(job.progress)):
        raise InputError(
            f"{settings.out} has finished, and its data has changed: it now has {new}. To train on "
            f"with new files under train, set follow and raise epochs. Otherwise {_NEW_RUN}."
        )
    logger.warning(f"The run keeps the files that it had, and leaves out {new}. See follow.")


def _require_same_gaps(builder: JobBuilder) -> None:
    """Refuse values that are now read otherwise. The run's fingerprint has only a sample."""
    for loader in (builder.train, builder.valid):
        if isinstance(loader, ShardLoader) and (array := former_gaps(loader.data)):
            raise InputError(
                f"The release that began {builder.spec.settings.out} took the zeros of {array} "
                "for missing values, and they now count as data. If they are missing, give the "
                f"array the attribute missing_value 0 to resume. Otherwise {_NEW_RUN}."
            )


def _makes_updates(spec: RunSpec) -> bool:
    """Return whether the user's code changes weights, which the probe does not see."""
    return bool(spec.settings.after_update or runs_own_code(spec))


def _require_harmless(
    spec: RunSpec, record: code_copy.Record, edited: Sequence[Path], gives_same_loss: bool
) -> None:
    """Refuse edited files, unless the loss is the same and none of the code makes updates."""
    out = spec.settings.out or ""
    if gives_same_loss and not _makes_updates(spec):
        console.say(f"The edit of {listing(edited)} leaves the loss as it was.")
        return
    raise InputError(
        f"{out} holds another run: it was trained before the edit of {listing(edited)}. To resume "
        f"it, put back the copy in {code_copy.place_of(RunFolder(out), record)}. To train the new "
        f"code, {_NEW_RUN}."
    )


def _refuse_other_code(spec: RunSpec, changes: Sequence[str]) -> None:
    change = f"there is a change in {listing(changes, 4)}"
    if slurm.restarts():  # Nobody is there to answer, and the probe has found the same loss.
        logger.warning(f"Since {spec.settings.out} was saved, {change}. The job goes on.")
        return
    raise InputError(
        f"{spec.settings.out} holds another run: {change}. Put that back to resume it, or "
        f"{_NEW_RUN}."
    )


def _refuse_other_loss(spec: RunSpec, has_callbacks: bool) -> None:
    change = (
        f"The model and the loss compute something else than when {spec.settings.out} was saved"
    )
    if not (spec.objects or spec.transform or has_callbacks) and slurm.restarts():
        # All of the user's code is the run's own copy, so the cause is the new node.
        logger.warning(f"{change}. The code is the same, so the job goes on.")
        return
    cause = "Code, an object's value, a file that the code reads, or a library has changed"
    if has_callbacks:
        cause += (
            ", or a callback had made a change that a checkpoint cannot hold, such as a hook or a "
            "new layer"
        )
    raise InputError(f"{change}. {cause}. Make it as it was before calling fit, or {_NEW_RUN}.")
