"""The choice of how a job's gradients travel, and of who updates what."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from hpctrain._torch_compat import has_step_hooks, with_gradient_hooks
from hpctrain.distributed.backends import Backend
from hpctrain.distributed.buckets import BucketExchange, Bucketing, bytes_of
from hpctrain.distributed.exchange import GradientExchange
from hpctrain.errors import InputError
from hpctrain.optim.adapter import GatheredAdapter
from hpctrain.optim.sharded import ShardedExchange
from hpctrain.optim.shares import ELEMENTWISE
from hpctrain.settings.schema import Settings
from hpctrain.train.step import StepStats
from hpctrain.units import parse_size

# Below these bytes for each rank, a second collective costs more than it hides.
_SMALLEST_SHARE = 256 << 10


def build_exchange(
    settings: Settings,
    parameters: Sequence[Tensor],
    optimizers: Sequence[Optimizer],
    backend: Backend,
    is_watched: bool,
) -> GradientExchange:
    """`is_watched` says whether the user's code may look at gradients between steps. Collective."""
    group, stats = backend.group, len(StepStats._fields)
    unfit = [one for one in optimizers if type(one) not in ELEMENTWISE]
    if settings.shard_optimizer is True and unfit:
        kind = type(unfit[0].gathered if isinstance(unfit[0], GatheredAdapter) else unfit[0])
        raise InputError(
            "shard_optimizer needs an optimizer of torch's that updates each value by itself, such "
            f"as adam or sgd, and {kind.__name__} is none. Set shard_optimizer to auto."
        )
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
        shards = all(group.allgather(pays and not (unfit or has_hooks or is_watched)))
    if shards:
        return ShardedExchange(parameters, backend, stats, bucketing, optimizers)
    if bucketing.overlaps or bucketing.compression:
        return BucketExchange(parameters, backend, stats, bucketing)
    return GradientExchange(parameters, backend, stats)
