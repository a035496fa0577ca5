"""The task of a forecast, which wraps the task of one application of the model."""

from collections.abc import Callable, Iterator, Mapping

import torch

from hpctrain.grids.error_by_lead import BY_LEAD_METRICS
from hpctrain.grids.layout import Layout
from hpctrain.grids.stepping import Forcings, Stepping
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.weights import spread
from hpctrain.models.scaled import Value, Values
from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.supervised import Supervised
from hpctrain.tasks.task import BatchOrigin, StepIndex, Task, TaskResult


class Rollout(Task):
    """Applies the model repeatedly, and lets the wrapped task score the joined outputs.

    `run` applies the model as often as a batch has targets for, and `predict` `applications` times.

    Args:
        longer_by: How many times as long the windows of validation are as those of training.
    """

    maps_inputs_to_targets = True
    metrics = BY_LEAD_METRICS

    def __init__(
        self, task: Supervised, stepping: Stepping, applications: int, longer_by: float = 1
    ) -> None:
        super().__init__(task.forward, task.loss, task.weighting.factors)
        self._task, self._stepping, self._longer_by = task, stepping, longer_by
        self.applications = applications
        self.draws_random_numbers = task.draws_random_numbers
        self.has_plain_loss = task.has_plain_loss

    def run(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        stepping = self._stepping
        if (count := batch.targets[0].shape[1] // stepping.frames_out) <= 1:
            return self._task.run(batch, moment)
        each = stepping.roll(self.forward, batch.inputs, stepping.forcings_in(batch.inputs), count)
        outputs = tuple(torch.cat(frames, 1) for frames in zip(*each, strict=True))
        targets = self._by_application(self.forward.scaled.scale_targets, batch.targets)
        return self._task.score(outputs[0] if len(outputs) == 1 else outputs, targets, batch)

    def compare(self, result: TaskResult, batch: MicroBatch, true: Values) -> dict[str, Comparison]:
        """Add each fed target's last input frame, which is the forecast of persistence."""
        found = self._task.compare_unscaled(self._unscaled, result, batch, true)
        if found:
            for index, target in self._stepping.fed.items():
                name = result.names[target]
                found[name] = found[name]._replace(last_input=batch.inputs[index][:, -1:].cpu())
        return found

    def initialize(self, row: MicroBatch) -> None:
        self._task.initialize(row)

    def rows_at_once(self, in_training: int) -> int:
        return max(1, int(self._task.rows_at_once(in_training) / max(1, self._longer_by)))

    def model_inputs(self, batch: MicroBatch) -> Values:
        return self._stepping.first_inputs(batch.inputs)

    def _outputs(self, batch: MicroBatch, origin: BatchOrigin) -> Iterator[Value]:
        if self.applications == 1:
            return super()._outputs(batch, origin)
        forcings = self._stepping.forcings_to_predict(batch, origin, self.applications)
        return self._while_forced(batch.inputs, forcings)

    def _while_forced(self, inputs: Values, forcings: Forcings) -> Iterator[Values]:
        """Yield the outputs of a rollout, missing in each row once a forcing has an empty frame."""
        layout, lost = self.forward.scaled.layout, None

        def checked(at: int) -> Mapping[int, torch.Tensor]:
            nonlocal lost
            given = forcings(at)
            if given and isinstance(layout, Layout):
                now = tuple(given.get(index, values) for index, values in enumerate(inputs))
                lacking = layout.lacking_rows(now)
                lost = lacking if lost is None else lost | lacking
            return given

        for outputs in self._stepping.roll(self.forward, inputs, checked, self.applications):
            if lost is not None and lost.any():
                outputs = tuple(v.masked_fill(spread(lost, v.shape), torch.nan) for v in outputs)
            yield outputs

    def _unscaled(self, outputs: Values) -> Values:
        if not any(self.forward.scaled.target_scales):
            return outputs
        return self._by_application(self.forward.scaled.unscale, outputs)

    def _by_application(self, change: Callable[[Values], Values], members: Values) -> Values:
        """Apply `change` to each application's frames, since a scale has the shape of just one."""
        folded = tuple(values.unflatten(1, (-1, self._stepping.frames_out)) for values in members)
        return tuple(values.flatten(1, 2) for values in change(folded))
