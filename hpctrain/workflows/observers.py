"""The observers of a job on rank 0: the console and the user's callbacks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hpctrain.callbacks import TensorBoard, write_other_scores
from hpctrain.report.console import EpochLines, TimeLeft
from hpctrain.settings.run_spec import Callback, RunSpec
from hpctrain.train.job import Job, Observer
from hpctrain.train.progress import Progress, Record


class _Callbacks(Observer):
    def __init__(
        self, job: Job, steps: Sequence[Callback], epochs: Sequence[Callback], every: int
    ) -> None:
        self._job, self._steps, self._epochs, self._every = job, steps, epochs, every
        self.watches_steps = bool(steps)

    def step(self, progress: Progress, loss: float, lr: float, gradient_norm: float) -> None:
        if progress.pass_step % self._every == 0:
            for callback in self._steps:
                callback(loss, lr, gradient_norm)

    def epoch(self, record: Record) -> None:
        job, loader = self._job, self._job.valid or self._job.train
        numbers = [record[name] for name in ("epoch", "train_loss", "valid_loss", "lr")]
        for callback in self._epochs:
            batches = loader.sample(
                None if job.valid else job.max_n, loader.batching.size, whole=True
            )
            with job.task.forward.evaluating():
                callback(*numbers, job.scaled.plain, (batch.as_batch() for batch in batches))
            if isinstance(callback, TensorBoard):
                write_other_scores(callback, record)


@contextmanager
def observing(job: Job, spec: RunSpec) -> Iterator[list[Observer]]:
    """Yield a job's observers, and close them however the block ends, the train callbacks last."""
    if job.group.rank:
        yield []
        return
    settings, epoch_callbacks = spec.settings, list(spec.epoch_callbacks)
    if settings.tensorboard:
        epoch_callbacks.append(TensorBoard(Path(settings.out or "") / "tensorboard"))
    observers: list[Observer] = []
    if settings.print_loss and settings.print_epoch_loss:
        observers.append(EpochLines(settings.print_epoch_loss))
    if settings.show_progress:
        observers.append(TimeLeft(job, settings.epochs))
    observers.append(_Callbacks(job, spec.step_callbacks, epoch_callbacks, settings.cb_freq))
    with _closing(spec.train_callbacks):
        with _closing([*observers, *spec.step_callbacks, *epoch_callbacks]):
            yield observers
        progress, reason = job.progress, job.stopping.reached(job.progress)
        if not reason:  # the run is not over
            return
        for callback in spec.train_callbacks:
            best = progress.best_epoch, progress.best_loss
            callback(len(progress.history), *best, reason == "epochs", progress.columns())


def _closing(things: Sequence[object]) -> ExitStack:
    stack = ExitStack()
    for thing in {id(thing): thing for thing in things}.values():
        if callable(close := getattr(thing, "close", None)):
            stack.callback(close)
    return stack
