"""Chooses the `Parallel` of a job: how gradients travel, and which rank updates what."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import has_own_step, has_step_hooks, with_gradient_hooks
from hpctrain.base.units import parse_size
from hpctrain.cluster.memory import return_freed_memory
from hpctrain.distributed.backends import Backend
from hpctrain.distributed.group import Group
from hpctrain.optim.assigned import class_name
from hpctrain.optim.builtin import FusedAdam
from hpctrain.optim.soap import Soap
from hpctrain.parallel.buckets import BucketExchange, Bucketing, buffer_bytes
from hpctrain.parallel.divided import DividedExchange, deal
from hpctrain.parallel.exchange import GradientExchange
from hpctrain.parallel.lockstep import has_shards
from hpctrain.parallel.model_shards import ModelShards
from hpctrain.parallel.optimizer_shards import ELEMENTWISE, SHARED_MEMORY, overlap_in_memory
from hpctrain.parallel.parallel import Parallel
from hpctrain.parallel.sharded import LARGE_BYTES, ShardedExchange
from hpctrain.parallel.slice_sums import Slicing
from hpctrain.settings.definitions import Settings
from hpctrain.train.step import StepStats

# Below these bytes for each rank, a second collective costs more than it hides.
_SMALLEST_SHARE = 256 << 10
# What it costs to spread the weights of soap, in flops: once, and for each weight.
_SPREADING, _WITHIN_A_NODE, _BETWEEN_NODES = 10**8, 100, 2000


def build_exchange(
    settings: Settings,
    modules: nn.Module,
    parameters: Sequence[Tensor],
    optimizers: Sequence[Optimizer],
    backend: Backend,
    is_watched: bool,
    slicing: Slicing | None = None,
) -> Parallel:
    """Return the plain, bucketed, sharded or divided exchange that suits the job. Collective.

    `is_watched` says whether the user's code may look at gradients between steps.
    """
    group, stats = backend.group, len(StepStats._fields)
    if has_shards(modules):
        return ModelShards(parameters, backend, stats, modules)
    refusal = _why_not_to_shard(parameters, optimizers)
    soaps = [one for one in optimizers if type(one) is Soap]
    if slicing and not (refusal or soaps):
        refusal = _why_pieces_differ(parameters, optimizers)
    if settings.shard_optimizer is True and refusal:
        raise InputError(refusal)
    if group.size == 1 or not parameters:
        return GradientExchange(parameters, backend, stats, slicing if parameters else None)
    size = parse_size(settings.bucket_size) if settings.bucket_size else None
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    bucketing = Bucketing.choose(trainable, backend, size, settings.compression)
    shards = settings.shard_optimizer
    if shards == "auto":
        has_hooks = with_gradient_hooks(parameters) or any(map(has_step_hooks, optimizers))
        is_large = buffer_bytes(trainable) >= _SMALLEST_SHARE * group.size
        # Weights travel in full precision, so with compression they would be most of the bytes.
        pays = is_large and bucketing.overlaps and not settings.compression
        if soaps:
            pays = _pays_to_divide(trainable, soaps, group)
        shards = all(group.allgather(pays and not (refusal or has_hooks or is_watched)))
    elif shards and buffer_bytes(trainable) >= LARGE_BYTES and trainable[0].is_cpu:
        return_freed_memory()  # It costs time, which `auto` is there to save.
    if shards and soaps:
        return DividedExchange(parameters, backend, stats, bucketing, soaps, slicing)
    if shards:
        # Scripted or compiled code reads its parameters where nothing can make it wait for them.
        is_scripted = any(isinstance(module, ScriptModule) for module in modules.modules())
        is_eager = not (is_scripted or settings.compile)
        return ShardedExchange(parameters, backend, stats, bucketing, optimizers, is_eager, slicing)
    if bucketing.overlaps or bucketing.compression or slicing:
        return BucketExchange(parameters, backend, stats, bucketing, slicing=slicing)
    return GradientExchange(parameters, backend, stats)


def _pays_to_divide(parameters: Sequence[Tensor], soaps: Sequence[Soap], group: Group) -> bool:
    _, loads = deal(parameters, soaps, group.size)
    each = _BETWEEN_NODES if group.spans_nodes else _WITHIN_A_NODE
    return sum(loads) - max(loads) > _SPREADING + each * sum(one.numel() for one in parameters)


def _why_not_to_shard(parameters: Sequence[Tensor], optimizers: Sequence[Optimizer]) -> str | None:
    kinds = (Soap,) if all(type(one) is Soap for one in optimizers) else ELEMENTWISE
    for one in optimizers:
        if type(one) not in kinds or has_own_step(one):
            return (
                f"shard_optimizer cannot divide this {class_name(one)}. It needs soap alone, or an "
                "optimizer of torch's, unchanged, that updates each value by itself, such as adam "
                "or sgd. Set shard_optimizer to auto."
            )
    return SHARED_MEMORY if overlap_in_memory(parameters) else None


def _why_pieces_differ(parameters: Sequence[Tensor], optimizers: Sequence[Optimizer]) -> str | None:
    """Return why sharding would change the bits that `slices` promises, or None.

    Threads cut a tensor by its size, and torch may round the ends of their parts differently.
    """
    is_threaded = torch.get_num_threads() > 1 and any(p.is_cpu for p in parameters)
    if is_threaded and not all(isinstance(one, FusedAdam) for one in optimizers):
        return (
            "With slices and several threads, shard_optimizer keeps the bits only of adam and "
            "adamw. Set shard_optimizer to auto, or threads to 1."
        )
    return None
