"""The gradients of the built-in MLP under a squared error, written out.

On a small network autograd's bookkeeping costs more than the arithmetic. These are the same
products, written straight into the flat buffer.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.models.mlp import MLP
from hpctrain.train.gradients import Backpropagation

_aten = torch.ops.aten
# Each activation in place, and the gradient before it from the gradient and the value after it.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (torch.relu_, partial(_aten.threshold_backward.default, threshold=0)),
    "tanh": (torch.tanh_, _aten.tanh_backward.default),
    "sigmoid": (torch.sigmoid_, _aten.sigmoid_backward.default),
    "linear": (torch.positive, lambda slope, _: slope),
}
# From this many multiplications on, oneDNN's speed outweighs its cost per call.
_LARGE_PRODUCT = 1 << 22


class DenseBackpropagation(Backpropagation):
    """Any step that this does not cover goes through autograd."""

    def __call__(self, parts: list[MicroBatch], scale: float) -> tuple[float, float]:
        if len(parts) != 1 or parts[0].weights[0] is not None or not (layers := self._layers):
            return super().__call__(parts, scale)
        (part,), network, rows = parts, self._forward.network, parts[0].rows
        activate, slope_before = _ACTIVATIONS[self._mlp.activation]
        (target,) = network.scale_targets(part.targets)

        values = [self._mlp.joined(network.scale_inputs(part.inputs))]
        for layer in layers[:-1]:
            values.append(activate(layer.forward(values[-1], rows)))
        errors = layers[-1].forward(values[-1], rows).sub_(target.reshape(rows, -1))
        flat_errors = errors.view(-1)
        loss = flat_errors.dot(flat_errors).item()

        slope = errors.add_(errors)
        for layer in reversed(layers):
            value = values.pop()
            layer.write_gradients(slope, value, rows)
            if values:
                slope = slope_before(layer.backward(slope, rows), value)
        self._flat.used = [1.0] * len(self._flat.parameters)
        return loss, errors.numel()

    @cached_property
    def _mlp(self) -> MLP:
        mlp = self._forward.network.model
        assert isinstance(mlp, MLP)
        return mlp

    @cached_property
    def _layers(self) -> list["_Layer"]:
        """None at all if the job needs autograd."""
        mlp, view_of = self._mlp, dict(zip(self._flat.parameters, self._flat.views, strict=True))
        is_covered = (
            self._is_plain
            and self._loss.name == "mse"
            and not (self._first_order or self._forward.precision)
            and mlp.activation in _ACTIVATIONS
            and len(mlp.output_shapes) == 1
            and all(parameter in view_of for parameter in mlp.parameters())
        )
        pairs = (layer.parameters() for layer in mlp.layers if is_covered)
        return [_Layer(weight, bias, view_of[weight], view_of[bias]) for weight, bias in pairs]


class _Layer:
    def __init__(
        self, weight: Tensor, bias: Tensor, weight_gradient: Tensor, bias_gradient: Tensor
    ) -> None:
        self._weight, self._transposed, self._bias = (
            weight.detach(),
            weight.detach().t(),
            bias.detach(),
        )
        self._weight_gradient, self._bias_gradient = weight_gradient, bias_gradient
        suits_onednn = weight.is_cpu and weight.dtype == torch.float32 and _onednn_is_faster()
        self._many_rows = _LARGE_PRODUCT / weight.numel() if suits_onednn else math.inf

    def forward(self, values: Tensor, rows: int) -> Tensor:
        if rows < self._many_rows:
            return torch.addmm(self._bias, values, self._transposed)
        return _onednn_linear(values, self._weight, self._bias)

    def backward(self, slope: Tensor, rows: int) -> Tensor:
        if rows < self._many_rows:
            return slope.mm(self._weight)
        return _onednn_linear(slope, self._transposed)

    def write_gradients(self, slope: Tensor, values: Tensor, rows: int) -> None:
        torch.sum(slope, 0, out=self._bias_gradient)
        if rows < 4 * self._many_rows or rows < 64:  # here oneDNN also has to pay for a copy
            torch.mm(slope.t(), values, out=self._weight_gradient)
        else:
            self._weight_gradient.copy_(_onednn_linear(slope.t(), values.t()))


def _onednn_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(values, weight, bias, "none", [], "")


@cache
def _onednn_is_faster() -> bool:
    """torch multiplies with MKL, which runs at half speed on AMD processors that have AVX-512."""
    processor: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_affected = "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
    return is_affected and hasattr(torch.ops.mkldnn, "_linear_pointwise")
