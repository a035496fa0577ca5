"""The optimizer wrapper that averages gradients over ranks in a user's own training loop."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hpctrain.base.errors import InputError, require_at_least
from hpctrain.base.torch_compat import OFFER_TO_UNSCALE, module_behind, persistent_buffers
from hpctrain.base.units import parse_size
from hpctrain.distributed.broadcast import (
    broadcast,
    broadcast_parameters,
    digest,
    require_same_layout,
)
from hpctrain.distributed.select_backend import start_backend
from hpctrain.distributed.select_device import require_one_kind
from hpctrain.distributed.startup import join
from hpctrain.optim.builtin import parameters_of
from hpctrain.parallel.buckets import Bucketing
from hpctrain.parallel.exchange import GradientExchange
from hpctrain.parallel.own_loop_overlap import OwnLoopExchange


def _require_plain_steps(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(
            f"{type(optimizer).__name__} needs a closure or sparse gradients, which ranks cannot "
            "share. Use an optimizer such as Adam."
        )


class DistributedOptimizer(Optimizer):
    """Steps `optimizer` with the count-weighted average of all ranks' gradients.

    Making one is collective: it starts MPI and the backend if need be, and gives every rank the
    parameters, buffers and optimizer state of rank 0. Schedulers may be given this object or the
    inner one.

    Args:
        optimizer: Any torch optimizer that needs no closure. It is used as it is.
        named_parameters: The model, or its `named_parameters()`. A list or dict of named tensors
            leads to no buffers, so then only those tensors are shared.
        comm: An mpi4py communicator. None means all ranks that the launcher started.
        backend: `auto`, `horovod`, `mpi` or `torch`.
        parallel_processes: Ranks from this number on add nothing, whatever their count.
        bucket_size: Send gradients during the backward pass, so much at a time. None does that
            where it pays.

    Attributes:
        rank: This rank.
        size: The number of ranks.
        working: How many ranks share the rows.
        backend: The backend in use.
    """

    _model: nn.Module | None

    def __init__(
        self,
        optimizer: Optimizer,
        named_parameters: nn.Module | Iterable[tuple[str, Tensor]] = (),
        *,
        comm: object = None,
        backend: str = "auto",
        parallel_processes: int | None = None,
        bucket_size: int | str | None = None,
    ) -> None:
        if isinstance(named_parameters, nn.Module):
            self._model, named_parameters = named_parameters, named_parameters.named_parameters()
        else:
            self._model = module_behind(named_parameters)
        pairs = list(
            named_parameters.items()
            if isinstance(named_parameters, Mapping)
            else named_parameters or ()
        )
        if not isinstance(optimizer, Optimizer) or any(map(torch.is_tensor, pairs)):
            raise InputError(
                "DistributedOptimizer takes an optimizer and named parameters, as in "
                "DistributedOptimizer(Adam(model.parameters()), model.named_parameters())."
            )
        self.optimizer, self._named = optimizer, dict(pairs)
        self._group = join(comm)
        _require_plain_steps(optimizer)
        require_at_least(1, parallel_processes=parallel_processes)
        device = next((one.device for one in self._parameters()), torch.device("cpu"))
        require_one_kind(self._group, device.type)
        self._backend = start_backend(backend, self._group, device)
        self._backend.keep()
        self.rank, self.size, self.backend = self._group.rank, self._group.size, self._backend.name
        self.working = min(parallel_processes or self.size, self.size)
        self._total: float | None = None
        self.broadcast()
        self._exchange = self._new_exchange(
            None if bucket_size is None else parse_size(bucket_size)
        )
        self._groups_seen = len(self.param_groups)

    def __getattr__(self, name: str) -> Any:
        # param_groups, state, defaults and hooks are the inner optimizer's. GradScaler must not
        # see a fused optimizer's offer to unscale, since it would make that offer to this object.
        if name in ("optimizer", OFFER_TO_UNSCALE):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def broadcast(self) -> None:
        """Give every rank the parameters, buffers and optimizer state of rank 0. Collective."""
        known = {id(parameter) for parameter in self._named.values()}
        others = {
            f"parameter {i}": p for i, p in enumerate(self._parameters()) if id(p) not in known
        }
        require_same_layout(self._group, self._named | others)
        broadcast_parameters(self._group, self._named | others)
        if self._model is not None:
            self._share_buffers(self._model)
        state = broadcast(self._group, self.state_dict() if self.rank == 0 else None)
        if self.rank:
            self.load_state_dict(state)
            _lay_out_like_parameters(self.optimizer)

    def synchronize(self, count: float | None = None) -> float:
        """Replace each `.grad` with the average over ranks, and return their total count.

        `count` is how many rows this rank's mean loss covers. Without it, every rank that has
        gradients counts once. Call this before clipping or unscaling; `step` then only steps.
        """
        exchange = self._exchange
        if self._groups_seen != len(self.param_groups):
            exchange.admit(self._parameters())
            self._groups_seen = len(self.param_groups)
        exchange.admit_unfrozen()
        if count is None:
            count = any(parameter.grad is not None for parameter in exchange.parameters)
        if not (count := float(count)) >= 0:
            raise InputError(f"count must be zero or more, not {count}.")
        count = count if self.rank < self.working else 0.0
        exchange.collect(count if self.size > 1 else float(count > 0))
        (self._total,) = exchange.finish([count])
        exchange.deliver(1 / self._total if self.size > 1 and self._total else 1)
        return self._total

    def step(self, closure: None = None, *, count: float | None = None) -> None:  # type: ignore[override]
        """Average the gradients and update. If no rank had rows, nothing changes. Collective."""
        if closure is not None:
            raise InputError("step takes no closure. Call backward, then step(count=rows).")
        total = self.synchronize(count) if self._total is None else self._total
        self._total = None
        if total:
            self.optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set all gradients to None, never to zeros, so that an unused parameter is recognized."""
        self._total = None
        for parameter in self._parameters():
            parameter.grad = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def _share_buffers(self, model: nn.Module) -> None:
        """Give all ranks rank 0's buffers of the state dict. Other buffers stay each rank's own."""
        buffers = {
            f"{prefix}.{name}".removeprefix("."): buffer
            for prefix, module in model.named_modules()
            for name, buffer in persistent_buffers(module).items()
            if buffer is not None
        }
        require_same_layout(self._group, buffers)
        # Constants may be sparse or expanded, and so cannot all be written to.
        digests = self._group.allgather({name: digest(one) for name, one in buffers.items()})
        differing = [name for name in buffers if len({theirs[name] for theirs in digests}) > 1]
        broadcast_parameters(self._group, {name: buffers[name] for name in differing})

    def _new_exchange(self, bucket_size: int | None) -> GradientExchange:
        parameters = self._parameters()
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        bucketing = Bucketing.choose(trainable, self._backend, bucket_size)
        if bucketing.overlaps:
            return OwnLoopExchange(parameters, self._backend, 1, bucketing)
        return GradientExchange(parameters, self._backend, stats=1)

    def _parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)


def _lay_out_like_parameters(optimizer: Optimizer) -> None:
    """Give state that has arrived contiguous its parameter's strides, as fused kernels expect."""
    for parameter in parameters_of(optimizer):
        if parameter.layout != torch.strided or parameter.is_contiguous():
            continue
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
