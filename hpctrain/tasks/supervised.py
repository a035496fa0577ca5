"""The usual task: the model maps inputs to targets, and a loss compares them."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from hpctrain.base.errors import InputError
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.models.base import traits_of
from hpctrain.models.named_outputs import NamedOutputs
from hpctrain.models.scaled import Value, Values, as_tuple, rows_of
from hpctrain.tasks.comparison import Comparison, compared
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import LabelRange, Loss, require_classes
from hpctrain.tasks.stepping import Application, Stepping, joined
from hpctrain.tasks.task import StepIndex, Task, TaskResult
from hpctrain.tasks.terms import WHOLE, pooled


class Supervised(Task):
    """Applies a loss to the model's outputs and the targets.

    The built-in losses work in scaled units, and a user's own in original ones.

    Args:
        factors: The weight of each target in the loss. If there are any, each target is a term.
        labels: The range of each target's classes, where it is known.
        frame_axes: The number of a target's leading axes that count frames.
        grid_axes: The axes of each target that run along a grid, if there is one.
    """

    maps_inputs_to_targets = True

    def __init__(
        self,
        forward: Forward,
        loss: Loss,
        factors: Mapping[str, float],
        target_names: Sequence[str],
        labels: Sequence[LabelRange | None],
        frame_axes: int,
        grid_axes: Sequence[Sequence[int]] = (),
        stepping: Stepping | None = None,
    ) -> None:
        super().__init__(forward, loss, factors, stepping)
        self._target_names, self._labels, self._frame_axes = target_names, labels, frame_axes
        self._grid_axes = grid_axes
        is_own, traits = loss.kind == "own", traits_of(forward.scaled.model)
        is_constrained = forward.scaled.constraint is not None
        self._is_one_call = type(self.stepping) is Stepping and not is_constrained
        self.draws_random_numbers = is_own or is_constrained or traits.draws_random_numbers
        self.has_plain_loss = not (factors or is_own)
        # Otherwise each call of the model is compiled by itself. A whole forecast would take long
        # to compile, and the check of class labels would cut the graph into many.
        is_one_graph = self._is_one_call and loss.kind != "classes"
        self._run = forward.compiler.wrap(self._result) if is_one_graph else self._result

    def run(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        return self._run(MicroBatch(*batch[:4]))  # Each new place would compile again.

    def _result(self, batch: MicroBatch) -> TaskResult:
        scaled, original = self.forward.scaled, None
        if self._is_one_call:  # The smallest steps take 100 us, and would feel the general way.
            output, targets = self.forward(batch.inputs), scaled.scale_targets(batch.targets)
        else:
            each = self.applied(batch, keeps_graph=scaled.model.training)
            output = joined([one.scaled() for one in each], len(batch.targets))
            targets = self.stepping.by_application(scaled.scale_targets, batch.targets)
            if scaled.constraint is not None:
                original = joined([one.original() for one in each], len(targets))
        names = self._names(len(targets))
        result = TaskResult({}, output, targets, batch.weights, names, (), batch.targets, original)
        terms = self.terms_by(self.loss, result)
        for scores, labels in zip(as_tuple(output), self._labels, strict=False):
            if labels:
                require_classes(labels, scores.shape[1])
        if not self.weighting.factors:
            named = {WHOLE: pooled(terms)}
        elif len(terms) == len(targets):
            named = dict(zip(names, terms, strict=True))
        else:
            raise InputError(
                "loss_weights makes each target a term, and the loss gives one for all of them. "
                "Return each target's losses per element, or set objective."
            )
        proportions = _proportions(targets) if terms[0].from_mean else ()
        return TaskResult(named, *result[1:5], proportions, *result[6:])

    def applied(self, batch: MicroBatch, keeps_graph: bool) -> list[Application]:
        """Apply the model as often as the batch has targets for."""
        count = self.stepping.held(batch)
        return list(self.stepping.apply(self.forward, batch.inputs, count, keeps_graph))

    def compare(self, result: TaskResult, batch: MicroBatch, true: Values) -> dict[str, Comparison]:
        if result.original_output is not None:
            return self.compare_original(result.original_output, batch, true)
        if not (outputs := self._one_for_each(result.output, true)):
            return {}
        unscaled = self.stepping.by_application(self.forward.scaled.unscale, outputs)
        return self.compare_original(unscaled, batch, true)

    def compare_original(
        self, output: Value, batch: MicroBatch, true: Values
    ) -> dict[str, Comparison]:
        """Compare each target with its output, or nothing if the outputs do not match them."""
        if not (outputs := self._one_for_each(output, true)):
            return {}
        names = self._names(len(true))
        members = zip(names, outputs, true, batch.weights, strict=True)
        found = {
            name: compared(self.loss, output, target, weights, self._frame_axes)
            for name, output, target, weights in members
        }
        if (layout := self.forward.scaled.layout) and layout.packs_fields:
            for index, name in enumerate(names):
                found[name] = found[name]._replace(images=partial(layout.images, index))
        for name, axes in zip(names, self._grid_axes, strict=False):
            found[name] = found[name]._replace(grid_axes=axes)
        for index, last in self.stepping.last_inputs(batch.inputs).items():
            found[names[index]] = found[names[index]]._replace(last_input=last.detach())
        return found

    def initialize(self, row: MicroBatch) -> None:
        """Leave out the loss and the run's precision, which the sizes do not depend on."""
        with self.evaluating():
            Forward(self.forward.scaled, self.forward.device)(row.inputs)

    def _one_for_each(self, output: Value, true: Values) -> Values:
        """Return each target's output without its graph, or nothing if they do not match."""
        outputs = as_tuple(output)[: len(true) if isinstance(output, NamedOutputs) else None]
        if len(outputs) != len(true) or not all(map(torch.is_tensor, outputs + true)):
            return ()
        scaled = zip(self.forward.scaled.target_scales, outputs, true, strict=False)
        if any(scale and output.shape != target.shape for scale, output, target in scaled):
            return ()
        return tuple(output.detach() for output in outputs)

    def _names(self, targets: int) -> Sequence[str]:
        """Return the targets' names. Arrays that were given in a tuple are numbered instead."""
        if len(self._target_names) == targets:
            return self._target_names
        return [f"target_{number}" for number in range(1, targets + 1)]


def _proportions(targets: Values) -> tuple[float, ...]:
    """Return each target's length relative to the first, which is 1 unless rows are ragged."""
    lengths = [rows_of(target) for target in targets if getattr(target, "ndim", 0)]
    return tuple(length / max(lengths[0], 1) for length in lengths)
