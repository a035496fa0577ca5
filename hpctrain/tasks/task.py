"""The declared type of a task, which makes every call of the model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.randomness import seed_place
from hpctrain.loaders.weights import Weights
from hpctrain.models.scaled import Value, Values, as_tuple
from hpctrain.models.state import evaluating
from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.metrics import Metric
from hpctrain.tasks.original_units import unscaled_output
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
    """

    terms: dict[str, Term]
    output: Value
    targets: Values
    weights: Weights
    names: Sequence[str] = ()
    proportions: tuple[float, ...] = ()
    stored_targets: Values = ()


class BatchOrigin(NamedTuple):
    """The loader that a micro-batch came from, and the numbers of its rows there."""

    loader: Loader
    rows: range


class ModelOutputs(NamedTuple):
    """The outputs of one application of the model, in original units.

    Attributes:
        names: The outputs' names, if the model returns a named tuple.
    """

    outputs: tuple[Tensor, ...]
    names: tuple[str, ...] = ()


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
        applications: How often `predict` applies the model to each batch.
        metrics: The task's own metrics, which are reported besides the usual ones.
        criterion: The user's loss or objective, if it is a module with parameters or a state.
    """

    maps_inputs_to_targets = False
    draws_random_numbers = True
    has_plain_loss = False
    applications = 1
    metrics: Sequence[Metric[Any]] = ()

    def __init__(self, forward: Forward, loss: Loss, factors: Mapping[str, float]) -> None:
        self.forward, self.loss = forward, loss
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
            _require_rows(as_tuple(output), batch, origin.loader.is_ragged)
            unscaled = self.forward.scaled.predictions(as_tuple(output), self.model_inputs(batch))
            return ModelOutputs(unscaled, getattr(output, "_fields", ()))

        return (apply_model(application) for application in range(self.applications))

    def terms_by(
        self, loss: Loss, output: Value, targets: Values, weights: Weights, stored_targets: Values
    ) -> list[Term]:
        """Apply a loss to the members of a `TaskResult`. A user's own gets original units."""
        scaled = self.forward.scaled
        if loss.kind == "own" and stored_targets and not scaled.has_former_scoring:
            output = unscaled_output(output, scaled.target_scales, stored_targets)
            targets = stored_targets
        return loss.terms(output, targets, weights)

    def initialize(self, row: MicroBatch) -> None:
        """Call the model once on the CPU, so that its lazy layers learn their sizes."""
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
        return self.forward.rows_at_once() or in_training

    def own_code(self) -> list[object]:
        """Return the user's functions and objects, whose state a callback may change."""
        return [self.loss.function]

    def model_inputs(self, batch: MicroBatch) -> Values:
        """Return the inputs that the model takes of a batch, as far as `run` has shown them."""
        return batch.inputs

    def _outputs(self, batch: MicroBatch, origin: BatchOrigin) -> Iterator[Value]:
        """Return the model's output for each application, in scaled units and computed lazily."""
        return map(self.forward, [batch.inputs])


def _require_rows(outputs: Values, batch: MicroBatch, is_ragged: bool) -> None:
    lengths = {(batch.rows,)}
    message = "To predict, the model must return tensors with a row for each input row"
    if is_ragged:
        lengths |= {values.shape[:1] for values in batch.inputs}
        message += ", or for each element of a concatenated input"
    if not all(torch.is_tensor(output) and output.shape[:1] in lengths for output in outputs):
        raise InputError(f"{message}.")
