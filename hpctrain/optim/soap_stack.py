"""SOAP's equations, for several layers of one shape at once.

SOAP (Vyas et al., arXiv 2409.11321) is Adam in another basis: along each axis of a tensor, that of
the eigenvectors of the gradient's covariance.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hpctrain.base.torch_compat import add_each, copy_each
from hpctrain.optim.soap_layers import Layer, axes_of, places_in, rotated_axes

State = dict[str, Any]

_SHIFT = 1e-6  # of a covariance's trace
_FAINT = 1e-9  # A gradient whose values are smaller than this is taken for rounding.


class Stack:
    """Layers of one shape that have taken equally many steps, with their state in one piece.

    Each layer's entries in the optimizer's state are views of that piece. The averages of the
    gradient and of its square are kept in the rotated basis.

    A step in that basis reaches every weight. So those that have never had a gradient, such as an
    embedding's padding or a masked weight, are held still, as Adam would hold them.
    """

    def __init__(self, layers: list[Layer], states: list[State], max_side: int) -> None:
        weight, axes = layers[0][0], axes_of(layers[0])
        dtype = torch.promote_types(weight.dtype.to_real(), torch.float32)
        like: State = {"dtype": dtype, "device": weight.device}
        self._views: list[State] = [{} for _ in layers]

        def stacked(key: str, start: Tensor) -> Tensor:
            whole = torch.stack([state.get(key, start).to(start) for state in states])
            for state, views, view in zip(states, self._views, whole, strict=True):
                state[key] = views[key] = view
            return whole

        def zeros(*shape: int) -> Tensor:
            return torch.zeros((), **like).expand(shape)

        self._size = stacked("gradient_norm", zeros(*[1] * len(axes)))
        self._average = stacked("exp_avg", zeros(*axes))
        self._squares = stacked("exp_avg_sq", zeros(*axes))
        self._is_free = stacked("has_had_gradient", zeros(*axes).bool())
        self._are_all_free = False
        sides = {axis: axes[axis] for axis in rotated_axes(layers[0], max_side)}
        self._covariances = {a: stacked(f"covariance_{a}", zeros(n, n)) for a, n in sides.items()}
        self._bases = {a: stacked(f"basis_{a}", torch.eye(n, **like)) for a, n in sides.items()}
        self._inverses = {axis: basis.mT for axis, basis in self._bases.items()}

        self._count, self._inputs = math.prod(axes), math.prod(weight.shape[1:])
        self._faint = torch.full_like(self._size, _FAINT**2 * self._count)
        self._work = torch.empty_like(self._average)  # holds the gradients, and then the changes
        pairs = zip(layers, self._work, strict=True)
        self._places = [place for layer, values in pairs for place in places_in(values, layer)]
        self._parameters = [parameter for layer in layers for parameter in layer]

    def holds(self, states: list[State]) -> bool:
        """Return whether these states are still views of this stack. Loading replaces them."""
        pairs = zip(states, self._views, strict=True)
        return all(state.get(key) is view for state, views in pairs for key, view in views.items())

    def step(self, step: int, options: Mapping[str, Any], scale: float) -> None:
        parameters, places = self._take_gradients()
        eps = options["eps"]
        if scale != 1:
            self._work.mul_(scale)
        if not self._are_all_free:
            self._is_free.logical_or_(self._work)
        if options["norm_beta"] < 1:
            self._normalize(max(1 - options["norm_beta"], 1 / step))
            eps /= math.sqrt(self._count)
        is_due = step % _interval(step, options["refresh"], options["ramp"]) == 0
        if is_due or step % options["sample"] == 0:
            self._observe(options["shampoo_beta"])
        rate = options["lr"] * self._precondition(step, options["betas"], options["nesterov"], eps)
        # The same change of each weight does more to a layer's output, the more inputs it has.
        if 0 < options["width"] < self._inputs:
            rate *= math.sqrt(options["width"] / self._inputs)
        if not self._are_all_free:
            self._work.mul_(self._is_free)
            # This only spares work, which on a GPU would cost more in waiting.
            self._are_all_free = is_due and self._work.is_cpu and bool(self._is_free.all())
        if options["weight_decay"]:
            for parameter in parameters:
                parameter.mul_(1 - options["lr"] * options["weight_decay"])
        add_each(parameters, places, -rate)
        if is_due and self._bases:
            self._refresh(options["turn_squares"])

    def _take_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters that have a gradient, and their places. A bias may lack one."""
        parameters, places, gradients = [], [], []
        for parameter, place in zip(self._parameters, self._places, strict=True):
            if (gradient := parameter.grad) is None:
                place.zero_()
            else:
                parameters.append(parameter)
                places.append(place)
                gradients.append(gradient)
        copy_each(places, gradients)
        return parameters, places

    def _normalize(self, weight: float) -> None:
        """Divide each gradient by its recent norm, which falls faster than the averages forget."""
        axes = tuple(range(1, self._work.ndim))
        size = self._size.lerp_(torch.linalg.vector_norm(self._work, 2, axes, True), weight)
        self._work.div_(size.addcdiv(self._faint, size))

    def _observe(self, beta: float) -> None:
        for axis, covariance in self._covariances.items():
            samples = self._work.movedim(axis + 1, 1).flatten(2)
            covariance.baddbmm_(samples, samples.mT, beta=beta, alpha=1 - beta)

    def _precondition(self, step: int, betas: Sequence[float], ahead: float, eps: float) -> float:
        """Replace the gradients by Adam's steps in the rotated basis. Return their factor."""
        beta1, beta2 = betas
        rotated = _times(self._work, self._inverses, self._bases)
        self._average.lerp_(rotated, 1 - beta1)
        self._squares.mul_(beta2).addcmul_(rotated, rotated, value=1 - beta2)
        unbias1, unbias2 = 1 - (1 - ahead) * beta1**step, math.sqrt(1 - beta2**step)
        rotated.lerp_(self._average, 1 - ahead).div_(self._squares.sqrt().add_(eps * unbias2))
        self._work.copy_(_times(rotated, self._bases, self._inverses))
        return unbias2 / unbias1

    def _refresh(self, turns_squares: bool) -> None:
        """Bring the bases nearer to the eigenvectors, by one step of orthogonal iteration.

        Where a covariance has no rank, its eigenvectors would be decided by rounding, and so by
        the number of ranks. The shift makes a basis stay as it is there. For the same reason,
        eigenvalues that are equal but for rounding keep their order.
        """
        turns, mixtures = {}, {}
        for axis, basis in self._bases.items():
            covariance = self._covariances[axis]
            trace = covariance.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=1e-30)
            image = covariance.bmm(basis).div_(trace[:, None, None]).add_(basis, alpha=_SHIFT)
            eigenvalues = (basis * image).sum(1, keepdim=True).float()
            order = eigenvalues.argsort(dim=2, descending=True, stable=True)
            new = torch.linalg.qr(image.gather(2, order.expand_as(image))).Q
            turn = turns[axis] = basis.mT.bmm(new)
            mixtures[axis] = (
                turn.square() if turns_squares else torch.zeros_like(turn).scatter_(1, order, 1.0)
            )
            basis.copy_(new)
        for values, matrices in (self._average, turns), (self._squares, mixtures):
            values.copy_(_times(values, {a: one.mT for a, one in matrices.items()}, matrices))


def _interval(step: int, longest: int, ramp: int) -> int:
    """Return the steps between refreshes. They begin at 1, and double after each `ramp` of them."""
    return min(longest, 1 << max((step // ramp).bit_length() - 1, 0)) if ramp else longest


def _times(values: Tensor, transposed: dict[int, Tensor], matrices: dict[int, Tensor]) -> Tensor:
    """Multiply each tensor of a stack by its matrices, along the axes that have one."""
    if values.ndim == 3:  # A matrix needs none of the calls that reshape.
        values = transposed[0].bmm(values) if 0 in matrices else values
        return values.bmm(matrices[1]) if 1 in matrices else values
    count, *axes = shape = values.shape
    for axis, length in enumerate(axes):  # Each turn takes the first axis, and leaves it last.
        values = values.reshape(count, length, -1).mT
        values = values.bmm(matrices[axis]) if axis in matrices else values
    return values.reshape(shape)
