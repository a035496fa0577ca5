"""The choice of how a job's gradients travel, and of who updates what."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from hpctrain._torch_compat import has_own_step, has_step_hooks, with_gradient_hooks
from hpctrain.distributed.backends import Backend
from hpctrain.distributed.buckets import BucketExchange, Bucketing, bytes_of
from hpctrain.distributed.exchange import GradientExchange
from hpctrain.errors import InputError
from hpctrain.optim.adapter import GatheredAdapter
from hpctrain.optim.sharded import ShardedExchange
from hpctrain.optim.shares import ELEMENTWISE, SHARED_MEMORY, share_memory
from hpctrain.settings.schema import Settings
from hpctrain.train.step import StepStats
from hpctrain.units import parse_size

# Below these bytes for each rank, a second collective costs more than it hides.
_SMALLEST_SHARE = 256 << 10


def build_exchange(
    settings: Settings,
    modules: nn.Module,
    parameters: Sequence[Tensor],
    optimizers: Sequence[Optimizer],
    backend: Backend,
    is_watched: bool,
) -> GradientExchange:
    """`is_watched` says whether the user's code may look at gradients between steps. Collective."""
    group, stats = backend.group, len(StepStats._fields)
    refusal = _why_not_to_shard(parameters, optimizers)
    if settings.shard_optimizer is True and refusal:
        raise InputError(refusal)
    if group.size == 1 or not parameters:
        return GradientExchange(parameters, backend, stats)
    size = parse_size(settings.bucket_size) if settings.bucket_size else None
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    bucketing = Bucketing.choose(trainable, backend, size, settings.compression)
    shards = settings.shard_optimizer
    if shards == "auto":
        has_hooks = with_gradient_hooks(parameters) or any(map(has_step_hooks, optimizers))
        is_large = bytes_of(trainable) >= _SMALLEST_SHARE * group.size
        # Weights travel in full precision, so with compression they would be most of the bytes.
        pays = is_large and bucketing.overlaps and not settings.compression
        shards = all(group.allgather(pays and not (refusal or has_hooks or is_watched)))
    if shards:
        # A scripted module reads its parameters where nothing can make it wait for them.
        is_eager = not any(isinstance(module, ScriptModule) for module in modules.modules())
        return ShardedExchange(parameters, backend, stats, bucketing, optimizers, is_eager)
    if bucketing.overlaps or bucketing.compression:
        return BucketExchange(parameters, backend, stats, bucketing)
    return GradientExchange(parameters, backend, stats)


def _why_not_to_shard(parameters: Sequence[Tensor], optimizers: Sequence[Optimizer]) -> str | None:
    for one in optimizers:
        if type(one) not in ELEMENTWISE or has_own_step(one):
            kind = type(one.gathered if isinstance(one, GatheredAdapter) else one).__name__
            return (
                "shard_optimizer needs an optimizer of torch's, unchanged, that updates each value "
                f"by itself, such as adam or sgd. This {kind} is none. Set shard_optimizer to auto."
            )
    return SHARED_MEMORY if share_memory(parameters) else None
