"""A forecast: the model is applied again and again, and its outputs become its next inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.grids.error_by_lead import ErrorByLead
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.weights import per_row
from hpctrain.models.scaled import Value, Values, as_tuple
from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.supervised import Supervised
from hpctrain.tasks.task import TaskResult

# Gives the steps of the forcings for the application that starts so many steps into a window.
Forcings = Callable[[int], Mapping[int, Tensor]]


class Stepping(NamedTuple):
    """How one application leads to the next. Inputs that are in neither group are constants.

    Attributes:
        fed: For each input that is a target too, that target.
        forced: The inputs that are read from the data at each step.
    """

    steps_in: int
    steps_out: int
    fed: Mapping[int, int]
    forced: Sequence[int]

    def forcings_in(self, inputs: Values) -> Forcings:
        """From inputs that hold all their steps."""
        return lambda at: {n: inputs[n][:, at : at + self.steps_in] for n in self.forced}

    def first_inputs(self, inputs: Values) -> Values:
        first = self.forcings_in(inputs)(0)
        return tuple(first.get(index, values) for index, values in enumerate(inputs))

    def roll(
        self, forward: Forward, inputs: Values, forcings: Forcings, count: int
    ) -> Iterator[Values]:
        """Each application's outputs, in scaled units."""
        now = list(inputs)
        for number in range(count):
            for index, values in forcings(number * self.steps_out).items():
                now[index] = values
            outputs = as_tuple(forward(tuple(now)))
            self._require_feedable(outputs, now)
            if not forward.scaled.model.training:  # or the graph would grow with every step
                outputs = tuple(output.detach() for output in outputs)
            yield outputs
            if number + 1 < count:
                fields = forward.scaled.unscale(outputs)
                for index, target in self.fed.items():
                    now[index] = _advanced(now[index], fields[target], forward.scaled.packs_fields)

    def _require_feedable(self, outputs: Values, inputs: Sequence[Tensor]) -> None:
        for index, target in self.fed.items():
            wanted = (len(inputs[index]), self.steps_out, *inputs[index].shape[2:])
            found = getattr(outputs[target], "shape", ()) if target < len(outputs) else ()
            if found != wanted:
                raise InputError(
                    f"To be fed back, the model's output {target + 1} must have the shape "
                    f"{per_row(wanted)}, and it has {per_row(found)}."
                )


class Rollout(Supervised):
    """Applies the model as often as a batch has targets for.

    Args:
        longer_by: How many times as long the windows of validation are as those of training.
    """

    metrics = (
        ErrorByLead("rmse_by_lead", of_persistence=False),
        ErrorByLead("persistence_by_lead", of_persistence=True),
    )

    def __init__(self, stepping: Stepping, longer_by: float, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stepping, self._longer_by = stepping, longer_by

    def compare(self, result: TaskResult, batch: MicroBatch, true: Values) -> dict[str, Comparison]:
        found = super().compare(result, batch, true)
        for index, target in self._stepping.fed.items() if found else ():
            name = result.names[target]
            found[name] = found[name]._replace(last_input=batch.inputs[index][:, -1:].cpu())
        return found

    def rows_at_once(self, in_training: int) -> int:
        return max(1, int(super().rows_at_once(in_training) / max(1, self._longer_by)))

    def model_inputs(self, batch: MicroBatch) -> Values:
        return self._stepping.first_inputs(batch.inputs)

    def _output_and_targets(self, batch: MicroBatch) -> tuple[Value, Values]:
        stepping = self._stepping
        if (count := batch.targets[0].shape[1] // stepping.steps_out) <= 1:
            return super()._output_and_targets(batch)
        each = stepping.roll(self.forward, batch.inputs, stepping.forcings_in(batch.inputs), count)
        outputs = tuple(torch.cat(steps, 1) for steps in zip(*each, strict=True))
        targets = self._by_application(self.forward.scaled.scale_targets, batch.targets)
        return outputs[0] if len(outputs) == 1 else outputs, targets

    def _unscaled(self, outputs: Values) -> Values:
        if not any(self.forward.scaled.target_scales):
            return outputs
        return self._by_application(super()._unscaled, outputs)

    def _by_application(self, change: Callable[[Values], Values], members: Values) -> Values:
        """A scale has the steps of one application."""
        folded = tuple(values.unflatten(1, (-1, self._stepping.steps_out)) for values in members)
        return tuple(values.flatten(1, 2) for values in change(folded))


def _advanced(steps: Tensor, following: Tensor, keeps_gaps: bool) -> Tensor:
    """What was missing throughout, such as land, stays missing: no loss has shaped it."""
    if steps.is_floating_point():
        following = following.to(steps.dtype)
    if keeps_gaps:
        following = following.masked_fill(steps.isnan().all(1, keepdim=True), torch.nan)
    return torch.cat([steps.to(following.dtype), following], 1)[:, -steps.shape[1] :]
