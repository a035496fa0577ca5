"""From an epoch and a rank to that rank's batches, wherever the rows come from."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from hpctrain.data.batch import Batch, join, take, take_each
from hpctrain.data.order import Epoch
from hpctrain.data.sizing import share
from hpctrain.errors import InputError

# Gives, for each of the steps, the rows in the slots.
Supply = Callable[[Epoch, range, range], Iterator[Batch]]


def from_memory(rows: Batch, epoch: Epoch, slots: range, steps: range) -> Iterator[Batch]:
    """A `Supply` over rows that are all in memory."""
    order, size = epoch.permutation(), epoch.batch_size
    whole = epoch.rows // size
    by_step = order[: whole * size].reshape(whole, size)
    yield from take_each(rows, by_step[steps.start : steps.stop, slots.start : slots.stop])
    if whole in steps:
        yield take(rows, order[whole * size :][slots.start : slots.stop])


def count_steps(rows: int, batch_size: int, drop_last: bool = False) -> int:
    """The global batches of one epoch."""
    return rows // batch_size if drop_last else Epoch(rows, batch_size).steps


def slots_of(width: int, rank: int, size: int, worker: int = 0, workers: int = 1) -> range:
    """A rank takes a contiguous slice of a batch's slots, and its workers split that."""
    if not (0 <= rank < size and 0 <= worker < workers):
        raise InputError(f"There is no rank {rank} of {size} with a worker {worker} of {workers}.")
    of_rank = share(width, rank, size)
    of_worker = share(len(of_rank), worker, workers)
    return of_rank[of_worker.start : of_worker.stop]


def serve(
    supply: Supply,
    epoch: Epoch,
    place: tuple[int, ...],
    start: int = 0,
    drop_last: bool = False,
    allow_duplicates: bool = False,
) -> Iterator[Batch]:
    """One batch per step for whoever is at `place`: a rank and size, then a worker and workers."""
    steps = range(start, count_steps(epoch.rows, epoch.batch_size, drop_last))
    # A batch larger than the data is as wide as the data, so that the ranks still share it.
    narrowed = replace(epoch, batch_size=min(epoch.batch_size, epoch.rows))
    slots = slots_of(epoch.batch_size if allow_duplicates else narrowed.batch_size, *place)
    if not steps:
        return iter(())
    batches = supply(narrowed, slots[: max(0, epoch.rows - slots.start)], steps)
    if not allow_duplicates:
        return batches
    return (_filled(batch, supply, narrowed, slots) for batch in batches)


def _filled(batch: Batch, supply: Supply, epoch: Epoch, slots: range) -> Batch:
    """Only the last batch can lack rows. It gets them from the first."""
    missing = slots[len(batch.index) :]
    if not missing:
        return batch
    wanted = (np.array(missing) + (epoch.steps - 1) * epoch.batch_size) % epoch.rows
    first_slots = range(wanted.min(), wanted.max() + 1)
    (first,) = supply(epoch, first_slots, range(1))
    return join([batch, take(first, wanted - first_slots.start)])
