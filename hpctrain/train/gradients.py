"""This rank's gradient sums for one step, left in the flat buffer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.models.losses import Loss
from hpctrain.models.mlp import MLP
from hpctrain.models.network import as_tuple
from hpctrain.models.targets import spread
from hpctrain.optim.adapter import GatheredAdapter
from hpctrain.optim.flat import FlatGradients
from hpctrain.train.evaluation import Forward
from hpctrain.train.parts import Part


class Objective(NamedTuple):
    """A loss, and the parameters that follow its gradient."""

    loss: Loss
    parameters: list[Tensor]


class Backpropagation:
    """Through autograd, for any model and loss."""

    def __init__(
        self,
        forward: Forward,
        loss: Loss,
        objectives: Sequence[Objective],
        gathered: Sequence[GatheredAdapter],
        flat: FlatGradients,
    ) -> None:
        self._forward, self._loss, self._objectives, self._flat = forward, loss, objectives, flat
        self._filters = [adapter for adapter in gathered if adapter.gathered.uses_jacobian]
        self._first_order = [adapter for adapter in gathered if adapter not in self._filters]
        self._is_plain = not self._filters and [o.loss for o in objectives] == [loss]

    def __call__(self, parts: list[Part], scale: float) -> tuple[float, float]:
        """The sums of the loss and of its weights. The gradients are `scale` times too large."""
        self._flat.admit_unfrozen()
        self._flat.release()
        loss = weight = 0.0
        with torch.enable_grad():
            for part in parts:
                part_loss, part_weight = self._accumulate(part, scale)
                loss, weight = loss + part_loss, weight + part_weight
        for adapter in self._first_order:
            adapter.offer_gradient(loss, weight)
        self._flat.collect()
        return loss, weight

    def _accumulate(self, part: Part, scale: float) -> tuple[float, float]:
        network = self._forward.network
        network.note(part.inputs)
        output, targets = self._forward(part.inputs), network.scale_targets(part.targets)
        total, weight = self._loss(output, targets, part.weights)
        if self._is_plain:
            if total.requires_grad:
                (total if scale == 1 else total * scale).backward()
            return total.item(), weight
        for adapter in self._filters:
            pairs = zip(targets, part.weights, strict=True)
            shares = [torch.ones_like(t) if w is None else spread(w, t.shape) for t, w in pairs]
            adapter.offer_jacobian(as_tuple(output), targets, shares)
        for loss, parameters in self._objectives:
            own = total if loss is self._loss else loss(output, targets, part.weights)[0]
            if own.requires_grad and (trainable := [p for p in parameters if p.requires_grad]):
                (own * scale).backward(inputs=trainable, retain_graph=True)
        return total.item(), weight


_aten = torch.ops.aten
# Each activation in place, and the gradient before it from the gradient and the value after it.
_DENSE_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (torch.relu_, partial(_aten.threshold_backward.default, threshold=0)),
    "tanh": (torch.tanh_, _aten.tanh_backward.default),
    "sigmoid": (torch.sigmoid_, _aten.sigmoid_backward.default),
    "linear": (torch.positive, lambda slope, _: slope),
}


class DenseBackpropagation(Backpropagation):
    """The built-in MLP with a squared error, written out.

    On a small network autograd's bookkeeping costs more than the arithmetic. These are the same
    products, written straight into the flat buffer. Any other step goes through autograd.
    """

    _layers: list[tuple[Tensor, ...]] | None = None

    def __call__(self, parts: list[Part], scale: float) -> tuple[float, float]:
        if len(parts) != 1 or parts[0].weights[0] is not None or not self._prepare():
            return super().__call__(parts, scale)
        assert self._layers
        (part,), network, mlp = parts, self._forward.network, self._mlp
        activate, slope_before = _DENSE_ACTIVATIONS[mlp.activation]
        (target,) = network.scale_targets(part.targets)

        values = [mlp.joined(network.scale_inputs(part.inputs))]
        for _, transposed, bias, _, _ in self._layers[:-1]:
            values.append(activate(torch.addmm(bias, values[-1], transposed)))
        _, transposed, bias, _, _ = self._layers[-1]
        errors = torch.addmm(bias, values[-1], transposed).sub_(target.reshape(part.rows, -1))
        flat_errors = errors.view(-1)
        loss = flat_errors.dot(flat_errors).item()

        slope = errors.add_(errors)
        for weight, _, _, weight_gradient, bias_gradient in reversed(self._layers):
            value = values.pop()
            torch.mm(slope.t(), value, out=weight_gradient)
            torch.sum(slope, 0, out=bias_gradient)
            if values:
                slope = slope_before(slope.mm(weight), value)
        self._flat.used = self._all_used
        return loss, errors.numel()

    def _prepare(self) -> bool:
        if self._layers is None:
            mlp, flat = self._forward.network.model, self._flat
            assert isinstance(mlp, MLP)
            self._mlp = mlp
            self._layers, self._all_used = [], [1.0] * len(flat.parameters)
            view_of = dict(zip(flat.parameters, flat.views, strict=True))
            if (
                self._is_plain
                and self._loss.name == "mse"
                and not (self._first_order or self._forward.precision)
                and mlp.activation in _DENSE_ACTIVATIONS
                and len(mlp.output_shapes) == 1
                and all(parameter in view_of for parameter in mlp.parameters())
            ):
                for layer in mlp.layers:
                    weight, bias = layer.parameters()
                    plain = weight.detach(), weight.detach().t(), bias.detach()
                    self._layers.append((*plain, view_of[weight], view_of[bias]))
        return bool(self._layers)
