"""The built-in multi-layer perceptron."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from hpctrain.base.errors import InputError, listing
from hpctrain.base.torch_compat import call_hooks
from hpctrain.base.units import format_size
from hpctrain.cluster.memory import available_memory
from hpctrain.models.base import BuiltinModel, FastBackward, Shape, Traits
from hpctrain.models.mlp_backward import ACTIVATIONS_IN_PLACE, DenseBackward

_VALUES_AT_ONCE = 1 << 18

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "linear": torch.positive,
}


class MLP(BuiltinModel):
    """Flattens and joins its inputs, and cuts its last layer into one output for each shape."""

    traits = Traits(
        has_fixed_shapes=True,
        draws_random_numbers=False,
        differentiates_inputs=False,
        takes_indices=False,
        has_branches=False,
    )

    def __init__(
        self, inputs: Sequence[Shape], outputs: Sequence[Shape], hidden: Shape, activation: str
    ) -> None:
        super().__init__(inputs, outputs)
        self.activation = activation
        self._input_sizes = [math.prod(shape) for shape in inputs]
        self._output_sizes = [math.prod(shape) for shape in outputs]
        widths = self._widths = [sum(self._input_sizes), *hidden, sum(self._output_sizes)]
        if (needed := 8 * sum(m * (n + 1) for n, m in pairwise(widths))) > available_memory():
            raise InputError(
                f"With hidden {listing(hidden)}, the mlp's weights and gradients take "
                f"{format_size(needed)}, and {format_size(available_memory())} of memory is "
                "available. Make it narrower."
            )
        # Always float32 at first, so that a seed gives the same weights in any dtype.
        self.layers = nn.ModuleList(nn.Linear(*w, dtype=torch.float32) for w in pairwise(widths))

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        *hidden, last = self.layers
        values = self._joined(inputs)
        for layer in hidden:
            values = ACTIVATIONS[self.activation](layer(values))
        values = last(values)
        if len(self.output_shapes) == 1:
            return values.reshape(-1, *self.output_shapes[0])
        pieces = zip(values.split(self._output_sizes, 1), self.output_shapes, strict=True)
        return tuple(piece.reshape(-1, *shape) for piece, shape in pieces)

    def rows_at_once(self) -> int:
        return max(1, _VALUES_AT_ONCE // max(self._widths))

    def fast_backward(self, gradients: Mapping[Tensor, Tensor]) -> FastBackward | None:
        if self.activation not in ACTIVATIONS_IN_PLACE or len(self.output_shapes) != 1:
            return None
        if not all(type(layer) is nn.Linear and layer.bias is not None for layer in self.layers):
            return None
        is_untouched = _watch(self)
        if not (is_untouched() and all(parameter in gradients for parameter in self.parameters())):
            return None
        backward = DenseBackward(self.layers, self.activation, gradients)
        return FastBackward(lambda inputs, y: backward(self._joined(inputs), y), is_untouched)

    def _joined(self, inputs: Sequence[Tensor]) -> Tensor:
        if len(inputs) == 1 and inputs[0].ndim == 2 and inputs[0].is_floating_point():
            return inputs[0]
        dtype = next(self.parameters()).dtype
        pairs = zip(inputs, self._input_sizes, strict=True)
        columns = [values.reshape(values.shape[0], size).to(dtype) for values, size in pairs]
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)


def _watch(mlp: MLP) -> Callable[[], bool]:
    """Tells whether a call is still that of plain, trainable layers with these very weights."""
    modules, activation = [mlp, *mlp.layers], mlp.activation
    parameters = list(mlp.parameters())
    views = [parameter.detach() for parameter in parameters]
    classes = list(map(type, modules))

    def is_untouched() -> bool:
        now = [mlp, *mlp.layers]
        weights = [tensor for layer in now[1:] for tensor in (layer.weight, layer.bias)]
        return (
            (now, list(map(type, now)), mlp.activation) == (modules, classes, activation)
            and not any(call_hooks(modules))
            and not any("forward" in vars(module) for module in modules)
            and list(map(id, weights)) == list(map(id, parameters))
            and all(parameter.requires_grad for parameter in parameters)
            and all(map(Tensor.is_set_to, parameters, views))
        )

    return is_untouched
