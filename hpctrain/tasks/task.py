"""The declared type of a task, which makes every call of the model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.randomness import seed_place
from hpctrain.loaders.weights import Weights
from hpctrain.models.named_outputs import NamedOutputs, tensors_of
from hpctrain.models.scaled import Value, Values
from hpctrain.models.state import evaluating
from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.metrics import Metric
from hpctrain.tasks.original_units import unscaled_output
from hpctrain.tasks.stepping import BatchOrigin, Stepping
from hpctrain.tasks.terms import Term, Weighting


class StepIndex(NamedTuple):
    """The current epoch and step, counted from 1. Validation gets the ones that have just ended."""

    epoch: int
    step: int


class TaskResult(NamedTuple):
    """The terms of the loss, and the outputs and targets that they compare.

    Attributes:
        names: The names of the targets.
        proportions: Each target's length relative to the first. They are given only if a single
            term stands for a mean over each target.
        stored_targets: The targets in original units, if `output` and `targets` are scaled.
        original_output: The output in original units, where the task has it at hand. Undoing the
            scaling would round away what a constraint has made exact.
    """

    terms: dict[str, Term]
    output: Value
    targets: Values
    weights: Weights
    names: Sequence[str] = ()
    proportions: tuple[float, ...] = ()
    stored_targets: Values = ()
    original_output: Value = None


class ModelOutputs(NamedTuple):
    """The outputs of one application of the model, in original units.

    Attributes:
        names: The outputs' names, if the model returns them with names.
        by_name: Whether they came in a mapping or a dataclass, whose order says nothing.
    """

    outputs: tuple[Tensor, ...]
    names: tuple[str, ...] = ()
    by_name: bool = False


class Task(ABC):
    """A model together with what it is trained for.

    Training calls `run`, validation calls `run` and `compare`, and predicting calls `predict`.
    Every task keeps this contract:

    - It works on one micro-batch, leaves that unchanged, and calls no collective.
    - The terms of `run` add up. The totals and weights of the parts of a batch sum to those of the
      whole batch, and so do the gradients of the totals.
    - `compare` and `predict` give original units, whichever units the loss is in.
    - `predict` needs no targets, and leaves the model's weights, buffers and mode as they were.

    Attributes:
        maps_inputs_to_targets: Whether the model takes a batch's inputs and gives its targets, so
            that the data's shapes can be checked against the model before any call.
        draws_random_numbers: Whether `run` may draw, so that the global generators must be seeded.
        has_plain_loss: Whether `run` surely gives one unnamed term, over counted elements.
        stepping: How one application of the model leads to the next.
        metrics: The task's own metrics, which are reported besides the usual ones.
        criterion: The user's loss or objective, if it is a module with parameters or a state.
    """

    maps_inputs_to_targets = False
    draws_random_numbers = True
    has_plain_loss = False

    def __init__(
        self,
        forward: Forward,
        loss: Loss,
        factors: Mapping[str, float],
        stepping: Stepping | None = None,
    ) -> None:
        self.forward, self.loss, self.stepping = forward, loss, stepping or Stepping()
        self.metrics: Sequence[Metric[Any]] = self.stepping.metrics
        self.weighting = Weighting(loss.is_mean, factors)
        self.criterion: nn.Module | None = loss.module

    @abstractmethod
    def run(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        """Call the model, and compute the terms of the loss."""

    @abstractmethod
    def compare(self, result: TaskResult, batch: MicroBatch, true: Values) -> dict[str, Comparison]:
        """Pair the outputs of `run` with their targets, by name, for metrics and plots.

        `true` holds the batch's targets as they were before they were rounded to the model's type.
        """

    def compare_predictions(
        self, result: TaskResult, batch: MicroBatch, true: Values
    ) -> dict[str, Comparison]:
        """Pair what `predict` would give with the targets, where `compare` pairs something else.

        The task's own metrics, and those of an ensemble, score these.
        """
        return {}

    @property
    def applications(self) -> int:
        """How often `predict` applies the model to each batch."""
        return self.stepping.applications

    def predict(
        self, batch: MicroBatch, origin: BatchOrigin, seed: int | None = None, member: int = 0
    ) -> Iterator[ModelOutputs]:
        """Return the predictions of each application, which are computed as they are asked for.

        With a `seed`, the model's random draws follow from it, the batch's first row and `member`.
        """
        outputs = self._outputs(batch, origin)

        def apply_model(application: int) -> ModelOutputs:
            if seed is not None:
                seed_place(seed, "prediction", origin.rows.start, member, application)
            with self.forward.evaluating():
                output = next(outputs)
            _require_rows(tensors_of(output)[0], batch, origin.loader.is_ragged)
            output = self.forward.scaled.with_missing(output, self.model_inputs(batch))
            return ModelOutputs(*tensors_of(output), isinstance(output, NamedOutputs))

        return (apply_model(application) for application in range(self.applications))

    def terms_by(self, loss: Loss, result: TaskResult) -> list[Term]:
        """Apply a loss to a result's output and targets. A user's own gets original units."""
        scaled, output, targets = self.forward.scaled, result.output, result.targets
        if loss.kind == "own" and result.stored_targets and not scaled.has_former_scoring:
            output, targets = result.original_output, result.stored_targets
            if output is None:
                output = unscaled_output(result.output, scaled.target_scales, targets)
        return loss.terms(output, targets, result.weights)

    def initialize(self, row: MicroBatch) -> None:
        """Call the model once, so that its lazy layers learn their sizes."""
        with self.evaluating():
            self.run(row, StepIndex(1, 1))

    @property
    def modules(self) -> nn.Module:
        """The model and the criterion, as one module."""
        criterion = [] if self.criterion is None else [self.criterion]
        return nn.ModuleList([self.forward.scaled.model, *criterion])

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the model and the criterion into evaluation mode, and back afterwards."""
        criterion = nullcontext() if self.criterion is None else evaluating(self.criterion)
        with self.forward.evaluating(), criterion:
            yield

    def rows_at_once(self, in_training: int) -> int:
        """Return how many rows go through the model together in validation."""
        rows = self.forward.rows_at_once() or in_training
        return max(1, int(rows / max(1, self.stepping.longer_by)))

    def own_code(self) -> list[object]:
        """Return the user's functions and objects, whose state a callback may change."""
        return [self.loss.function, *filter(None, [self.forward.scaled.constraint])]

    def model_inputs(self, batch: MicroBatch) -> Values:
        """Return the inputs that the model takes of a batch, as far as `run` has shown them."""
        return self.stepping.first_inputs(batch.inputs)

    def _outputs(self, batch: MicroBatch, origin: BatchOrigin) -> Iterator[Value]:
        """Return the model's output for each application, in original units and lazily."""
        return self.stepping.predict(self.forward, batch, origin)


def _require_rows(outputs: Values, batch: MicroBatch, is_ragged: bool) -> None:
    lengths = {(batch.rows,)}
    message = "To predict, the model must return tensors with a row for each input row"
    if is_ragged:
        lengths |= {values.shape[:1] for values in batch.inputs}
        message += ", or for each element of a concatenated input"
    if not outputs or not all(torch.is_tensor(v) and v.shape[:1] in lengths for v in outputs):
        raise InputError(f"{message}.")
