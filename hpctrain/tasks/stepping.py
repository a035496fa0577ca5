"""The declared type for how one application of the model leads to the next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.models.named_outputs import NamedOutputs, like
from hpctrain.models.scaled import ScaledModel, Value, Values, as_tuple
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.metrics import Metric


class BatchOrigin(NamedTuple):
    """The loader that a micro-batch came from, and the numbers of its rows there."""

    loader: Loader
    rows: range


class Application:
    """The output of one call of the model after the constraint, in either kind of units."""

    def __init__(self, scaled: ScaledModel, output: Value, inputs: Values) -> None:
        self._scaled, self._output, self._inputs = scaled, output, inputs
        self._original: Value = None

    def original(self) -> Value:
        if self._original is None:
            self._original = self._scaled.in_original_units(self._output, self._inputs)
        return self._original

    def scaled(self) -> Value:
        if self._scaled.constraint is None:
            return self._output
        return like(self._output, self._scaled.scale_targets(as_tuple(self.original())))


class Stepping:
    """Applies the model to a batch. This one does so once, and a forecast's again and again.

    The built-in loss, an objective, validation and predictions all go through it.

    Attributes:
        applications: How often the model is applied to a batch of training, or to predict.
        longer_by: How many times as long the rows of validation are as those of training.
        metrics: The metrics that tell the applications apart.
    """

    applications = 1
    longer_by = 1.0
    metrics: Sequence[Metric[Any]] = ()

    def held(self, batch: MicroBatch) -> int:
        """Return for how many applications the batch has targets."""
        return 1

    def cut(self, batch: MicroBatch, count: int) -> MicroBatch:
        """Return the part of the batch that belongs to its first `count` applications."""
        return batch

    def first_inputs(self, inputs: Values) -> Values:
        """Return the inputs of the first application."""
        return inputs

    def apply(
        self, forward: Forward, inputs: Values, count: int, keeps_graph: bool = True
    ) -> Iterator[Application]:
        """Yield the first `count` applications, each computed when it is asked for."""
        yield Application(forward.scaled, forward(inputs), inputs)

    def predict(self, forward: Forward, batch: MicroBatch, origin: BatchOrigin) -> Iterator[Value]:
        """Return the output of each application in original units, for a batch without targets."""
        return (one.original() for one in self.apply(forward, batch.inputs, 1))

    def by_application(self, change: Callable[[Values], Values], members: Values) -> Values:
        """Apply `change`, such as a scaling, to each application's part of joined targets."""
        return change(members)

    def last_inputs(self, inputs: Values) -> Mapping[int, Tensor]:
        """Return, by its position, the last known value of each target that is an input too."""
        return {}


def joined(outputs: Sequence[Value], targets: int) -> Value:
    """Join the outputs of several applications along their frames.

    Entries of the module's beyond the targets have no frames, and are those of the last one.
    """
    if len(outputs) == 1:
        return outputs[0]
    each = list(zip(*map(as_tuple, outputs), strict=True))
    has_names = isinstance(outputs[0], NamedOutputs)
    values = [
        parts[-1] if parts[0] is None or (has_names and n >= targets) else torch.cat(parts, 1)
        for n, parts in enumerate(each)
    ]
    return like(outputs[0], values)
