"""What training and validation both ask of a micro-batch. A task calls no collective."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import nn

from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.weights import Weights
from hpctrain.models.scaled import Value, Values
from hpctrain.models.state import evaluating
from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.metrics import Metric
from hpctrain.tasks.terms import Term, Weighting


class StepIndex(NamedTuple):
    """The epoch and step under way, from 1. In validation, those that have just ended."""

    epoch: int
    step: int


class TaskResult(NamedTuple):
    """The terms of the loss, and the outputs and targets that they compare, in the loss's units.

    Attributes:
        names: Of those targets.
        proportions: Of the targets' lengths, if one term stands for a mean over each of them.
    """

    terms: dict[str, Term]
    output: Value
    targets: Values
    weights: Weights
    names: Sequence[str] = ()
    proportions: tuple[float, ...] = ()


class Task(ABC):
    """A model together with what it is trained for.

    Attributes:
        draws_random_numbers: Whether it may, so that the global generators must be seeded.
        has_plain_loss: Whether it surely gives one term without a name, over counted elements.
        metrics: Those that it has besides the usual ones, wherever they apply.
        criterion: What may have parameters and a state besides the model.
    """

    draws_random_numbers = True
    has_plain_loss = False
    metrics: Sequence[Metric[Any]] = ()

    def __init__(self, forward: Forward, loss: Loss, factors: Mapping[str, float]) -> None:
        self.forward, self.loss = forward, loss
        self.weighting = Weighting(loss.is_mean, factors)
        self.criterion: nn.Module | None = loss.module

    @abstractmethod
    def run(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        """Call the model, and work out the terms."""

    @abstractmethod
    def compare(self, result: TaskResult, batch: MicroBatch, true: Values) -> dict[str, Comparison]:
        """By name. `true` has the batch's targets as they were before any rounding."""

    @property
    def modules(self) -> nn.Module:
        """The model and the criterion, as one."""
        criterion = [] if self.criterion is None else [self.criterion]
        return nn.ModuleList([self.forward.scaled.model, *criterion])

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        criterion = nullcontext() if self.criterion is None else evaluating(self.criterion)
        with self.forward.evaluating(), criterion:
            yield

    def rows_at_once(self, in_training: int) -> int:
        """How many go through the model together outside training."""
        return self.forward.rows_at_once() or in_training

    def own_code(self) -> list[object]:
        """The user's functions and objects that it calls, whose state a callback may change."""
        return [self.loss.function]

    def model_inputs(self, batch: MicroBatch) -> Values:
        """After a `run`, what `predict` would give the model, if that is known."""
        return batch.inputs
