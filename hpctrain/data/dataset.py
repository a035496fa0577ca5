"""ShardedDataset, the public face of the reader."""

import copy
import heapq
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from hpctrain.base.collectives import Alone, Communicator
from hpctrain.base.errors import InputError, blaming, require_at_least
from hpctrain.base.units import parse_size
from hpctrain.data.batch import Batch, view
from hpctrain.data.fields import Field, Fields, companions, lengths_name, named_fields, rows_name
from hpctrain.data.order import Epoch
from hpctrain.data.parts import Parts
from hpctrain.data.periods import Period
from hpctrain.data.ragged import COUNT, concatenated, sizes_of
from hpctrain.data.reader.absent_fields import warning_of_absent
from hpctrain.data.reader.blocks import DEFAULT_BUDGET
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.digests import Fingerprint
from hpctrain.data.reader.extents import Extents
from hpctrain.data.reader.groups import HoldOut
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.row_reader import AnyTable, RowReader
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.serving import (
    serve,
    slots_of,
)
from hpctrain.data.reader.timed_files import timed_files
from hpctrain.data.reader.window_table import WindowTable
from hpctrain.data.reader.windows import Windows
from hpctrain.data.sizing import share
from hpctrain.data.sources.paths import Paths, as_paths, missing_shards
from hpctrain.data.sources.scan import warning_of_coordinates, warning_of_unwritten


class ShardedDataset:
    """The rows of many files as one data set, shared among the ranks of `comm`.

    Making one with `comm` is collective. Nothing else is, unless it takes a `comm` too.

    Args:
        paths: Files, folders or patterns.
        fields: Dataset paths or `Field`s; a dict gives them other names.
        comm: Any mpi4py communicator. None means one rank.
        memory_budget: The buffers of one rank. Data that fits is read once and kept, in one copy
            for the ranks of each node.
        lanes: How many distant places each batch mixes when the data streams. By default
            about 64, and one for each 64 rows of a batch of over 4,096.
        series: The files are consecutive pieces of one trajectory, and windows cross them.
        stride: The steps between the starts of windows.
        period: Two ISO dates. The data is then as if the files held only the times from the
            first to the last.

    Attributes:
        rank: This rank in `comm`.
        size: The number of ranks in `comm`.
        period: The period that the files were cut to, or None.
    """

    def __init__(
        self,
        paths: Paths,
        fields: Fields = ("x", "y"),
        comm: Communicator | None = None,
        *,
        memory_budget: int | str = DEFAULT_BUDGET,
        lanes: int | None = None,
        series: bool = False,
        stride: int = 1,
        period: tuple[str, str] | Period | None = None,
    ) -> None:
        comm = Alone() if comm is None else comm
        require_at_least(1, lanes=lanes, stride=stride)
        budget, fields = parse_size(memory_budget), named_fields(fields)
        paths = paths if isinstance(paths, Extents) else as_paths(paths)
        if not (has_windows := any(f.steps for f in fields.values())) and (series or stride > 1):
            raise InputError("series and stride apply to windows. Give a Field its steps.")
        self.period = Period.of(period) if period else None
        stored = Catalog(timed_files(paths, fields, comm, series, self.period), fields)
        if series and stored.other_grid:
            raise InputError(f"{stored.other_grid} The files of a series must share one grid.")
        table: AnyTable
        if has_windows:
            with blaming(self.period) if self.period else nullcontext():
                windows = Windows(stored, fields, series, stride)
            table = WindowTable(windows, Selection.first(len(windows)), windows.outputs, budget)
        else:
            table = Table(stored, Selection.first(len(stored)), stored.outputs, budget)
        self.rank, self.size = comm.rank, comm.size
        self.reader = RowReader(table, lanes)  # For hpctrain's own use, and no public attribute.
        self.reader.share_if_small(comm)
        if self.rank == 0:
            blocks = table.blocks
            gap = missing_shards(paths, (file.path for file in stored.files))
            crowding = blocks.crowding(self.size, lanes) if lanes else None
            cut = warning_of_unwritten(stored.files)
            unread = warning_of_coordinates(stored.files)
            absent = warning_of_absent(stored.files)
            said = [gap, cut, unread, absent, *table.catalog.doubts, blocks.warning, crowding]
            for warning in filter(None, said):
                warnings.warn(warning, stacklevel=2)

    def __len__(self) -> int:
        return len(self.reader.table)

    def __repr__(self) -> str:
        files = len(self.reader.table.catalog.files)
        return f"<ShardedDataset of {len(self):,} rows in {files:,} files: {self.shapes}>"

    @property
    def fields(self) -> dict[str, Field]:
        """Each array of a batch by its name, including those that come with ragged fields."""
        fields = {name: output.field for name, output in self.reader.table.outputs.items()}
        return fields | {name: Field(name) for name in companions(self.reader.table.concatenated)}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row of each field, in the fields' order. A length that varies is -1."""
        shapes = {name: output.shape for name, output in self.reader.table.outputs.items()}
        for name, elements in self.reader.table.concatenated.items():
            shapes |= {name: (-1, *elements.shape), lengths_name(name): (), rows_name(name): (-1,)}
        return shapes

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        """The type of each field in a batch."""
        dtypes = {name: (o.elements or o).dtype for name, o in self.reader.table.outputs.items()}
        return dtypes | dict.fromkeys(companions(self.reader.table.concatenated), COUNT)

    @property
    def streams(self) -> bool:
        """Whether the rows are too many for the memory budget, and are read in each epoch."""
        return self.reader.streams

    def batches(
        self,
        batch_size: int,
        epoch: int = 0,
        shuffle: bool = True,
        seed: int = 0,
        *,
        start: int = 0,
        rank: int | None = None,
        size: int | None = None,
        worker: int = 0,
        workers: int = 1,
        drop_last: bool = False,
        allow_duplicates: bool = False,
        readers: int = 0,
    ) -> Iterator[Batch]:
        """Yield this rank's part, possibly empty, of each global batch of one epoch.

        With concatenated fields that stay in memory, the slices have about equally many elements.

        Args:
            batch_size: The rows of all ranks together.
            epoch: With `seed`, picks the shuffle.
            shuffle: Without it, batch t is rows tB to tB + B - 1.
            seed: With `epoch`, picks the shuffle.
            start: The first step to give.
            rank: Give this rank's view instead.
            size: Divide batches among this many ranks instead.
            worker: Give only this worker's part of the rank's slice.
            workers: How many workers divide the slice.
            drop_last: Leave out a short last batch.
            allow_duplicates: Fill a short last batch from the epoch's first rows.
            readers: Threads that read ahead. They never change the batches.
        """
        require_at_least(1, batch_size=batch_size)
        require_at_least(0, epoch=epoch, seed=seed, start=start, readers=readers)
        plan = Epoch(len(self), batch_size, epoch, seed, shuffle)
        rank, size = self._view(rank, size)
        slots_of(0, rank, size, worker, workers)
        ragged, is_even = self.reader.table.concatenated, self.reader.is_cut_by_size and size > 1
        slots_for = partial(slots_of, rank=rank, size=size, worker=worker, workers=workers)
        supply = self.reader.supply(plan, readers, size, warns=rank == worker == 0)
        held = serve(
            supply, plan, range if is_even else slots_for, start, drop_last, allow_duplicates
        )

        def even_share(batch: Batch) -> Batch:
            first, stop = Parts(range(rank, rank + 1), size).edges_by_size(sizes_of(batch, ragged))
            mine = share(stop - first, worker, workers)
            return view(batch, first + mine.start, first + mine.stop)

        if not ragged:
            return held
        return (
            concatenated(batch, ragged) for batch in (map(even_share, held) if is_even else held)
        )

    def shards(
        self, *, rank: int | None = None, size: int | None = None, worker: int = 0, workers: int = 1
    ) -> list["Shard"]:
        """Return whole files for this rank and worker, balanced by rows, in the data's order."""
        rank, size = self._view(rank, size)
        slots_of(0, rank, size, worker, workers)
        catalog = self.reader.table.catalog
        edges = self.reader.table.selection.positions_of(catalog.file_edges).tolist()
        # Ties go to each rank's first worker before any rank's second.
        me = worker * size + rank
        loads = [(0, owner) for owner in range(size * workers)]
        mine = []
        for file in np.argsort(-np.diff(edges), kind="stable").tolist():
            load, owner = loads[0]
            heapq.heapreplace(loads, (load + edges[file + 1] - edges[file], owner))
            if owner == me:
                mine.append(file)
        return [
            Shard(
                Path(catalog.files[file].path),
                range(edges[file], edges[file + 1]),
                self.reader.table,
            )
            for file in sorted(mine)
        ]

    def split(
        self, fraction: float, seed: int = 0, comm: Communicator | None = None
    ) -> tuple["ShardedDataset", "ShardedDataset"]:
        """Return the rest and a held-out part: some rows, trajectories, or a series' end.

        With `comm` the call is collective, and the ranks share the reading of small parts.
        """
        require_at_least(0, seed=seed)
        rest, held_out = self.reader.split(
            HoldOut(fraction, seed), comm, self.reader, self.rank == 0
        )
        return with_reader(self, rest), with_reader(self, held_out)

    def subset(self, start: int, stop: int, fields: Iterable[str] = ()) -> "ShardedDataset":
        """Return rows `start` to `stop - 1`, with only `fields` if given.

        The rows keep their numbers.
        """
        start, stop, _ = slice(start, stop).indices(len(self))
        positions = Selection(np.array([start]), np.array([stop]))
        return with_reader(self, self.reader.narrowed(positions, fields))

    def locate(self, row: int) -> tuple[Path, int]:
        """Return the file that holds a row of `Batch.index`, and the row's number in it."""
        edges = self.reader.table.catalog.file_edges
        if not 0 <= row < edges[-1]:
            raise IndexError(f"There is no row {row}: the files hold {edges[-1]}.")
        file = int(edges.searchsorted(row, "right")) - 1
        return Path(self.reader.table.catalog.files[file].path), int(row - edges[file])

    def fingerprint(self) -> Fingerprint:
        """Return counts and digests that change with any value, but not with folder or ranks.

        Data that streams is read once for this, and later only its files that were touched.
        """
        return self.reader.fingerprint()

    def _view(self, rank: int | None, size: int | None) -> tuple[int, int]:
        return self.rank if rank is None else rank, self.size if size is None else size


def with_reader(data: ShardedDataset, reader: RowReader) -> ShardedDataset:
    """Return a data set like `data` that serves the rows of another reader."""
    other = copy.copy(data)
    other.reader = reader
    return other


@dataclass(frozen=True)
class Shard:
    """One file of a data set, and which of the data set's rows it holds."""

    path: Path
    rows: range
    _table: AnyTable = field(repr=False, compare=False)

    def read(self) -> Batch:
        """Read all of the file's rows at once, whatever the memory budget."""
        rows = self._table.read(self.rows.start, self.rows.stop)
        return concatenated(rows, self._table.concatenated)
