"""The model as an objective sees it: in original units, and in the run's precision."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from hpctrain._torch_compat import uncompiled
from hpctrain.errors import InputError
from hpctrain.loaders.weights import per_row
from hpctrain.models.scaled import Member, Members, Scale, ScaledModel, as_tuple
from hpctrain.tasks.forward import Forward


class InOriginalUnits:
    """Stands for the model in an objective. Its attributes are those of the module itself."""

    def __init__(self, forward: Forward) -> None:
        vars(self)["_forward"] = forward

    def __call__(self, *inputs: Member, **keywords: object) -> Member:
        scaled: ScaledModel = self._forward.scaled
        if keywords:  # An input gets its scale by its position.
            call = inspect.signature(uncompiled(scaled.model).forward).bind(*inputs, **keywords)
            inputs, keywords = call.args, call.kwargs
        _require_scalable("input", scaled.input_scales, inputs)
        output = self._forward(inputs, **keywords)
        if not any(scaled.target_scales):
            return output
        _require_scalable("output", scaled.target_scales, as_tuple(output))
        outputs = scaled.unscale(as_tuple(output))
        return outputs[0] if isinstance(output, Tensor) else outputs

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        if name == "_forward":  # as while it is being copied
            raise AttributeError(name)
        return getattr(self._forward.scaled.model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._forward.scaled.model, name, value)


def inputs_taken(model: nn.Module, inputs: Members) -> Members:
    """The first ones, as many as the model has parameters for. An objective may use the others."""
    try:
        parameters = inspect.signature(uncompiled(model).forward).parameters.values()
    except ValueError:  # it has no signature
        return inputs
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return inputs
    return inputs[: sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)]


def _require_scalable(role: str, scales: Sequence[Scale | None], members: Members) -> None:
    """A scale would silently spread over values of another shape."""
    for number, (scale, values) in enumerate(zip(scales, members, strict=False), 1):
        if scale is None:
            continue
        wanted = scale.mean.shape
        if not isinstance(values, Tensor):
            found = f"a {type(values).__name__}"
        elif wanted and values.shape[-len(wanted) :] != wanted:
            found = f"of shape {per_row(values.shape)}"
        else:
            continue
        setting = "inputs" if role == "input" else "targets"
        raise InputError(
            f"With standardize, the model's {role} {number} is scaled like field {number} of "
            f"{setting}, of shape {per_row((0, *wanted))}, and it is {found}. List the {setting} "
            "in the model's order, or set standardize to false."
        )
