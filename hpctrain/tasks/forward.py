"""The call of the model: scaled, on its device, in its precision and in the right mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from hpctrain._torch_compat import map_tensors
from hpctrain.errors import InputError
from hpctrain.models.base import BuiltinModel, traits_of
from hpctrain.models.scaled import Member, Members, ScaledModel


@dataclass(frozen=True)
class Forward:
    """Runs the model on inputs in original units, and gives its output in scaled ones."""

    scaled: ScaledModel
    device: torch.device
    precision: str | None = None

    def __call__(self, inputs: Members) -> Member:
        model, inputs = self.scaled.model, self.scaled.scale_inputs(inputs)
        try:
            if not self.precision:
                return model(*inputs)
            with torch.autocast(self.device.type, getattr(torch, self.precision)):
                return map_tensors(_widened, model(*inputs))
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError(
                "BatchNorm cannot train on the one row that a rank has of a batch. Set drop_last "
                "or allow_duplicates, with a batch_size of at least 2 rows for each rank."
            ) from None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Gradients stay on for users' models, which may differentiate by their input."""
        model = self.scaled.model
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            with torch.set_grad_enabled(traits_of(model).differentiates_inputs):
                yield
        finally:
            for module, training in modes:
                module.training = training

    def rows_at_once(self) -> int:
        """More than in training where the memory that takes is known, and otherwise 0."""
        model = self.scaled.model
        return model.rows_at_once() if isinstance(model, BuiltinModel) else 0


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() else values
