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
        self._slope_before = activation_slopes().get(activation)

    def __call__(self, inputs: Sequence[Tensor], target: Tensor) -> Tensor:
        """Return the sum of the squared errors, and write its gradients."""
        first, last = self._layers[0], self._layers[-1]
        values = self._join(inputs)
        rows = values.shape[0]
        layer_inputs = {}
        for layer in self._layers:
            layer_inputs[layer] = values
            if rows < layer.many_rows:
                values = torch.addmm(layer.bias, values, layer.transposed)
            else:
                values = layer.onednn(values, layer.weight, layer.bias)
            if layer is not last:
                values = self._activate(values)
        errors = values.sub_(target.reshape(values.shape))
        flat_errors = errors.view(-1)
        loss = flat_errors.dot(flat_errors)

        slope = errors.add_(errors)
        for layer in reversed(self._layers):
            values = layer_inputs[layer]
            del layer_inputs[layer]  # so that a wide network frees its activations as it goes
            torch.sum(slope, 0, out=layer.bias_gradient)
            if rows < 4 * layer.many_rows or rows < 64:  # here oneDNN also has to pay for a copy
                torch.mm(slope.t(), values, out=layer.weight_gradient)
            else:
                layer.weight_gradient.copy_(layer.onednn(slope.t(), values.t(), None))
            if layer is first:
                break
            if rows < layer.many_rows:
                slope = slope.mm(layer.weight)
            else:
                slope = layer.onednn(slope, layer.transposed, None)
            if self._slope_before:
                slope = self._slope_before(slope, values)
        return loss


class _Layer:
    """The tensors of one dense layer. From `many_rows` rows on, its products go through oneDNN."""

    def __init__(self, linear: nn.Module, gradients: Mapping[Tensor, Tensor]) -> None:
        weight, bias = linear.parameters()
        self.weight, self.bias = weight.detach(), bias.detach()
        self.transposed = self.weight.t()
        self.weight_gradient, self.bias_gradient = gradients[weight], gradients[bias]
        self.many_rows = math.inf
        suits_onednn = weight.is_cpu and weight.dtype == torch.float32 and _onednn_is_faster()
        if suits_onednn and (kernel := onednn_linear()):
            self.onednn, self.many_rows = kernel, _LARGE_PRODUCT / weight.numel()


@cache
def _onednn_is_faster() -> bool:
    """Return whether this is an AMD processor with AVX-512, on which MKL runs at half speed."""
    processor = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
