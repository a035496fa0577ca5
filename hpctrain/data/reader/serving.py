"""From an epoch and a rank to that rank's batches: out of memory, or streamed round by round."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from hpctrain.data.batch import Batch, copy_into, join, take, take_each, view
from hpctrain.data.order import Epoch, InLanes, InOrder, Round
from hpctrain.data.reader.reading import SMALLEST_SCATTERED_ROW, Pages, Request, Table
from hpctrain.data.sizing import share
from hpctrain.errors import InputError

# Gives, for each of the steps, the rows in the slots.
Supply = Callable[[Epoch, range, range], Iterator[Batch]]
_Copy = tuple[Batch, Batch]  # To, and from.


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


def stream(
    table: Table, epoch: Epoch, slots: range, steps: range, lanes: int | None, readers: int
) -> Iterator[Batch]:
    """The rows in `slots` for each of `steps`. With `readers`, threads read a round ahead."""
    blocks = table.blocks
    order: InLanes | InOrder
    if epoch.shuffle:
        lanes = lanes or blocks.default_lanes
        order = InLanes(epoch, slots, blocks.round_rows, blocks.edges, lanes)
    else:
        order = InOrder(epoch, slots, blocks.round_rows, blocks.edges)
    numbers = range(steps[0] // order.steps_each, steps[-1] // order.steps_each + 1)
    rounds = _RoundReader(table, order, steps)
    for batches in rounds.ahead(numbers, readers) if readers else rounds.on_demand(numbers):
        yield from batches


class _RoundReader:
    """Loads a round's rows into a pool, and gives those of its batches that are among `steps`."""

    def __init__(self, table: Table, order: InLanes | InOrder, steps: range) -> None:
        self._table, self._order, self._steps = table, order, steps
        self._pages = {
            name: Pages(output.shape, output.dtype, order.steps_each, len(order.slots))
            for name, output in table.outputs.items()
            if output.row_bytes >= SMALLEST_SCATTERED_ROW and not output.dtype.hasobject
        }
        blocks, lanes = table.blocks, len(order.lanes)
        # A round may end inside a block. Where coming back for the rest would decode chunks
        # again or make reads tiny, the lane keeps it, if the budget allows.
        is_costly = blocks.is_chunked or order.pool_rows < lanes * blocks.typical_rows
        self._keeps_leftovers = is_costly and lanes * blocks.typical_rows <= blocks.round_rows
        self._leftovers: dict[int, tuple[int, Batch]] = {}

    def on_demand(self, numbers: range) -> Iterator[Iterator[Batch]]:
        pool = self._table.allocate(self._order.pool_rows, without=self._pages)
        return (self._load(number, pool) for number in numbers)

    def ahead(self, numbers: range, readers: int) -> Iterator[Iterator[Batch]]:
        """Load each round in the background while the one before it is served."""
        pools = [self._table.allocate(self._order.pool_rows, without=self._pages) for _ in range(2)]
        with ThreadPoolExecutor(readers, "hpctrain-reader") as threads:
            coming = threads.submit(self._load, numbers[0], pools[numbers[0] % 2], threads, readers)
            for number in numbers[1:]:
                ready = coming.result()
                coming = threads.submit(self._load, number, pools[number % 2], threads, readers)
                yield ready
            yield coming.result()

    def _load(
        self, number: int, pool: Batch, threads: ThreadPoolExecutor | None = None, readers: int = 1
    ) -> Iterator[Batch]:
        plan = self._order.round(number)
        first = max(plan.steps.start, self._steps.start)
        stop = min(plan.steps.stop, self._steps.stop)
        # Only the epoch's last step can be short.
        short = len(self._order.slots) - self._order.epoch.filled(stop - 1, self._order.slots)
        picks = plan.picks[first - plan.steps.start : stop - plan.steps.start]
        targets: dict[str, Any] = dict(pool)  # `Scattered` rows stand in for some arrays.
        placed = {}
        for name, pages in self._pages.items():
            wanted = picks.ravel()[: picks.size - short]
            targets[name], placed[name] = pages.lend(wanted, len(pool.index), len(picks))
        requests, copies = self._requests(plan, Batch(targets, pool.index))
        requests.sort(key=attrgetter("start"))
        parts = [share(len(requests), reader, readers) for reader in range(readers)]
        mine, *others = [requests[part.start : part.stop] for part in parts]
        helping = [threads.submit(self._table.fill, part) for part in others] if threads else []
        self._table.fill(mine)
        for future in helping:
            future.result()
        for target, source in copies:
            copy_into(target, source)
        batches = _picked(pool, picks, short)
        return self._with_placed(batches, placed) if placed else batches

    def _with_placed(
        self, batches: Iterator[Batch], placed: dict[str, Iterator[np.ndarray]]
    ) -> Iterator[Batch]:
        for batch in batches:
            batch.update({name: next(steps)[: len(batch.index)] for name, steps in placed.items()})
            yield Batch({name: batch[name] for name in self._table.outputs}, batch.index)

    def _requests(self, plan: Round, pool: Batch) -> tuple[list[Request], list[_Copy]]:
        """What to read from files, and what to copy into the pool once that is read."""
        requests: list[Request] = []
        copies: list[_Copy] = []
        pooled = 0
        for start, stop, lane, until in plan.reads:
            at, pooled = pooled, pooled + stop - start
            first, kept = self._leftovers.get(lane, (0, None))
            if kept is not None and first <= start and stop <= first + len(kept.index):
                copy_into(view(pool, at, pooled), view(kept, start - first, stop - first))
            elif self._keeps_leftovers and stop < until:
                kept = self._table.allocate(until - start)
                self._leftovers[lane] = start, kept
                requests.append(Request(start, until, kept, 0))
                copies.append((view(pool, at, pooled), view(kept, 0, stop - start)))
            else:
                requests.append(Request(start, stop, pool, at))
        return requests, copies


def _picked(pool: Batch, picks: np.ndarray, short: int) -> Iterator[Batch]:
    """A batch for each row of `picks`, the last without its last `short` slots."""
    yield from take_each(pool, picks[:-1] if short else picks)
    if short:
        yield take(pool, picks[-1, :-short])
