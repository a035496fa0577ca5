"""Claims the run folder and writes all its files, on rank 0."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, RunError
from hpctrain.base.log import logger
from hpctrain.distributed.shares import Share
from hpctrain.models.scaled import State
from hpctrain.runs import attempts, code_copy, file_record, model_file, saving, share_files
from hpctrain.runs.checkpoints import Checkpoints
from hpctrain.runs.file_record import FileRecord, Instalment
from hpctrain.runs.folder import (
    CODE_FILES,
    DamagedJson,
    RunFolder,
    read_json,
    write_json,
)
from hpctrain.runs.frozen_weights import frozen_names
from hpctrain.runs.hidden_text import Hidden
from hpctrain.runs.identity import require_own_folder
from hpctrain.runs.lease import Lease
from hpctrain.settings.definitions import Settings
from hpctrain.settings.user_code import Code
from hpctrain.settings.yaml_file import read_settings, to_text
from hpctrain.train.job import Job, Observer
from hpctrain.train.progress import Progress, Record

Content = Callable[[], State]


class _Unsaved(RunError):
    """A checkpoint could not be written."""


class RunWriter(Observer):
    """The writer of a run folder, which holds the folder's lease from its creation until `end`."""

    def __init__(self, settings: Settings, identity: State, code: Code | None = None) -> None:
        self.folder, self._settings = RunFolder(settings.out or ""), settings
        self._checkpoints = Checkpoints(self.folder.checkpoints, settings.keep_checkpoints)
        self._identity, self._metrics_failed, self._has_begun = identity, False, False
        self._code = code or Code()
        self._record: code_copy.Record | None = None
        try:
            require_own_folder(self.folder, identity, settings)
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self._lease = Lease(self.folder.path)
        except OSError as error:
            raise InputError(f"Cannot use {settings.out} as out: {error.strerror}.") from None
        self.claim = self._lease.claim
        self.summary: State = {}
        self._saved_summary: State = {}  # as it was at the newest checkpoint
        self.has_cached_checksums = False  # which counts as this attempt's progress
        try:
            self.summary = read_json(self.folder.summary)
        except DamagedJson as damage:
            logger.warning(f"{damage} A new one is written.")
        except InputError:
            self._lease.release()
            raise

    def add_to_identity(self, more: State) -> None:
        """Check and add the parts of the identity that are known only once the job is built."""
        if more:
            require_own_folder(self.folder, more, self._settings)
            self._identity = self._identity | more

    def holds_finished_run(self, progress: Progress) -> bool:
        """Whether the run has finished at this step, with none of its files missing or damaged."""
        folder, summary = self.folder, self.summary
        if (summary.get("status"), summary.get("step")) != ("finished", progress.step):
            return False
        try:
            saving.require_whole(folder.model)
            saved = saving.read(folder.model, model_file.FORMAT, mapped=True)
            share_files.require_whole(saved.get("shares", {}), folder.path)
            saved_settings = saved["settings"]
            config = read_settings(folder.config)
            read_json(folder.comparison)
            epochs = [record["epoch"] for record in folder.read_metrics()]
        except (InputError, KeyError, TypeError):
            return False
        is_complete = config.keys() >= saved_settings.keys()
        return is_complete and epochs == [record["epoch"] for record in progress.history]

    def newest_checkpoint(self) -> Path | None:
        found = self._checkpoints.newest(set_aside=True)
        if not found:
            require_no_model(self.folder)
            if self.summary.get("step"):
                logger.warning(
                    f"{self.folder.path} has no checkpoint left, so the run starts afresh."
                )
        return found

    def begin(
        self, facts: State, history: list[Record], step: int, files: FileRecord | None = None
    ) -> None:
        earlier_and_this = self._with_new_attempt(facts.get("ranks"), step)
        self.summary = {"status": "running", **facts, "attempts": earlier_and_this}
        self._saved_summary = dict(self.summary)
        try:
            self.folder.remove_leftovers()
            self._write_identity(code_copy.keep(self.folder, self._code, self._settings, None))
            atomic.write_text(self.folder.config, to_text(self._settings.model_dump()))
            if files:
                file_record.write(self.folder, files)
            elif not self.folder.has_results():  # That of a start that failed.
                self.folder.files.unlink(missing_ok=True)
            self.folder.write_metrics(history)
            write_json(self.folder.summary, self.summary)
        except OSError as error:
            raise RunError(f"Cannot write in {self.folder.path}: {error.strerror}.") from None
        self._has_begun = True

    def begin_without_job(self, ranks: int) -> State:
        """Record an attempt that was stopped before it had a job, and return where the run stands.

        The identity may lack the data's fingerprints, so a run with results keeps all its files.
        """
        if self.folder.has_results():
            earlier_and_this = self._with_new_attempt(ranks, self.summary.get("step", 0))
            self.summary["attempts"], self._has_begun = earlier_and_this, True
        else:
            self.begin({"ranks": ranks}, [], 0)
        return {key: self.summary.get(key, 0) for key in ("epochs", "step")}

    def add_files(self, instalment: Instalment) -> None:
        self._lease.require_held()
        try:
            file_record.append(self.folder, instalment)
        except OSError as error:
            raise RunError(
                f"Cannot write {self.folder.files}: {error.strerror}. Make room, and run the same "
                "command again."
            ) from None

    def epoch(self, record: Record) -> None:
        self._lease.require_held()
        try:
            if not self._metrics_failed:
                self.folder.append_metrics(record)
        except OSError as error:
            self._metrics_failed = True
            logger.warning(
                f"Cannot write {self.folder.metrics}: {error.strerror}. It is completed later."
            )

    def ready_for_shares(self) -> Path | None:
        """Finish the last save, and return the file whose permissions the ranks' files get."""
        self._lease.require_held()
        self._finish_last_save()
        return self._checkpoints.most_private()

    def save(self, job: Job, summary: State, wait: bool, content: Content | None = None) -> None:
        """Save a checkpoint. A failure to write is a warning, or with `wait` an error.

        `content` stands for `checkpoint_of` where all ranks have a part in that.
        """
        self._lease.require_held()
        self._finish_last_save()
        try:
            state = content() if content else checkpoint_of(job, self._settings)
            self.summary |= summary
            state["model"] |= {"code": self._kept_code(), "files_read": self._code.files_read}
            frozen = frozen_names(job.scaled.model)
            self._checkpoints.save(job.progress.step, state, frozen, self._before_publishing, wait)
            if self._metrics_failed:
                self.folder.write_metrics(job.progress.history)
                self._metrics_failed = False
        except OSError as error:
            if wait:
                raise _Unsaved(self._unsaved(error)) from None
            logger.warning(self._unsaved(error))

    def save_to_stop(self, job: Job, summary: State, content: Content | None = None) -> State:
        """Save an interrupted job, and return the summary of the step that it will resume from.

        If the disk takes no new checkpoint, the job can still come back from an earlier one.
        """
        try:
            self.save(job, summary, True, content)
        except _Unsaved as error:
            if "step" not in self._saved_summary or not self._checkpoints.paths():
                raise
            logger.warning(f"{error} The run resumes from that one.")
            self.summary = self._saved_summary | {"attempts": self.summary["attempts"]}
            return {"step": self.summary["step"]}
        return summary

    def save_model(
        self,
        job: Job,
        comparison: dict[str, object] | None,
        response: torch.Tensor | None = None,
        content: Content | None = None,
    ) -> None:
        self._lease.require_held()
        try:
            like = next(iter(self._checkpoints.paths()), None)
            with atomic.replacing(self.folder.model, like) as partial:
                described = content() if content else model_file.describe(job, self._settings)
                of_code = {"code": self._kept_code(), "files_read": self._code.files_read}
                saving.write(described | of_code | {"response": response}, partial)
            share_files.remove_unused(self.folder.path)
            if comparison:  # which has rows of the data
                write_json(self.folder.comparison, comparison, like=self.folder.model)
            else:  # an earlier one belongs to other weights
                self.folder.comparison.unlink(missing_ok=True)
        except OSError as error:
            raise RunError(
                f"Cannot write {self.folder.model}: {error.strerror}. Make room, and run the same "
                "command again."
            ) from None

    def end(self, status: str, summary: State, requeues: bool = False) -> None:
        """Write the last summary, if the folder is still this job's, and let the folder go."""
        try:
            self._finish_last_save()
            if self._has_begun and self._lease.is_held():
                if self._take_in_requeue():
                    self.summary |= summary
                    self._write_last_summary()
                    return
                self.summary |= {"status": status, **summary}
                cause = {"error": summary["error"]} if "error" in summary else {}
                self.summary["attempts"][-1] |= {"ended": status, **cause}
                self._write_last_summary()
                if requeues:
                    most = self._settings.max_requeues
                    attempts.requeue(self.summary, self._write_last_summary, most)
        except (OSError, RunError) as error:
            logger.warning(f"Cannot write {self.folder.summary}: {error}")
        finally:
            self._has_begun = False
            self._lease.release()

    @property
    def save_seconds(self) -> float | None:
        """The seconds that the latest complete checkpoint took to save."""
        return self._checkpoints.seconds

    def _with_new_attempt(self, ranks: object, step: int) -> list[attempts.Attempt]:
        found = attempts.with_new_attempt(self.summary, ranks, step)
        if self.has_cached_checksums:
            found[-1][attempts.CACHED_CHECKSUMS] = True
        return found

    def _kept_code(self) -> code_copy.Record | None:
        """Copy the files that were imported since the last call, and return the code's record."""
        record = code_copy.keep(self.folder, self._code, self._settings, self._record)
        if record is not self._record:
            self._write_identity(record)
        return record

    def _write_identity(self, record: code_copy.Record | None) -> None:
        identity = {
            k: v.stored() if isinstance(v, Hidden) else v for k, v in self._identity.items()
        }
        identity[CODE_FILES] = code_copy.digests_of(self._code)
        write_json(self.folder.identity, {"identity": identity, "code": record})
        self._record = record

    def _write_last_summary(self) -> None:
        try:
            write_json(self.folder.summary, self.summary)
        except OSError as error:
            logger.warning(f"Cannot write {self.folder.summary}: {error}")

    def _before_publishing(self) -> None:
        self._lease.require_held()
        self._take_in_requeue()
        self._write_last_summary()
        self._saved_summary = dict(self.summary)

    def _take_in_requeue(self) -> bool:
        """Adopt a requeue that a watchdog has recorded, and return whether there was one.

        The signals of that requeue may wake the rank that had stalled.
        """
        with suppress(InputError):
            recorded = read_json(self.folder.summary).get("attempts", [])
            is_this_one = recorded and len(recorded) == len(self.summary.get("attempts", ()))
            if is_this_one and recorded[-1]["ended"] == "requeued":
                self.summary |= {"status": "interrupted", "attempts": recorded}
                return True
        return False

    def _finish_last_save(self) -> None:
        try:
            self._checkpoints.wait()
        except OSError as error:
            logger.warning(self._unsaved(error))

    def _unsaved(self, error: OSError) -> str:
        kept = self._checkpoints.paths()
        return (
            f"Cannot write a checkpoint in {self.folder.checkpoints}: "
            f"{os.strerror(error.errno) if error.errno else error}. "
            + (f"The last good one, {kept[0].name}, is intact." if kept else "There is none yet.")
        )


def checkpoint_of(job: Job, settings: Settings) -> State:
    """Return the content of a checkpoint, but refuse weights that are not finite."""
    state = {"model": model_file.describe(job, settings), **job.state_dict()}
    if not _is_finite(state["model"]["weights"]):
        raise RunError(
            f"The weights are not finite after step {job.progress.step}, and are not saved. "
            "Lower lr, or set clip_grad."
        )
    return state


def require_storable(job: Job, settings: Settings) -> None:
    """Refuse, before any training, a job whose state could not be saved."""
    saving.storable(
        share_files.without_shares([model_file.describe(job, settings), job.state_dict()])
    )


def require_no_model(folder: RunFolder) -> None:
    """Refuse to start afresh in a folder that has a trained model and no checkpoint."""
    if folder.model.exists():
        raise InputError(
            f"{folder.path} holds a trained model without a checkpoint to go on from. "
            "Set another out, with init_from to start from its weights."
        )


def _is_finite(weights: State) -> bool:
    """Whether no weight is NaN or +inf. Attention masks may hold -inf on purpose."""
    parts = [values for one in weights.values() if isinstance(one, Share) for _, values in one.own]
    tensors = (
        w
        for w in (*weights.values(), *parts)
        if isinstance(w, torch.Tensor) and w.is_floating_point()
    )
    return all(w.sum().isfinite() or not (w.isnan() | w.isposinf()).any() for w in tensors)
