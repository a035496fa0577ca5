"""Takes DeepChem's TorchModel apart into the pieces that its own `fit` puts together.

Nothing here imports DeepChem, and all of its private names that hpctrain uses are here.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain.base.errors import InputError
from hpctrain.models.library_model import LibraryModel
from hpctrain.models.scaled import Value, as_tuple


class DatasetArrays(NamedTuple):
    """Some rows of a DeepChem data set. `X` may hold objects, such as graphs."""

    X: np.ndarray
    y: np.ndarray | None
    w: np.ndarray | None
    ids: np.ndarray | None = None


class Prepared(NamedTuple):
    """A batch as the module and the loss take it."""

    inputs: Value
    labels: list[Tensor]
    weights: list[Tensor]


def is_of_deepchem(thing: object, class_name: str) -> bool:
    """Return whether `thing` is an instance of DeepChem's class of that name."""
    return any(
        kind.__name__ == class_name and kind.__module__.startswith("deepchem.")
        for kind in type(thing).__mro__
    )


class DeepChemModel(LibraryModel):
    """Wraps a TorchModel. Training updates that model's own module and optimizer."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.__qualname__ = type(model).__name__  # what the run's settings call the objective
        self._is_modular = is_of_deepchem(model, "ModularTorchModel")
        for name in ("fit", "fit_generator"):
            owner = next(kind for kind in type(model).__mro__ if name in vars(kind))
            if owner.__name__ not in ("TorchModel", "ModularTorchModel"):
                raise InputError(
                    f"{type(model).__name__} trains in its own way, in {owner.__name__}.{name}. "
                    "Give its module, .model, with an objective that does the same."
                )
        model._ensure_built()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keep a copy on another rank from removing the original's folder when it ends."""
        vars(self).update(state)
        self._model.model_dir_is_temp = False

    @property
    def module(self) -> nn.Module:
        return self._model.model

    @property
    def batch_size(self) -> int:
        return self._model.batch_size

    @property
    def optimizer(self) -> Optimizer:
        return self._model._pytorch_optimizer

    @property
    def scheduler(self) -> object:
        """The scheduler, which steps after each update, or None for a constant rate."""
        return self._model._lr_schedule

    @property
    def may_use_ids(self) -> bool:
        """Whether the model makes its own batches, as TextCNNModel does from the ids."""
        return self._model.default_generator.__qualname__ != "TorchModel.default_generator"

    def count_steps(self, steps: int, since_start: bool) -> None:
        self._model._global_step = steps + (0 if since_start else self._model._global_step)

    def prepare(self, rows: DatasetArrays, device: torch.device) -> Prepared:
        """Turn rows into a batch. In evaluation mode the inputs are those for predicting."""
        inputs, labels, weights = self._generated(rows, "fit")
        if not self.module.training:
            inputs, _, _ = self._generated(rows, "predict")
        self._model.device = device
        inputs, labels, weights = self._model._prepare_batch((inputs, labels, weights))
        is_alone = isinstance(inputs, list) and len(inputs) == 1
        return Prepared(inputs[0] if is_alone else inputs, labels, weights)

    def loss_without_outputs(self, batch: Prepared) -> Tensor | None:
        """Return the loss of a modular model, which calls the module itself, or else None."""
        return self._model.loss_func(*batch) if self._is_modular else None

    def loss(self, output: Value, batch: Prepared, rows: int) -> Tensor:
        """Return the model's loss, which is a mean over the batch."""
        outputs = self._chosen(output, self._model._loss_outputs, rows)
        return self._model._loss_fn(outputs, batch.labels, batch.weights)

    def prediction(self, output: Value, rows: int) -> Value:
        return next(iter(self._chosen(output, self._model._prediction_outputs, rows)), None)

    def predict(self, data: object) -> np.ndarray | tuple[np.ndarray, ...]:
        if not is_of_deepchem(data, "Dataset"):
            raise InputError("A DeepChem model predicts on a DeepChem data set.")
        found = self._model.predict(data)
        return tuple(found) if isinstance(found, list) else found

    def _chosen(self, output: Value, positions: list[int] | None, rows: int) -> list[Value]:
        """Pick the outputs at `positions`, without the rows that graph models pad them with."""
        outputs = as_tuple(output)
        chosen = outputs if positions is None else [outputs[index] for index in positions]
        full = (self.batch_size,)
        return [one[:rows] if getattr(one, "shape", ())[:1] == full else one for one in chosen]

    def _generated(self, rows: DatasetArrays, mode: str) -> tuple[Value, Value, Value]:
        """Have the model make one batch of the rows, even if they exceed its batch size."""
        model, own_size = self._model, self._model.batch_size
        dataset = sys.modules["deepchem"].data.NumpyDataset(*rows)
        model.batch_size = max(own_size, len(rows.X))
        try:
            options = {"epochs": 1, "mode": mode, "deterministic": True, "pad_batches": False}
            return next(iter(model.default_generator(dataset, **options)))
        finally:
            model.batch_size = own_size
