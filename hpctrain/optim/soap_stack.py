"""SOAP's equations, for several tensors of one shape at once.

SOAP (Vyas et al., arXiv 2409.11321) is Adam in another basis: along each axis of a tensor, that of
the eigenvectors of the gradient's covariance.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]

_LONGEST_JOINED = 128  # of the trailing axes that count as one
_LONGEST_PER_SAMPLE = 64  # A long axis of a thin tensor would cost much, and tell little.
_SHIFT = 1e-6  # of a covariance's trace
_FAINT = 1e-18  # A mean square of a gradient below this is taken for rounding.


def axes_of(parameter: Tensor) -> list[int]:
    """Return the lengths of the axes along which a parameter is rotated, at most three.

    Those of a convolution are its outputs, its inputs and its kernel. A complex value is a pair.
    """
    lengths = [n for n in parameter.shape if n > 1] + [2] * parameter.is_complex()
    kept = 1 if math.prod(lengths[1:]) <= _LONGEST_JOINED else 2
    return [n for n in (*lengths[:kept], math.prod(lengths[kept:])) if n > 1] or [1]


def rotated_axes(axes: Sequence[int], max_side: int) -> list[int]:
    """Return the numbers of the axes that get a basis. The others stay as they are."""
    most = min(max_side, math.isqrt(_LONGEST_PER_SAMPLE * math.prod(axes)))
    return [axis for axis, length in enumerate(axes) if 1 < length <= most]


class Stack:
    """Parameters of one shape that have taken equally many steps, with their state in one piece.

    Each parameter's entries in the optimizer's state are views of that piece. The averages of the
    gradient and of its square are kept in the rotated basis.
    """

    def __init__(self, parameters: list[Tensor], states: list[State], max_side: int) -> None:
        first = parameters[0]
        self._parameters, self._axes = parameters, axes_of(first)
        self._rotated = rotated_axes(self._axes, max_side)
        self._dtype = torch.promote_types(first.dtype.to_real(), torch.float32)
        self._views: list[State] = [{} for _ in parameters]
        like: State = {"dtype": self._dtype, "device": first.device}

        def stacked(key: str, start: Tensor) -> Tensor:
            whole = torch.stack([state.get(key, start).to(**like) for state in states])
            for state, views, view in zip(states, self._views, whole, strict=True):
                state[key] = views[key] = view
            return whole

        def zeros(*shape: int) -> Tensor:
            return torch.zeros((), **like).expand(shape)

        self._mean_square = stacked("mean_square", zeros(1))
        self._average = stacked("exp_avg", zeros(*self._axes))
        self._squares = stacked("exp_avg_sq", zeros(*self._axes))
        sides = {axis: self._axes[axis] for axis in self._rotated}
        self._covariances = {a: stacked(f"covariance_{a}", zeros(n, n)) for a, n in sides.items()}
        self._bases = {a: stacked(f"basis_{a}", torch.eye(n, **like)) for a, n in sides.items()}
        self._inverses = {axis: basis.mT for axis, basis in self._bases.items()}

    def holds(self, states: list[State]) -> bool:
        """Return whether these states are still views of this stack. Loading replaces them."""
        pairs = zip(states, self._views, strict=True)
        return all(state.get(key) is view for state, views in pairs for key, view in views.items())

    def step(self, step: int, options: Mapping[str, Any]) -> None:
        gradients = self._gradients(step, options["norm_beta"])
        self._move(self._direction(gradients, step, options), options)
        interval = _interval(step, options["refresh"], options["ramp"])
        is_due = step % interval == 0
        if is_due or step % options["sample"] == 0:
            self._observe(gradients, options["shampoo_beta"])
        if is_due and self._bases:
            self._refresh(options["turn_squares"])

    def _gradients(self, step: int, beta: float) -> Tensor:
        """Return the gradients, each in units of its recent size, which falls as a fit improves."""
        whole = torch.stack([parameter.grad for parameter in self._parameters])  # type: ignore[misc]
        whole = torch.view_as_real(whole) if whole.is_complex() else whole
        rows = whole.to(self._dtype).reshape(len(whole), -1)
        if beta < 1:
            size = self._mean_square.lerp_(rows.square().mean(1, True), max(1 - beta, 1 / step))
            rows.mul_(size.sqrt().div_(size + _FAINT))
        return rows.view(-1, *self._axes)

    def _direction(self, gradients: Tensor, step: int, options: Mapping[str, Any]) -> Tensor:
        """Return Adam's step in the rotated basis, rotated back."""
        (beta1, beta2), ahead = options["betas"], options["nesterov"]
        rotated = _times(gradients, self._bases)
        self._average.lerp_(rotated, 1 - beta1)
        self._squares.mul_(beta2).addcmul_(rotated, rotated, value=1 - beta2)
        unbias1, unbias2 = 1 - (1 - ahead) * beta1**step, math.sqrt(1 - beta2**step)
        spread = self._squares.sqrt().add_(options["eps"] * unbias2)
        direction = self._average.lerp(rotated, ahead).div_(spread).mul_(unbias2 / unbias1)
        return _times(direction, self._inverses)

    def _move(self, direction: Tensor, options: Mapping[str, Any]) -> None:
        first, rate, width = self._parameters[0], options["lr"], options["width"]
        kept = 1 - rate * options["weight_decay"]
        # The same change of each weight does more to a layer's output, the more inputs it has.
        if 0 < width < (inputs := math.prod(first.shape[1:])):
            rate *= math.sqrt(width / inputs)
        if first.is_complex():
            direction = torch.view_as_complex(direction.view(-1, 2))
        changes = direction.view(len(self._parameters), *first.shape).unbind()
        for parameter, change in zip(self._parameters, changes, strict=True):
            (parameter if kept == 1 else parameter.mul_(kept)).sub_(change, alpha=rate)

    def _observe(self, gradients: Tensor, beta: float) -> None:
        for axis, covariance in self._covariances.items():
            samples = gradients.movedim(axis + 1, 1).reshape(*covariance.shape[:2], -1)
            covariance.baddbmm_(samples, samples.mT, beta=beta, alpha=1 - beta)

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
        self._average.copy_(_times(self._average, turns))
        self._squares.copy_(_times(self._squares, mixtures))


def _interval(step: int, longest: int, ramp: int) -> int:
    """Return the steps between refreshes. They begin at 1, and double after each `ramp` of them."""
    return min(longest, 1 << max((step // ramp).bit_length() - 1, 0)) if ramp else longest


def _times(values: Tensor, matrices: Mapping[int, Tensor]) -> Tensor:
    """Multiply each tensor of a stack by its matrices, along the axes that have one."""
    if not matrices:
        return values
    count, *axes = shape = values.shape
    for axis, length in enumerate(axes):  # Each turn takes the first axis, and leaves it last.
        values = values.reshape(count, length, -1).mT
        if axis in matrices:
            values = values.bmm(matrices[axis])
    return values.contiguous().view(shape)
