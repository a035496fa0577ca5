"""The built-in multi-layer perceptron."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = Sequence[int]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "linear": torch.positive,
}


class MLP(nn.Module):
    """Flattens and joins its inputs, and cuts its last layer into one output for each shape."""

    def __init__(
        self, inputs: Sequence[Shape], hidden: Shape, outputs: Sequence[Shape], activation: str
    ) -> None:
        super().__init__()
        self.activation, self.output_shapes = activation, [list(shape) for shape in outputs]
        self._input_sizes = [math.prod(shape) for shape in inputs]
        self._output_sizes = [math.prod(shape) for shape in outputs]
        widths = [sum(self._input_sizes), *hidden, sum(self._output_sizes)]
        # Always float32 at first, so that a seed gives the same weights in any dtype.
        self.layers = nn.ModuleList(nn.Linear(*w, dtype=torch.float32) for w in pairwise(widths))

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        *hidden, last = self.layers
        values = self.joined(inputs)
        for layer in hidden:
            values = ACTIVATIONS[self.activation](layer(values))
        values = last(values)
        if len(self.output_shapes) == 1:
            return values.reshape(-1, *self.output_shapes[0])
        pieces = zip(values.split(self._output_sizes, 1), self.output_shapes, strict=True)
        return tuple(piece.reshape(-1, *shape) for piece, shape in pieces)

    def joined(self, inputs: Sequence[Tensor]) -> Tensor:
        if len(inputs) == 1 and inputs[0].ndim == 2 and inputs[0].is_floating_point():
            return inputs[0]
        dtype: Any = self.layers[0].weight.dtype
        pairs = zip(inputs, self._input_sizes, strict=True)
        columns = [values.reshape(values.shape[0], size).to(dtype) for values, size in pairs]
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)
