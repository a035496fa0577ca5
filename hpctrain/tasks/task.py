"""What training and validation both ask of a micro-batch. A task calls no collective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.weights import Weights, spread
from hpctrain.models.base import BuiltinModel
from hpctrain.models.scaled import Member, Members, as_tuple
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import LabelRange, Loss, Term, labels_for, require_classes
from hpctrain.tasks.metrics import Comparison


class Shortcut(NamedTuple):
    """A task's way around autograd.

    Attributes:
        run: Writes a micro-batch's gradients, and gives the sums of its loss and of its weights.
            None leaves that micro-batch to autograd.
        is_current: Whether the model is still as it was when this was made.
    """

    run: Callable[[MicroBatch], tuple[float, float] | None]
    is_current: Callable[[], bool]


class TaskResult(NamedTuple):
    """The named terms of the loss, and what they compare, in the model's scaled units."""

    terms: dict[str, Term]
    output: Member
    targets: Members
    weights: Weights


class Task(ABC):
    """A model together with what it is trained for."""

    def __init__(self, forward: Forward, loss: Loss) -> None:
        self.forward, self.loss = forward, loss

    @abstractmethod
    def run(self, batch: MicroBatch) -> TaskResult:
        """Call the model, and work out the loss."""

    @abstractmethod
    def compare(self, result: TaskResult, batch: MicroBatch) -> dict[str, Comparison]:
        """What metrics and plots are made from, by name and in original units."""

    def shortcut(self, gradients: Mapping[Tensor, Tensor]) -> Shortcut | None:
        """A faster way than `run` and autograd, if there is one, to fill these gradients."""
        return None


class Supervised(Task):
    """The model maps inputs to targets. `labels` has each target's classes, where known."""

    def __init__(
        self,
        forward: Forward,
        loss: Loss,
        target_names: Sequence[str] = (),
        labels: Sequence[LabelRange | None] = (),
    ) -> None:
        super().__init__(forward, loss)
        self._target_names, self._labels = target_names, labels

    def run(self, batch: MicroBatch) -> TaskResult:
        output = self.forward(batch.inputs)
        targets = self.forward.scaled.scale_targets(batch.targets)
        terms = self.loss.terms(output, targets, batch.weights)
        for scores, labels in zip(as_tuple(output), self._labels, strict=False):
            if labels:
                require_classes(labels, scores.shape[1])
        named = {self._name(index): term for index, term in enumerate(terms)}
        return TaskResult(named, output, targets, batch.weights)

    def compare(self, result: TaskResult, batch: MicroBatch) -> dict[str, Comparison]:
        """One for each target, or none at all if the outputs are not the targets'."""
        outputs, targets = as_tuple(result.output), batch.targets
        if len(outputs) != len(targets) or not all(map(torch.is_tensor, outputs + targets)):
            return {}
        unscaled = self.forward.scaled.unscale(tuple(output.detach() for output in outputs))
        found = {}
        for index, (predicted, true) in enumerate(zip(unscaled, targets, strict=True)):
            if self.loss.kind != "classes" and predicted.shape != true.shape:
                return {}
            found[self._name(index)] = self._comparison(predicted, true, batch.weights[index])
        return found

    def shortcut(self, gradients: Mapping[Tensor, Tensor]) -> Shortcut | None:
        scaled, is_plain = (
            self.forward.scaled,
            self.loss.name == "mse" and not self.forward.precision,
        )
        if not (is_plain and isinstance(scaled.model, BuiltinModel)):
            return None
        if not (backward := scaled.model.fast_backward(gradients)):
            return None

        def differentiate(batch: MicroBatch) -> tuple[float, float] | None:
            if batch.weights[0] is not None:
                return None
            (target,) = scaled.scale_targets(batch.targets)
            return backward.run(scaled.scale_inputs(batch.inputs), target), target.numel()

        return Shortcut(differentiate, backward.is_current)

    def _name(self, index: int) -> str:
        names = self._target_names
        return names[index] if index < len(names) else f"target {index + 1}"

    def _comparison(self, predicted: Tensor, true: Tensor, weights: Tensor | None) -> Comparison:
        loss = self.loss
        if loss.kind == "classes":
            true = labels_for(predicted, true, loss.ignored_label)
            if true.is_floating_point():  # probabilities
                true = true.argmax(1)
            predicted, counted = predicted.argmax(1), true != loss.ignored_label
        else:
            if loss.kind == "binary":
                predicted, true = (predicted > loss.threshold).long(), (true > 0.5).long()
            counted = torch.ones_like(true, dtype=torch.bool)
        if weights is not None:
            counted = counted * spread(weights, true.shape)
        return Comparison(predicted.cpu(), true.cpu(), counted.cpu().double(), loss.classifies)
