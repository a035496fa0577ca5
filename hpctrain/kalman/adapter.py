"""A gathered optimizer in the shape of a torch optimizer, for schedules and checkpoints."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from hpctrain.base.errors import InputError, listing
from hpctrain.base.torch_compat import LeanOptimizer
from hpctrain.optim.assigned import Derivative
from hpctrain.optim.gathered import GatheredOptimizer

_JACOBIAN_ROWS_AT_ONCE = 256


class GatheredAdapter(LeanOptimizer):
    """Collects this rank's derivatives for a gathered optimizer, and writes back its weights.

    A step is any number of `offer_*` calls, and then `step` or `discard`. `step` is collective.
    """

    def __init__(
        self, gathered: GatheredOptimizer, named: Mapping[str, Tensor], updates: int | None
    ) -> None:
        trainable = {name: p for name, p in named.items() if p.requires_grad}
        if complex_ones := [name for name, p in trainable.items() if p.is_complex()]:
            raise InputError(
                f"{type(gathered).__name__} takes real parameters, and these are complex: "
                f"{listing(complex_ones, 4)}. Give them another optimizer, such as adam."
            )
        super().__init__(list(trainable.values()), {"lr": gathered.lr})
        self.gathered, self.named, self.parameters = gathered, trainable, list(trainable.values())
        self.adapted_name = type(gathered).__name__
        self.needs = Derivative.JACOBIAN if gathered.uses_jacobian else Derivative.RANK_GRADIENTS
        layers = groupby(trainable, lambda name: name.rpartition(".")[0])
        gathered.prepare([sum(trainable[n].numel() for n in names) for _, names in layers], updates)
        self._batches_rows = True
        self.discard()

    def discard(self) -> None:
        """Forget what has been offered."""
        self._rows: list[Tensor] = []
        self._errors: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._count = self._loss = 0.0

    def offer_gradient(self, loss: float, count: float) -> None:
        """Take the parameters' `.grad`. It and `loss` are sums over a weight of `count`."""
        if count:
            self._rows = [_joined([p.grad for p in self.parameters], self.parameters, 1) / count]
            self._count, self._loss = count, loss / count

    def offer_jacobian(
        self, outputs: Sequence[Tensor], targets: Sequence[Tensor], shares: Sequence[Tensor]
    ) -> None:
        """Take a Jacobian row for each output element whose weight in `shares` is not zero."""
        output, weights = _by_sample(outputs), _by_sample(shares)
        errors = _by_sample(targets) - output.detach()
        trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
        if not (output.requires_grad and trainable and len(kept := weights.nonzero()[:, 0])):
            return
        for picks in kept.split(_JACOBIAN_ROWS_AT_ONCE):
            selector = torch.nn.functional.one_hot(picks, len(output)).to(output.dtype)
            self._rows.append(self._jacobian(output, trainable, selector))
        self._errors.append(errors[kept])
        self._weights.append(weights[kept])

    def scale_gradient(self, factor: float) -> None:
        """Clip or unscale the gradient that was offered."""
        self._rows = [rows * factor for rows in self._rows]

    def has_rows(self) -> bool:
        return bool(self._rows)

    def is_finite(self) -> bool:
        return all(bool(rows.sum().isfinite()) for rows in self._rows)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        gathered, flat = self.gathered, _joined(self.parameters, self.parameters, 1)[0].cpu()
        gathered.lr = self.param_groups[0]["lr"]
        if not self._rows:
            gathered.step(flat.numpy(), None, None, update_flag=False)
        elif gathered.uses_jacobian:
            rows, errors, weights = (
                torch.cat(parts).double().cpu().numpy()
                for parts in (self._rows, self._errors, self._weights)
            )
            gathered.step(flat.numpy(), rows, errors, weights=weights)
        else:
            gradient = self._rows[0][0].cpu().numpy()
            gathered.step(flat.numpy(), gradient, self._loss, count=self._count)
        sizes = [parameter.numel() for parameter in self.parameters]
        for parameter, values in zip(self.parameters, flat.split(sizes), strict=True):
            # As in torch, a parameter stays if it has been frozen, or no rank has used it.
            moves = (
                parameter.requires_grad if gathered.uses_jacobian else parameter.grad is not None
            )
            if moves:
                parameter.detach().copy_(values.view(parameter.shape))
        self.discard()

    def gather_state(self) -> None:
        """Bring the whole state to rank 0, before `state_dict`. Collective."""
        self.gathered._gather_state()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "gathered": self.gathered.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.gathered.load_state_dict(state_dict["gathered"])

    def _jacobian(self, output: Tensor, trainable: list[Tensor], selector: Tensor) -> Tensor:
        def row(selected: Tensor) -> tuple[Tensor, ...]:
            return torch.autograd.grad(
                output, trainable, selected, retain_graph=True, materialize_grads=True
            )

        def joined(found: Sequence[Tensor], rows: int) -> Tensor:
            by_parameter = dict(zip(trainable, found, strict=True))
            return _joined([by_parameter.get(p) for p in self.parameters], self.parameters, rows)

        if self._batches_rows:
            try:
                return joined(torch.func.vmap(row)(selector), len(selector))
            except RuntimeError:  # not every backward pass can be batched, such as one in numpy
                self._batches_rows = False
        return torch.cat([joined(row(one), 1) for one in selector])


def without_covariance(state: Any) -> Any:
    """Return a gathered optimizer's saved state without the covariances, which rank 0 deals out."""
    if isinstance(state, dict):
        return {key: without_covariance(one) for key, one in state.items() if key != "covariance"}
    if isinstance(state, list):
        return list(map(without_covariance, state))
    return state


def _by_sample(tensors: Sequence[Tensor]) -> Tensor:
    """Join all elements, in an order that does not depend on how the ranks divide the samples."""
    if len(set(map(len, tensors))) > 1:  # of rows that lie end to end
        return torch.cat([tensor.reshape(-1) for tensor in tensors])
    return torch.cat(
        [tensor.flatten(1) if tensor.ndim > 1 else tensor[:, None] for tensor in tensors], 1
    ).reshape(-1)


def _joined(parts: Sequence[Tensor | None], parameters: Sequence[Tensor], rows: int) -> Tensor:
    """Return `rows` vectors over all parameters, in float64, with zeros for missing parts."""
    columns = [
        p.new_zeros(rows, p.numel()) if part is None else part.detach().reshape(rows, -1)
        for part, p in zip(parts, parameters, strict=True)
    ]
    return torch.cat(columns, 1).double()
