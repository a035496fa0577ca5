"""A model's outputs for made-up rows, by which loading tells whether it has the trained function.

Weights fit any code with the same layers, whatever it does between them. No data is stored.
"""

import math

import torch
from torch import Tensor

from hpctrain.base.torch_compat import uncompiled, uncompiled_calls
from hpctrain.loaders.nested import tensors_in
from hpctrain.loaders.randomness import borrowing_generators
from hpctrain.models.scaled import ScaledModel
from hpctrain.models.state import evaluating
from hpctrain.parallel.lockstep import reshard
from hpctrain.parallel.variables import Variables

_MOST_ROWS, _MOST_INPUTS, _MOST_OUTPUTS = 8, 1 << 16, 64
# Accelerators may multiply float32 with 10 bits, and that must never count as another model.
_ROUNDING, _TOLERANCE = 1e-3, 0.05


def response_of(scaled: ScaledModel) -> Tensor | None:
    """Return a model's outputs for made-up rows, to be stored with its weights.

    Return None for a built-in model, and if the outputs are random or sensitive to rounding.
    """
    if type(scaled.model).__module__.startswith("hpctrain."):
        return None
    found = _outputs(scaled, [1, 1 + _ROUNDING, 1 - _ROUNDING])
    if not (found and found[0].isfinite().all()):
        return None
    first, *others = found
    is_stable = all(_distance(first, other) <= _TOLERANCE / 10 for other in others)
    return first if is_stable else None


def responds_otherwise(scaled: ScaledModel, saved: Tensor | None) -> bool:
    """Return True only if the model surely computes another function than gave `saved`."""
    if saved is None or not (found := _outputs(scaled, [1])):
        return False
    return found[0].shape == saved.shape and _distance(saved, found[0]) > _TOLERANCE


def _distance(saved: Tensor, other: Tensor) -> float:
    if saved.shape != other.shape:
        return math.inf
    return ((saved - other).abs().mean() / saved.abs().mean()).item()


def _outputs(scaled: ScaledModel, factors: list[float]) -> list[Tensor]:
    """Return some scaled outputs for each factor on the inputs, or none if the model fails."""
    if not scaled.columns or not all("float" in column.dtype for column in scaled.columns):
        return []  # Made-up indices could end the process on a GPU.
    model, found = scaled.model, []
    variables = Variables({"model": uncompiled(model)})
    with borrowing_generators(), evaluating(model), variables.preserved(), uncompiled_calls():
        try:
            for factor in factors:
                with torch.no_grad():
                    arguments, keywords = scaled.arguments(_rows(scaled, factor))
                    outputs = tensors_in(model(*arguments, **keywords))
                values = torch.cat(
                    [
                        one.flatten().to("cpu", torch.float64)
                        for one in outputs
                        if not one.is_complex()
                    ]
                )
                found.append(values[:: math.ceil(len(values) / _MOST_OUTPUTS)].clone())
        except Exception:  # Not all models take all values.
            return []
        finally:
            reshard(model)
    return found


def _rows(scaled: ScaledModel, factor: float) -> tuple[Tensor, ...]:
    """Make up rows between 0 and 1 in scaled units, by a formula that no release can change."""
    size = sum(math.prod(column.shape) for column in scaled.columns)
    count = max(1, min(_MOST_ROWS, _MOST_INPUTS // size))
    device, inputs = next(scaled.parameters()).device, []
    for index, column in enumerate(scaled.columns):
        places = torch.arange(count * math.prod(column.shape), dtype=torch.float64) + index
        values = (places.square() * math.sqrt(2) % 0.98 + 0.01) * factor
        values = values.view(count, *column.shape).to(device, getattr(torch, column.dtype))
        scale = scaled.input_scales[index] if scaled.input_scales else None
        inputs.append(scale.undo(values) if scale else values)
    return tuple(inputs)
