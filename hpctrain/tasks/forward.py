"""The call of the model: scaled, on its device, in its precision and in the right mode."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hpctrain.base.errors import InputError
from hpctrain.base.log import logger
from hpctrain.base.torch_compat import is_sharded, map_tensors, uncompiled
from hpctrain.loaders.nested import map_nested
from hpctrain.loaders.weights import per_row
from hpctrain.models import state
from hpctrain.models.base import BuiltinModel, traits_of
from hpctrain.models.named_outputs import tensors_of
from hpctrain.models.scaled import ScaledModel, State, Value, Values, as_tuple, name_of
from hpctrain.tasks.compiling import Compiler
from hpctrain.tasks.lean_graph import LeanGraph

# How torch's layers refuse values of another size or type than they were built for.
_MISFITS = re.compile(
    r"shapes cannot be multiplied|must have the same dtype|to have \d+ channels"
    r"|input to conv\dd, but got|Input type .* should be the same"
    r"|Given normalized_shape|running_mean should contain|must be equal to input_size"
    r"|argument #1 'indices'|index out of range in self"
)
_SCALED_APART = """\
The model returns a derivative beside other outputs. standardize would scale each by itself, so \
that forces would no longer be the slope of the energy. Set standardize to false, or return only \
the energy and take the derivative in an objective, which works in original units:
    def objective(model, batch):
        x = batch["x"].requires_grad_()
        energy = model(x)
        (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        return {"energy": Compare(energy, batch["e"]), "forces": Compare(-slope, batch["f"])}"""


class Forward:
    """Calls the model on inputs in original units, and gives its output in scaled units.

    Args:
        compiler: Compiles the calls of training steps, if the setting `compile` asks for it.
        differentiates: Whether the caller may differentiate the output, also outside training.
        checks_scaling: Whether the first call checks that the model gives no derivatives or
            probabilities, which scaling would distort.
        warns: Whether this rank prints the warnings.
    """

    def __init__(
        self,
        scaled: ScaledModel,
        device: torch.device,
        precision: str | None = None,
        *,
        compiler: Compiler | None = None,
        differentiates: bool = False,
        checks_scaling: bool = False,
        warns: bool = False,
    ) -> None:
        self.scaled, self.device = scaled, device
        self.precision = None if precision == "tf32" else precision  # which is no type of torch's
        self._differentiates = differentiates or traits_of(scaled.model).differentiates_inputs
        self.compiler = compiler or Compiler(False, device)
        self._call = self.compiler.wrap(self._through_model)
        # FSDP2 does not recover from a backward pass that has been broken off.
        self.lean_graph = LeanGraph(keeps_all=any(map(is_sharded, scaled.parameters())))
        self.warns = warns
        # A compiled model cannot be trained on its own derivatives.
        is_compiled = uncompiled(scaled.model) is not scaled.model
        self._is_unchecked = checks_scaling and bool(scaled.scales) and not is_compiled

    def __call__(
        self, inputs: Values, further: Values = (), keywords: State | None = None
    ) -> Value:
        """Return the output before the constraint. What is not an input is passed on as it is."""
        if self._is_unchecked:
            return self._checked(inputs, further, keywords)
        return self._call(inputs, further, keywords)

    def _through_model(self, inputs: Values, further: Values, keywords: State | None) -> Value:
        scaled = self.scaled
        model, (taken, keywords) = scaled.model, scaled.arguments(inputs, further, keywords)
        try:
            if not self.precision:
                output = model(*taken, **keywords)
            else:
                with torch.autocast(self.device.type, getattr(torch, self.precision)):
                    output = model(*taken, **keywords)
                output = (map_nested if is_dataclass(output) else map_tensors)(_widened, output)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            if mistake := _ordinary_mistake(scaled, taken, keywords, error):
                raise InputError(mistake) from None
            raise
        return scaled.as_targets(output, inputs)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Enter evaluation mode. Gradients stay on if the model may differentiate by its input."""
        with state.evaluating(self.scaled.model), torch.set_grad_enabled(self._differentiates):
            yield

    def rows_at_once(self) -> int:
        """Return how many rows a built-in model can evaluate at once, or 0 if that is unknown."""
        model = self.scaled.model
        if self._differentiates or self.scaled.packs_fields or not isinstance(model, BuiltinModel):
            return 0
        return model.rows_at_once()

    def _checked(self, inputs: Values, further: Values, keywords: State | None) -> Value:
        self._is_unchecked = False
        with _Operations() as seen:
            output = self(inputs, further, keywords)
        for scale, values in zip(self.scaled.target_scales, as_tuple(output), strict=False):
            if scale and seen.are_probabilities(values):
                raise InputError(
                    "The model ends in a sigmoid or a softmax, and standardize would scale those "
                    "probabilities like values of the target. Set standardize to false, or store "
                    "the labels as integers."
                )
        if (
            seen.took_derivatives
            and len(tensors_of(output)[0]) > 1
            and not self.scaled.packs_fields
        ):
            raise InputError(_SCALED_APART)
        if seen.took_derivatives and self.warns:
            logger.warning(
                "The model takes derivatives, which with standardize are by scaled inputs. To have "
                "them in original units, take them in an objective."
            )
        return output


class _Operations(TorchFunctionMode):
    """Notices probabilities, and calls of autograd.grad, also by torch.func's transforms."""

    took_derivatives = False
    _probabilities: Tensor | None = None  # the latest result of a sigmoid or a softmax

    def are_probabilities(self, values: object) -> bool:
        """Return whether `values` are the latest probabilities, or a view of them."""
        if self._probabilities is None or not isinstance(values, Tensor) or not values.numel():
            return False
        try:
            return values.untyped_storage() is self._probabilities.untyped_storage()
        except NotImplementedError:  # Sparse tensors and those of torch.func have no storage.
            return False

    def __torch_function__(
        self,
        function: Callable[..., object],
        _: object,
        arguments: Values = (),
        keywords: Any = None,
    ) -> object:
        self.took_derivatives |= function is torch.autograd.grad
        result: Any = function(*arguments, **(keywords or {}))
        if getattr(function, "__name__", "") in ("sigmoid", "softmax", "log_softmax"):
            self._probabilities = result
        return result


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() else values


def _ordinary_mistake(
    scaled: ScaledModel, inputs: Values, keywords: dict[str, object], error: Exception
) -> str | None:
    """Explain an error that the data or the settings cause. Return None for any other error."""
    if "more than 1 value per channel" in str(error):
        return (
            "BatchNorm cannot train on the one row that a rank has of a batch. Set drop_last "
            "or allow_duplicates, with a batch_size of at least 2 rows for each rank."
        )
    given = ", ".join(
        f"{name_of(v.dtype)} {per_row(v.shape)}" if isinstance(v, Tensor) else type(v).__name__
        for v in (*inputs, *keywords.values())
    )
    try:
        inspect.signature(uncompiled(scaled.model).forward).bind(*inputs, **keywords)
    except TypeError as misfit:
        advice = "Set inputs to one field for each argument of its forward."
        if scaled.packs_fields:
            advice = "With grid_axes, it gets one tensor for each grid of its inputs."
        count = len(inputs) + len(keywords)
        return f"The model does not take {count} input(s) ({given}): {misfit}. {advice}"
    except ValueError:  # The model has no signature.
        return None
    if isinstance(error, IndexError | RuntimeError) and _MISFITS.search(str(error)):
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0])]
        place = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
        return (
            f"The model does not fit its inputs, {given}: {str(error).splitlines()[0]}{place}. "
            "Give its layers the sizes and types of the data, or set other inputs."
        )
    return None
