"""The update of an optimizer that evaluates the loss itself, through a closure."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpctrain.base.collectives import raise_together
from hpctrain.base.errors import RunError
from hpctrain.distributed.broadcast import broadcast_parameters
from hpctrain.distributed.group import Group
from hpctrain.optim.assigned import class_name
from hpctrain.optim.builtin import parameters_of
from hpctrain.train.gradients import Backpropagation
from hpctrain.train.update import GlobalLoss, Update


class ClosureStep(Update):
    """Steps one optimizer with a closure that gives the global loss and gradient.

    Only rank 0 runs the optimizer, and sends the others each point to evaluate. Ranks that round
    differently could otherwise disagree on how often to evaluate, and wait for each other.
    """

    evaluates_again = True

    def __init__(
        self, optimizers: Sequence[Optimizer], backpropagation: Backpropagation, group: Group
    ) -> None:
        super().__init__(optimizers, backpropagation)
        (self._optimizer,), self._group = optimizers, group
        self._is_evaluating = False

    def apply(self, loss: GlobalLoss, evaluate: Callable[[], GlobalLoss]) -> None:
        error = None
        if self._group.rank:
            while self._share_point():
                evaluate()
        else:
            try:
                self._lead(loss, evaluate)
            except Exception as failure:
                if self._is_evaluating:  # All ranks have this error already.
                    raise
                error = failure
            self._share_point(is_trial=False)
        raise_together(self._group, error)

    def _lead(self, loss: GlobalLoss, evaluate: Callable[[], GlobalLoss]) -> None:
        weights = self.parallel.parameters
        start = [weight.detach().clone() for weight in weights]
        evaluations = [loss]

        def closure() -> Tensor:
            if len(evaluations) > 1 or not all(map(torch.equal, weights, start)):
                self._is_evaluating = True
                self._share_point(is_trial=True)
                evaluations.append(evaluate())
                self._is_evaluating = False
            return self._deliver(evaluations[-1])

        self._deliver(loss)  # Some optimizers, such as SAM, use the gradient before their closure.
        self._optimizer.step(closure)  # type: ignore[arg-type]
        has_strayed = not all(one.is_finite for one in evaluations)
        if has_strayed and not all(weight.isfinite().all() for weight in weights):
            for weight, values in zip(weights, start, strict=True):
                weight.detach().copy_(values)
            raise RunError(
                f"{class_name(self._optimizer)} has tried weights at which the loss is not finite, "
                "and has not found back. Give it a line search, or a lower lr."
            )

    def _deliver(self, loss: GlobalLoss) -> Tensor:
        """Give each parameter a gradient of its own, and return the loss.

        A trial that is not finite counts as an infinite loss with no slope to go by. torch's line
        search then halves its step, where a loss of NaN would make it go further.
        """
        sums, factor = self.parallel.sums(), loss.factor if loss.is_finite else math.nan
        for parameter in parameters_of(self._optimizer):
            total = sums.get(parameter)
            parameter.grad = None if total is None else (total * factor).to(parameter).contiguous()
        return torch.tensor(loss.value if loss.is_finite else math.inf, dtype=torch.float64)

    def _share_point(self, is_trial: bool = False) -> bool:
        """Give all ranks rank 0's weights, and its word on whether to evaluate them. Collective."""
        weights = self.parallel.parameters
        broadcast_parameters(self._group, {str(n): one for n, one in enumerate(weights)})
        return self._group.bcast(is_trial)
