"""The observers of a job on rank 0: the console and the user's callbacks."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from hpctrain.base.errors import InputError
from hpctrain.callbacks import TensorBoard, write_other_scores
from hpctrain.report.console import EpochLines, TimeLeft
from hpctrain.runs.folder import strict
from hpctrain.settings.run_spec import Callback, RunSpec
from hpctrain.train.job import Job, Observer
from hpctrain.train.progress import Progress, Record

_ARGUMENTS = {
    "step_callbacks": ("train_loss", "learning_rate", "gradient_norm"),
    "epoch_callbacks": ("epoch", "train_loss", "test_loss", "learning_rate", "model", "data"),
    "train_callbacks": ("epoch", "best_epoch", "best_loss", "max_epochs_reached", "history"),
}


class _OnlyAShare:
    """What a callback gets in place of a sharded model, which one rank alone cannot use."""

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "A callback uses the model, but runs only on rank 0, which holds only a share of it. "
            "Use metrics to score the model, and after_update to change it."
        )

    def __getattr__(self, name: str) -> NoReturn:
        self()


class _Callbacks(Observer):
    def __init__(
        self, job: Job, steps: Sequence[Callback], epochs: Sequence[Callback], every: int
    ) -> None:
        self._job, self._steps, self._epochs, self._every = job, steps, epochs, every
        self.watches_steps = bool(steps)

    def step(self, progress: Progress, loss: float, lr: float, gradient_norm: float) -> None:
        if progress.pass_step % self._every == 0:
            for callback in self._steps:
                try:
                    callback(loss, lr, gradient_norm)
                except StopIteration:
                    progress.is_last_epoch = True

    def epoch(self, record: Record) -> None:
        job, loader = self._job, self._job.valid or self._job.train
        numbers = {
            "epoch": record["epoch"],
            "train_loss": record["train_loss"],
            "test_loss": record["valid_loss"],
            "learning_rate": record["lr"],
        }
        model = _OnlyAShare() if job.parallel.divides_model else job.scaled.plain
        for callback in self._epochs:
            batches = loader.sample(
                None if job.valid else job.max_n, loader.batching.size, whole=True
            )
            data = (batch.as_batch() for batch in batches)
            with job.task.forward.evaluating():
                try:
                    _call(callback, numbers | {"model": model, "data": data}, record)
                except StopIteration:
                    job.progress.is_last_epoch = True
            if isinstance(callback, TensorBoard):
                write_other_scores(callback, record)


def require_fitting_callbacks(spec: RunSpec) -> None:
    """Refuse a callback that cannot take its arguments now, and not after hours of training."""
    for keyword, names in _ARGUMENTS.items():
        for callback in getattr(spec, keyword):
            try:
                signature = inspect.signature(callback, follow_wrapped=False)
            except (TypeError, ValueError):
                continue
            is_of_epochs = keyword == "epoch_callbacks"
            if is_of_epochs and _parameters_with_metrics(callback):
                continue
            try:
                signature.bind(*names)
            except TypeError:
                name = getattr(callback, "__name__", type(callback).__name__)
                other = ", or have a parameter metrics" if is_of_epochs else ""
                raise InputError(
                    f"{name}{signature} is among {keyword}, which must take "
                    f"({', '.join(names)}){other}."
                ) from None


def _parameters_with_metrics(callback: Callback) -> Mapping[str, inspect.Parameter]:
    """Return all parameters of a callback that asks for `metrics`, and none of any other."""
    try:
        parameters = inspect.signature(callback).parameters
    except (TypeError, ValueError):  # Compiled functions may have no signature.
        return {}
    asked = parameters.get("metrics")
    # Another default is a value that the user has bound, as with functools.partial.
    return parameters if asked and (asked.default is None or asked.default is asked.empty) else {}


def _call(callback: Callback, usual: Mapping[str, object], record: Record) -> None:
    """Call an epoch callback with the usual arguments, or with those that it asks for.

    A callback with a parameter `metrics` may leave out any others. Each of its parameters gets the
    argument of its name, or else that of its place.
    """
    values = list(usual.values())
    if not (parameters := _parameters_with_metrics(callback)):
        callback(*values)
        return
    named = {**usual, "metrics": strict(record)}
    arguments, keywords = [], {}
    for place, (name, parameter) in enumerate(parameters.items()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments += values[place:]
        elif parameter.kind is parameter.VAR_KEYWORD:
            continue
        elif parameter.kind is parameter.KEYWORD_ONLY:
            if name in named:
                keywords[name] = named[name]
        elif name in named:
            arguments.append(named[name])
        elif parameter.default is not parameter.empty:
            arguments.append(parameter.default)
        else:
            arguments += values[place : place + 1]
    callback(*arguments, **keywords)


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
            with suppress(StopIteration):  # The run has ended already.
                callback(len(progress.history), *best, reason == "epochs", progress.columns())


def _closing(things: Sequence[object]) -> ExitStack:
    stack = ExitStack()
    for thing in {id(thing): thing for thing in things}.values():
        if callable(close := getattr(thing, "close", None)):
            stack.callback(close)
    return stack
