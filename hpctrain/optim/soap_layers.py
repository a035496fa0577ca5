"""The form in which SOAP sees parameters: as layers with two or three axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# One parameter, or a weight and its bias, which then counts as one more column of the weight.
Layer = tuple[Tensor, ...]

_LONGEST_JOINED = 128  # of the trailing axes that count as one
_LONGEST_PER_SAMPLE = 64  # A long axis of a thin tensor would cost much, and tell little.


def layers_of(parameters: Sequence[Tensor], joins_biases: bool) -> list[Layer]:
    """An optimizer sees no modules, so it takes a vector that follows a weight for its bias."""
    layers: list[Layer] = []
    for parameter in parameters:
        if joins_biases and layers and len(layers[-1]) == 1 and _is_bias(parameter, *layers[-1]):
            layers[-1] += (parameter,)
        elif parameter.numel():
            layers.append((parameter,))
    return layers


def axes_of(layer: Layer) -> list[int]:
    """Return the lengths of a layer's axes. A complex value is a pair of real ones."""
    weight = layer[0]
    if len(layer) == 2:
        return [len(weight), weight.numel() // len(weight) + 1]
    lengths = [n for n in weight.shape if n > 1] + [2] * weight.is_complex() or [1]
    kept = 1 if len(lengths) <= 2 or math.prod(lengths[1:]) <= _LONGEST_JOINED else 2
    return [*lengths[:kept], math.prod(lengths[kept:])]


def rotated_axes(layer: Layer, max_side: int) -> list[int]:
    """Return the numbers of the axes that get a basis. The others stay as they are."""
    axes, biases = axes_of(layer), len(layer) - 1
    most = min(max_side, math.isqrt(_LONGEST_PER_SAMPLE * math.prod(axes)))
    return [axis for axis, length in enumerate(axes) if 1 < length <= most + axis * biases]


def places_in(values: Tensor, layer: Layer) -> list[Tensor]:
    """Return a view for each parameter of a layer, into values that have the layer's axes."""
    weight = layer[0]
    if len(layer) == 2:
        return [values[:, :-1].view(weight.shape), values[:, -1]]
    if weight.is_complex():
        values = torch.view_as_complex(values.view(-1, 2))
    return [values.view(weight.shape)]


def _is_bias(vector: Tensor, weight: Tensor) -> bool:
    is_matrix = weight.ndim == 2 or (
        weight.ndim > 2 and math.prod(weight.shape[1:]) <= _LONGEST_JOINED
    )
    fits = is_matrix and vector.shape == weight.shape[:1] and not weight.is_complex()
    return fits and (vector.dtype, vector.device) == (weight.dtype, weight.device)
