"""The task of a DeepChem model: its own batch preparation and loss."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.integrations.deepchem.model import DatasetArrays, DeepChemModel
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.models.named_outputs import as_returned
from hpctrain.models.scaled import Value, Values
from hpctrain.tasks.comparison import Comparison, of_classes, of_values
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.stepping import BatchOrigin
from hpctrain.tasks.task import StepIndex, Task, TaskResult
from hpctrain.tasks.terms import WHOLE, Term


class DeepChemTask(Task):
    """Trains with DeepChem's loss, which is a mean over rows plus any penalty.

    The term is that loss times the rows, so that micro-batches add up.
    """

    def __init__(self, forward: Forward, loss: Loss, model: DeepChemModel) -> None:
        super().__init__(forward, loss, {})
        self._model = model

    def run(self, batch: MicroBatch, moment: StepIndex) -> TaskResult:
        model, prediction = self._model, None
        prepared = model.prepare(_as_rows(batch), self.forward.device)
        if (loss := model.loss_without_outputs(prepared)) is None:
            output = as_returned(self.forward((prepared.inputs,)))
            loss = model.loss(output, prepared, batch.rows)
            prediction = model.prediction(output, batch.rows)
        return TaskResult({WHOLE: Term(loss * batch.rows, batch.rows)}, prediction, (), ())

    def compare(self, result: TaskResult, batch: MicroBatch, true: Values) -> dict[str, Comparison]:
        """Compare the prediction if it has a value, or a score for each class, for each label."""
        rows, prediction = _as_rows(batch._replace(targets=true)), result.output
        if not isinstance(prediction, Tensor) or rows.y is None or rows.y.dtype.kind not in "fiub":
            return {}
        prediction, labels = prediction.detach().cpu(), torch.tensor(rows.y)
        # As in DeepChem's `evaluate`, weights that balance the classes bear on no metric.
        weights = None if rows.w is None else torch.tensor(rows.w != 0).double()
        if prediction.numel() == labels.numel():
            return {"y": of_values(prediction.reshape(labels.shape), labels, weights, 1)}
        if prediction.shape[:-1].numel() != labels.numel():
            return {}
        scores = prediction.reshape(*labels.shape, -1)
        if torch.allclose(scores.sum(-1), scores.new_ones(()), atol=1e-3):
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        if labels.ndim == 2 and labels.shape[1] == 1:
            scores, labels = scores[:, 0], labels[:, 0]
        return {"y": of_classes(scores.movedim(-1, 1), labels, weights, -100)}

    def model_inputs(self, batch: MicroBatch) -> Values:
        return ()

    def _outputs(self, batch: MicroBatch, origin: BatchOrigin) -> Iterator[Value]:
        rows = _as_rows(batch) if batch.targets else _without_labels(batch)
        prepared = self._model.prepare(rows, self.forward.device)
        yield self._model.prediction(as_returned(self.forward((prepared.inputs,))), batch.rows)


def _without_labels(batch: MicroBatch) -> DatasetArrays:
    (inputs,) = batch.inputs
    return (
        inputs
        if isinstance(inputs, DatasetArrays)
        else DatasetArrays(_as_array(inputs), None, None)
    )


def _as_rows(batch: MicroBatch) -> DatasetArrays:
    if isinstance(batch.inputs[0], DatasetArrays):
        return batch.inputs[0]
    if (len(batch.inputs), len(batch.targets)) != (1, 1):
        raise InputError("A DeepChem model takes a DeepChem data set, or one input and one target.")
    weights = None if batch.weights[0] is None else _as_array(batch.weights[0])
    return DatasetArrays(_as_array(batch.inputs[0]), _as_array(batch.targets[0]), weights)


def _as_array(values: Value) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
