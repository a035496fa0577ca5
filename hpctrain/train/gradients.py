"""This rank's gradient sums for one step, left in the flat buffer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.distributed.exchange import FlatGradients
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.targets import spread
from hpctrain.models.scaled import as_tuple
from hpctrain.optim.adapter import GatheredAdapter
from hpctrain.tasks.losses import Loss
from hpctrain.train.evaluation import Forward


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

    def __call__(self, parts: list[MicroBatch], scale: float) -> tuple[float, float]:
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

    def _accumulate(self, part: MicroBatch, scale: float) -> tuple[float, float]:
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
