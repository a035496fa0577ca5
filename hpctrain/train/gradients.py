"""This rank's gradient sums for one step, left with the exchange."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.distributed.exchange import GradientExchange
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.weights import spread
from hpctrain.models.scaled import as_tuple
from hpctrain.optim.adapter import GatheredAdapter
from hpctrain.tasks.losses import Loss, pooled
from hpctrain.tasks.task import Shortcut, Task, TaskResult


class Followers(NamedTuple):
    """The parameters that follow the gradient of one loss."""

    loss: Loss
    parameters: list[Tensor]


class Backpropagation:
    """Runs the task on a step's micro-batches, and gives each optimizer what it needs."""

    def __init__(
        self,
        task: Task,
        followers: Sequence[Followers],
        gathered: Sequence[GatheredAdapter],
        exchange: GradientExchange,
    ) -> None:
        self._task, self._followers, self._exchange = task, followers, exchange
        self._filters = [adapter for adapter in gathered if adapter.gathered.uses_jacobian]
        self._first_order = [adapter for adapter in gathered if adapter not in self._filters]
        self._has_one_backward = not self._filters and [f.loss for f in followers] == [task.loss]

    def __call__(self, batches: list[MicroBatch], scale: float) -> tuple[float, float]:
        """The sums of the loss and of its weights. The gradients are `scale` times too large."""
        if len(batches) == 1 and self._shortcut and (sums := self._shortcut(batches[0])):
            self._exchange.count_as_written()
            return sums
        self._exchange.start()
        loss = weight = 0.0
        with torch.enable_grad():
            for batch in batches:
                self._task.forward.scaled.note_inputs(batch.inputs)
                result = self._task.run(batch)
                term = pooled(result.terms.values())
                self._backward(result, term.total, scale)
                loss += term.total.item()
                weight += term.weight
                del result, term  # or their graph would last through the next forward pass
        for adapter in self._first_order:
            adapter.offer_gradient(loss, weight)
        self._exchange.collect()
        return loss, weight

    @cached_property
    def _shortcut(self) -> Shortcut | None:
        if self._first_order or not self._has_one_backward:
            return None
        return self._task.shortcut(self._exchange.destinations())

    def _backward(self, result: TaskResult, total: Tensor, scale: float) -> None:
        if self._has_one_backward:
            if total.requires_grad:
                (total if scale == 1 else total * scale).backward()
            return
        _, output, targets, weights = result
        for adapter in self._filters:
            shares = [
                torch.ones_like(target) if weight is None else spread(weight, target.shape)
                for target, weight in zip(targets, weights, strict=True)
            ]
            adapter.offer_jacobian(as_tuple(output), targets, shares)
        for loss, parameters in self._followers:
            is_main = loss is self._task.loss
            own = total if is_main else pooled(loss.terms(output, targets, weights)).total
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            if own.requires_grad and trainable:
                (own * scale).backward(inputs=trainable, retain_graph=True)
