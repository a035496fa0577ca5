"""Serves a rank's batches of an epoch: out of memory, or streamed round by round."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.batch import Batch, copy_into, join, take, take_each, view
from hpctrain.data.order import Epoch, Round, Rounds, rounds_of
from hpctrain.data.reader.read_ahead import NeededRun, ReadAhead
from hpctrain.data.reader.reading import SMALLEST_SCATTERED_ROW, Pages, ReadRequest, Table
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.threads import InParts, LoadedRounds, serve_rounds
from hpctrain.data.sizing import in_lists, share

# Gives, for each of the steps, the rows in the slots.
Supply = Callable[[Epoch, range, range], Iterator[Batch]]
_Copy = tuple[Batch, Batch]  # To, and from.


class RowsInMemory(NamedTuple):
    """Rows that are read once and kept. Parts of a data set share its rows, and copy none."""

    rows: Batch
    places: np.ndarray | None = None  # Which of `rows` belong to the part, if not all.

    def read(self, start: int, stop: int) -> Batch:
        if self.places is None:
            return view(self.rows, start, stop)
        return take(self.rows, self.places[start:stop])

    def narrowed(self, positions: Selection, names: Iterable[str]) -> "RowsInMemory":
        """Return some of the rows and fields, without a copy."""
        rows = Batch({name: self.rows[name] for name in names}, self.rows.index)
        if self.places is not None:
            return RowsInMemory(rows, self.places[positions.rows()])
        if len(positions.starts) == 1:
            return RowsInMemory(view(rows, positions.starts[0], positions.stops[0]))
        return RowsInMemory(rows, positions.rows())


def from_memory(
    rows: Batch, epoch: Epoch, slots: range, steps: range, places: np.ndarray | None = None
) -> Iterator[Batch]:
    """Yield the rows in `slots` for each of `steps`, from rows that are all in memory."""
    order, size = epoch.permutation(places), epoch.batch_size
    whole = epoch.rows // size
    by_step = order[: whole * size].reshape(whole, size)
    yield from take_each(rows, by_step[steps.start : steps.stop, slots.start : slots.stop])
    if whole in steps:
        yield take(rows, order[whole * size :][slots.start : slots.stop])


def gathered(table: Table, epoch: Epoch, slots: range, steps: range) -> Iterator[Batch]:
    """Yield the batches of `from_memory` from the files.

    This is for rows that fit the budget, but for which other data leaves no room.
    """
    order, size = epoch.permutation(), epoch.batch_size
    for some in in_lists(steps, max(1, table.blocks.round_rows // len(slots))):
        places = (np.array(some)[:, None] * size + np.array(slots)).ravel()
        wanted = table.selection.rows_at(order[places[places < epoch.rows]])
        rows = np.sort(wanted)
        part = Table(table.catalog, Selection(rows, rows + 1), table.outputs, table.budget)
        pool, picks = part.read(0, len(part)), rows.searchsorted(wanted)
        for number in range(len(some)):
            yield take(pool, picks[number * len(slots) : (number + 1) * len(slots)])


def count_steps(rows: int, batch_size: int, drop_last: bool = False) -> int:
    """Return the number of global batches in one epoch."""
    return rows // batch_size if drop_last else Epoch(rows, batch_size).steps


def slots_of(width: int, rank: int, size: int, worker: int = 0, workers: int = 1) -> range:
    """Return a worker's slots of a batch. Each rank takes a contiguous part for its workers."""
    if not (0 <= rank < size and 0 <= worker < workers):
        raise InputError(f"There is no rank {rank} of {size} with a worker {worker} of {workers}.")
    of_rank = share(width, rank, size)
    of_worker = share(len(of_rank), worker, workers)
    return of_rank[of_worker.start : of_worker.stop]


def serve(
    supply: Supply,
    epoch: Epoch,
    slots_for: Callable[[int], range],
    start: int = 0,
    drop_last: bool = False,
    allow_duplicates: bool = False,
) -> Iterator[Batch]:
    """Yield a batch for each step. `slots_for` gives the wanted slots of a batch of some width."""
    steps = range(start, count_steps(epoch.rows, epoch.batch_size, drop_last))
    # A batch larger than the data is as wide as the data, so that the ranks still share it.
    narrowed = replace(epoch, batch_size=min(epoch.batch_size, epoch.rows))
    slots = slots_for(epoch.batch_size if allow_duplicates else narrowed.batch_size)
    if not steps:
        return iter(())
    batches = supply(narrowed, slots[: max(0, epoch.rows - slots.start)], steps)
    if not allow_duplicates:
        return batches
    return (_filled(batch, supply, narrowed, slots) for batch in batches)


def _filled(batch: Batch, supply: Supply, epoch: Epoch, slots: range) -> Batch:
    """Fill the epoch's short last batch with rows of its first. Other batches stay as they are."""
    missing = slots[len(batch.index) :]
    if not missing:
        return batch
    wanted = (np.array(missing) + (epoch.steps - 1) * epoch.batch_size) % epoch.rows
    first_slots = range(wanted.min(), wanted.max() + 1)
    (first,) = supply(epoch, first_slots, range(1))
    return join([batch, take(first, wanted - first_slots.start)])


def stream(
    table: Table, epoch: Epoch, slots: range, steps: range, lanes: int, readers: int
) -> Iterator[Batch]:
    """Yield the rows in `slots` for each of `steps`, read from the files round by round."""
    blocks = table.blocks
    order = rounds_of(epoch, slots, blocks.round_rows, blocks.edges, lanes)
    pools = 2 if readers else 1
    leftovers = ReadAhead(blocks, order, pools)
    rows_at_once = max(leftovers.most_rows, order.pool_rows // len(order.lanes))
    if slots.start == 0 and (warning := blocks.thrashing(len(order.lanes), rows_at_once)):
        warnings.warn(warning, stacklevel=2)
    loader = _RoundLoader(table, order, leftovers)
    yield from serve_rounds(partial(loader.load_each, steps, pools), readers)


class _RoundLoader:
    """Reads each round's rows into a pool, from which its batches are then picked."""

    def __init__(self, table: Table, order: Rounds, leftovers: ReadAhead) -> None:
        self._table, self._order, self._leftovers = table, order, leftovers
        self._kept: dict[int, Batch] = {}  # The rows of each lane's leftover.
        self._pages = {
            name: Pages(output.shape, output.dtype, order.steps_each, len(order.slots))
            for name, output in table.outputs.items()
            if output.row_bytes >= SMALLEST_SCATTERED_ROW and not output.dtype.hasobject
        }

    def load_each(self, steps: range, pools: int, in_parts: InParts) -> LoadedRounds:
        """Return the rounds that hold `steps`, which take turns in so many pools."""
        rows = self._order.pool_rows
        turns = cycle([self._table.allocate(rows, without=self._pages) for _ in range(pools)])
        return map(partial(self._load, in_parts), self._order.walk(steps), turns)

    def _load(self, in_parts: InParts, plan: Round, pool: Batch) -> Iterator[Batch]:
        slots, picks = self._order.slots, plan.picks
        # Only the epoch's last step can be short.
        short = len(slots) - self._order.epoch.filled(plan.steps[-1], slots)
        targets: dict[str, Any] = dict(pool)  # `Scattered` rows stand in for some arrays.
        placed = {}
        for name, pages in self._pages.items():
            wanted = picks.ravel()[: picks.size - short]
            targets[name], placed[name] = pages.lend(wanted, len(pool.index), len(picks))
        whole_pool, pooled = Batch(targets, pool.index), 0
        for pieces in in_lists(self._leftovers.pieces(plan.reads), self._table.requests_at_once):
            requests, copies = self._requests(pieces, whole_pool, pooled)
            in_parts(partial(self._fill, sorted(requests, key=attrgetter("start"))))
            for target, source in copies:
                copy_into(target, source)
            pooled += sum(piece.stop - piece.start for piece in pieces)
        batches = _picked(pool, picks, short)
        return self._with_placed(batches, placed) if placed else batches

    def _fill(self, requests: list[ReadRequest], part: int, parts: int) -> None:
        mine = share(len(requests), part, parts)
        self._table.fill(requests[mine.start : mine.stop])

    def _with_placed(
        self, batches: Iterator[Batch], placed: dict[str, Iterator[np.ndarray]]
    ) -> Iterator[Batch]:
        """Add to each batch the fields whose rows were read straight to their places."""
        for batch in batches:
            batch.update({name: next(steps)[: len(batch.index)] for name, steps in placed.items()})
            yield Batch({name: batch[name] for name in self._table.outputs}, batch.index)

    def _requests(
        self, pieces: list[NeededRun], pool: Batch, pooled: int
    ) -> tuple[list[ReadRequest], list[_Copy]]:
        """Return what to read from the files, and what to copy into the pool after that."""
        requests: list[ReadRequest] = []
        copies: list[_Copy] = []
        unread: set[int] = set()  # The lanes whose leftovers are only requested so far.
        for start, stop, lane, run, is_new in pieces:
            at, pooled = pooled, pooled + stop - start
            if is_new and run.stop == stop:
                requests.append(ReadRequest(start, stop, pool, at))
                continue
            if is_new:
                self._kept[lane] = self._table.allocate(len(run))
                unread.add(lane)
                requests.append(ReadRequest(run.start, run.stop, self._kept[lane], 0))
            part = start - run.start, stop - run.start
            if lane in unread:
                copies.append((view(pool, at, pooled), view(self._kept[lane], *part)))
            else:  # At once, so that the lane need not hold two leftovers.
                copy_into(view(pool, at, pooled), view(self._kept[lane], *part))
        return requests, copies


def _picked(pool: Batch, picks: np.ndarray, short: int) -> Iterator[Batch]:
    """Yield a batch for each row of `picks`. The last batch lacks its last `short` slots."""
    yield from take_each(pool, picks[:-1] if short else picks)
    if short:
        yield take(pool, picks[-1, :-short])
