"""Serving batches of data that does not fit in memory, one round at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

from hpctrain.data.batch import Batch, copy_into, take, view
from hpctrain.data.order import Epoch, InLanes, InOrder, Round
from hpctrain.data.reading import Request, Table
from hpctrain.data.sizing import share


def stream(
    table: Table, epoch: Epoch, slots: range, steps: range, lanes: int | None, readers: int
) -> Iterator[Batch]:
    blocks = table.blocks
    order: InLanes | InOrder
    if epoch.shuffle:
        lanes = lanes or blocks.default_lanes
        order = InLanes(epoch, slots, blocks.round_rows, blocks.edges, lanes)
    else:
        order = InOrder(epoch, slots, blocks.round_rows, blocks.edges)
    numbers = range(steps[0] // order.steps_each, steps[-1] // order.steps_each + 1)
    loader = _Loader(table, order)
    rounds = loader.ahead(numbers, readers) if readers else loader.on_demand(numbers)
    for plan, pool in rounds:
        for step in range(max(plan.steps.start, steps.start), min(plan.steps.stop, steps.stop)):
            yield take(pool, plan.picks[step - plan.steps.start, : epoch.filled(step, slots)])


class _Loader:
    def __init__(self, table: Table, order: InLanes | InOrder) -> None:
        self._table, self._order = table, order
        blocks, lanes = table.blocks, len(order.lanes)
        # A round may end inside a block. Where coming back for the rest would decode chunks
        # again or make reads tiny, the lane keeps it, if the budget allows.
        is_costly = blocks.is_chunked or order.pool_rows < lanes * blocks.typical_rows
        self._keeps_leftovers = is_costly and lanes * blocks.typical_rows <= blocks.round_rows
        self._leftovers: dict[int, Request] = {}

    def on_demand(self, numbers: range) -> Iterator[tuple[Round, Batch]]:
        pool = self._table.allocate(self._order.pool_rows)
        return (self._load(number, pool) for number in numbers)

    def ahead(self, numbers: range, readers: int) -> Iterator[tuple[Round, Batch]]:
        """Load each round in the background while the one before it is served."""
        pools = [self._table.allocate(self._order.pool_rows) for _ in range(2)]
        with ThreadPoolExecutor(readers, "hpctrain-reader") as threads:
            coming = threads.submit(self._load, numbers[0], pools[numbers[0] % 2], threads, readers)
            for number in numbers[1:]:
                ready = coming.result()
                coming = threads.submit(self._load, number, pools[number % 2], threads, readers)
                yield ready
            yield coming.result()

    def _load(
        self, number: int, pool: Batch, threads: ThreadPoolExecutor | None = None, readers: int = 1
    ) -> tuple[Round, Batch]:
        plan = self._order.round(number)
        requests, copies = self._requests(plan, pool)
        requests.sort(key=itemgetter(0))
        parts = [share(len(requests), reader, readers) for reader in range(readers)]
        mine, *others = [requests[part.start : part.stop] for part in parts]
        helping = [threads.submit(self._table.fill, part) for part in others] if threads else []
        self._table.fill(mine)
        for future in helping:
            future.result()
        for target, source in copies:
            copy_into(target, source)
        return plan, pool

    def _requests(self, plan: Round, pool: Batch) -> tuple[list[Request], list[tuple[Batch, ...]]]:
        """What to read from files, and what to copy into the pool once that is read."""
        requests: list[Request] = []
        copies: list[tuple[Batch, ...]] = []
        pooled = 0
        for start, stop, lane, until in plan.reads:
            target = view(pool, pooled, pooled + stop - start)
            pooled += stop - start
            first, kept = self._leftovers.get(lane, (0, None))
            if kept is not None and first <= start and stop <= first + len(kept.index):
                copy_into(target, view(kept, start - first, stop - first))
            elif self._keeps_leftovers and stop < until:
                kept = self._table.allocate(until - start)
                self._leftovers[lane] = start, kept
                requests.append((start, kept))
                copies.append((target, view(kept, 0, stop - start)))
            else:
                requests.append((start, target))
        return requests, copies
