"""Makes one step of all training rows, for L-BFGS, in parts that fit through the model."""

from dataclasses import replace

from hpctrain.base.errors import InputError
from hpctrain.base.log import logger
from hpctrain.base.units import format_size
from hpctrain.cluster.memory import available_memory
from hpctrain.data.sizing import ceil_div
from hpctrain.distributed.group import Group
from hpctrain.loaders.batching import Batching
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.own_batches import OwnBatchLoader
from hpctrain.optim.spec_parser import wants_full_batch
from hpctrain.settings.definitions import Settings
from hpctrain.train.describing import shared_schema, values_per_row

# A micro-batch has about so many values of data, within these numbers of rows.
_VALUES, _FEWEST_ROWS, _MOST_ROWS = 1 << 15, 4, 4096
_COPIES = 3  # of a step's rows: as they are read, as tensors, and for the evaluation under way


def for_optimizer(batching: Batching, rows: Loader, settings: Settings, group: Group) -> Batching:
    """Return `batching`, or the full batch if the settings leave its size open. Collective."""
    if not wants_full_batch(settings.optimizer):
        return batching
    count = max(group.allgather(rows.rows))
    if settings.batch_size or settings.num_batches:
        if batching.rows_per_step < count and group.rank == 0:
            logger.warning(
                f"Each step of L-BFGS fits only {batching.rows_per_step:,} of the {count:,} rows, "
                "which spoils its estimate of the curvature. For all rows, leave out batch_size "
                "and num_batches."
            )
        return batching
    if settings.follow:
        raise InputError(
            "L-BFGS learns the curvature of one set of rows, so it cannot follow. Follow with "
            "another optimizer, and then finish that run with init_from."
        )
    batching = replace(batching, size=max(count, 1), drop_last=False, allow_duplicates=False)
    if not count or isinstance(rows, OwnBatchLoader):  # which would drop a short last batch
        return batching
    values = max(values_per_row(shared_schema(rows, group), rows, group), 1)
    need = _COPIES * values * batching.conversion.dtype.itemsize * count // batching.place.size
    room = min(group.allgather(available_memory() // group.local_size))
    if need > room:
        raise InputError(
            f"L-BFGS keeps all {count:,} rows in memory, which takes about {format_size(need)} on "
            f"each rank, of {format_size(room)}. Use more nodes, or set batch_size."
        )
    at_once = min(max(_VALUES // values, _FEWEST_ROWS), _MOST_ROWS)
    parts = ceil_div(count, at_once * (batching.slices or batching.place.size))
    return replace(batching, size=ceil_div(count, parts), step_freq=parts)
