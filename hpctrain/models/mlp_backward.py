"""The gradients of dense layers under a squared error, written out.

On a small network autograd's bookkeeping costs more than the arithmetic. These are the same
products, written straight into the buffer that the ranks exchange.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from hpctrain.base.torch_compat import activation_slopes, onednn_linear

ACTIVATIONS_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "tanh": torch.tanh_,
    "sigmoid": torch.sigmoid_,
    "linear": torch.positive,
}
# From this many multiplications on, oneDNN's speed outweighs its cost per call.
_LARGE_PRODUCT = 1 << 22


class DenseBackward:
    """The forward and backward pass of dense layers. `join` turns the inputs into one matrix."""

    def __init__(
        self,
        join: Callable[[Sequence[Tensor]], Tensor],
        layers: Iterable[nn.Module],
        activation: str,
        gradients: Mapping[Tensor, Tensor],
    ) -> None:
        self._join = join
        self._layers = [_Layer(layer, gradients) for layer in layers]
        self._activate = ACTIVATIONS_IN_PLACE[activation]
        self._slope_before = activation_slopes().get(activation, lambda slope, _: slope)

    def __call__(self, inputs: Sequence[Tensor], target: Tensor) -> Tensor:
        """Return the sum of the squared errors, and write its gradients."""
        *hidden, last = self._layers
        layer_inputs = [self._join(inputs)]
        rows = layer_inputs[0].shape[0]
        for layer in hidden:
            layer_inputs.append(self._activate(layer.forward(layer_inputs[-1], rows)))
        errors = last.forward(layer_inputs[-1], rows).sub_(target.reshape(rows, -1))
        flat_errors = errors.view(-1)
        loss = flat_errors.dot(flat_errors)

        slope = errors.add_(errors)
        for layer in reversed(self._layers):
            layer_input = layer_inputs.pop()
            layer.write_gradients(slope, layer_input, rows)
            if layer_inputs:
                slope = self._slope_before(layer.backward(slope, rows), layer_input)
        return loss


class _Layer:
    def __init__(self, linear: nn.Module, gradients: Mapping[Tensor, Tensor]) -> None:
        weight, bias = linear.parameters()
        self._weight, self._bias = weight.detach(), bias.detach()
        self._transposed = self._weight.t()
        self._weight_gradient, self._bias_gradient = gradients[weight], gradients[bias]
        self._many_rows = math.inf
        suits_onednn = weight.is_cpu and weight.dtype == torch.float32 and _onednn_is_faster()
        if suits_onednn and (kernel := onednn_linear()):
            self._onednn, self._many_rows = kernel, _LARGE_PRODUCT / weight.numel()

    def forward(self, values: Tensor, rows: int) -> Tensor:
        if rows < self._many_rows:
            return torch.addmm(self._bias, values, self._transposed)
        return self._onednn(values, self._weight, self._bias)

    def backward(self, slope: Tensor, rows: int) -> Tensor:
        if rows < self._many_rows:
            return slope.mm(self._weight)
        return self._onednn(slope, self._transposed, None)

    def write_gradients(self, slope: Tensor, values: Tensor, rows: int) -> None:
        torch.sum(slope, 0, out=self._bias_gradient)
        if rows < 4 * self._many_rows or rows < 64:  # here oneDNN also has to pay for a copy
            torch.mm(slope.t(), values, out=self._weight_gradient)
        else:
            self._weight_gradient.copy_(self._onednn(slope.t(), values.t(), None))


@cache
def _onednn_is_faster() -> bool:
    """Return whether this is an AMD processor with AVX-512, on which MKL runs at half speed."""
    processor = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
