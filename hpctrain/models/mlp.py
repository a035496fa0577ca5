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
from hpctrain.models.base import BuiltinModel, Shape, Traits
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

    def written_out_backward(self, gradients: Mapping[Tensor, Tensor]) -> DenseBackward | None:
        """Return a pass that writes the squared error's gradients into `gradients`, if one fits."""
        fits = (
            self.activation in ACTIVATIONS_IN_PLACE
            and len(self.output_shapes) == 1
            and all(one.requires_grad and one in gradients for one in self.parameters())
            and not any(call_hooks(self.modules()))  # torch has hooks for all modules at once
        )
        if not fits:
            return None
        return DenseBackward(self._joined, self.layers, self.activation, gradients)

    def _joined(self, inputs: Sequence[Tensor]) -> Tensor:
        if len(inputs) == 1 and inputs[0].ndim == 2 and inputs[0].is_floating_point():
            return inputs[0]
        dtype = next(self.parameters()).dtype
        pairs = zip(inputs, self._input_sizes, strict=True)
        columns = [values.reshape(values.shape[0], size).to(dtype) for values, size in pairs]
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)
