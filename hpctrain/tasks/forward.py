"""The call of the model: scaled, on its device, in its precision and in the right mode."""

import inspect
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hpctrain._torch_compat import map_tensors, uncompiled
from hpctrain.errors import InputError
from hpctrain.loaders.weights import per_row
from hpctrain.models import state
from hpctrain.models.base import BuiltinModel, traits_of
from hpctrain.models.scaled import Member, Members, ScaledModel, name_of

# How torch's layers refuse values of another size or type than they were built for.
_MISFITS = re.compile(
    r"shapes cannot be multiplied|must have the same dtype|to have \d+ channels"
    r"|input to conv\dd, but got|Input type .* should be the same"
)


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
        except (RuntimeError, TypeError, ValueError) as error:
            if mistake := _ordinary_mistake(model, inputs, error):
                raise InputError(mistake) from None
            raise

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Gradients stay on for users' models, which may differentiate by their input."""
        model = self.scaled.model
        with (
            state.evaluating(model),
            torch.set_grad_enabled(traits_of(model).differentiates_inputs),
        ):
            yield

    def rows_at_once(self) -> int:
        """More than in training where the memory that takes is known, and otherwise 0."""
        model = self.scaled.model
        return model.rows_at_once() if isinstance(model, BuiltinModel) else 0


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() else values


def _ordinary_mistake(model: nn.Module, inputs: Members, error: Exception) -> str | None:
    """Words for an error that comes from the data or the settings, not from the model's code."""
    if "more than 1 value per channel" in str(error):
        return (
            "BatchNorm cannot train on the one row that a rank has of a batch. Set drop_last "
            "or allow_duplicates, with a batch_size of at least 2 rows for each rank."
        )
    given = ", ".join(
        f"{name_of(v.dtype)} {per_row(v.shape)}" if isinstance(v, Tensor) else type(v).__name__
        for v in inputs
    )
    try:
        inspect.signature(uncompiled(model).forward).bind(*inputs)
    except TypeError as misfit:
        return (
            f"The model does not take {len(inputs)} input(s) ({given}): {misfit}. Set inputs to "
            "one field for each argument of its forward."
        )
    except ValueError:  # it has no signature
        return None
    if isinstance(error, RuntimeError) and _MISFITS.search(str(error)):
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0])]
        place = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
        return (
            f"The model does not fit its inputs, {given}: {str(error).splitlines()[0]}{place}. "
            "Give its layers the sizes and types of the data, or set other inputs."
        )
    return None
