"""The step of a model whose weights, gradients and optimizer state torch's FSDP2 has divided."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import is_sharded, local_part, with_gradient_hooks
from hpctrain.distributed.backends import Backend
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.optim.assigned import class_name
from hpctrain.parallel.exchange import GradientExchange
from hpctrain.parallel.lockstep import Lockstep, require_same_calls, units_of
from hpctrain.parallel.parallel import Number


class ModelShards(GradientExchange):
    """Leaves the sharded parameters to FSDP2, and sums the others and the stats as usual.

    FSDP2 gives each rank its share of the mean over the ranks, which the update scales to the sum.
    """

    divides_model = True

    def __init__(
        self, parameters: Sequence[Tensor], backend: Backend, stats: int, model: nn.Module
    ) -> None:
        super().__init__([one for one in parameters if not is_sharded(one)], backend, stats)
        self._sharded = [one for one in model.parameters() if is_sharded(one)]
        self._device = self._sharded[0].device
        self._lockstep = Lockstep(backend.group, model, self._device)
        self._norm_of_shards, self._has_updated = 0.0, False
        self.description = f"the model is sharded in {len(units_of(model))} unit(s)"

    def admit(self, parameters: Iterable[Tensor]) -> None:
        super().admit(one for one in parameters if not is_sharded(one))
        if with_gradient_hooks(self._sharded):
            raise InputError(
                "A hook on a sharded parameter would see only one rank's share of its gradient. "
                "Use clip_grad or after_update, or shard_optimizer in place of sharding."
            )

    @contextmanager
    def passes(self, batches: list[MicroBatch]) -> Iterator[list[MicroBatch]]:
        with self._lockstep.passes():
            yield self._lockstep.filled_up(batches)

    def start(self) -> None:
        super().start()
        for parameter in self._sharded:
            parameter.grad = None

    def before_backward(self, is_last: bool) -> None:
        self._lockstep.before_backward()

    def has_gradients(self) -> bool:
        return super().has_gradients() or any(one.grad is not None for one in self._sharded)

    def finish(self, stats: Sequence[Number], also: Tensor | None = None) -> list[float]:
        norms = [torch.linalg.vector_norm(one).double() for one in self._gradients()]
        unread = torch.stack([*norms, torch.zeros((), dtype=torch.float64, device=self._device)])
        if also is not None:
            unread = torch.cat([also.to(unread), unread])
        numbers, own = super().finish(stats, unread), len(norms) + 1
        checksum = self._lockstep.checksum(*(one.grad is None for one in self._sharded))
        everyone = self._group.allgather((math.hypot(*numbers[-own:]), checksum))
        require_same_calls(checksum for _, checksum in everyone)
        self._norm_of_shards = self._group.size * math.hypot(*(norm for norm, _ in everyone))
        return numbers[:-own]

    def norm(self) -> float:
        return math.hypot(super().norm(), self._norm_of_shards)

    def deliver(self, factor: float) -> None:
        super().deliver(factor)
        self._scale(factor)

    def update(self, optimizers: Sequence[Optimizer], factor: float) -> None:
        self._buffer.values.div_(self._group.size)  # Means too, so that one factor serves all.
        try:
            super().update(optimizers, factor * self._group.size)
        except RuntimeError as error:
            if not re.search("DTensor|[Ss]harding", str(error)):
                raise
            raise InputError(
                "The optimizer's step uses an operation that torch cannot apply to shares of "
                "weights. With a sharded model, use adam, adamw or sgd."
            ) from error
        for parameter in self._sharded:  # Validation and saves need the room.
            parameter.grad = None
        if not self._has_updated:
            self._has_updated = True
            for optimizer in optimizers:
                _require_state_like_parameters(optimizer)

    def _gradients(self) -> list[Tensor]:
        return [local_part(one.grad) for one in self._sharded if one.grad is not None]

    def _scale(self, factor: float) -> None:
        if factor != 1:
            for gradient in self._gradients():
                gradient.mul_(factor)


def _require_state_like_parameters(optimizer: Optimizer) -> None:
    """Refuse a state that a resume could not divide among other ranks."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if is_sharded(parameter) else ():
            if isinstance(value, Tensor) and value.ndim and value.shape != parameter.shape:
                raise InputError(
                    f"{class_name(optimizer)} keeps {key} in another shape than its parameter, "
                    "which cannot be saved by shares. With a sharded model, use adam, adamw or sgd."
                )
