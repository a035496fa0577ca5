"""The reader's public face."""

import heapq
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from hpctrain.base.collectives import Alone, Communicator
from hpctrain.base.errors import InputError, near_choices, require_at_least
from hpctrain.base.units import parse_size
from hpctrain.data.batch import Batch, view
from hpctrain.data.fields import Field, Fields, companions, lengths_name, named_fields, rows_name
from hpctrain.data.grids import Crop
from hpctrain.data.order import Epoch
from hpctrain.data.parts import Parts
from hpctrain.data.ragged import COUNT, concatenated, sizes_of
from hpctrain.data.reader.blocks import DEFAULT_BUDGET
from hpctrain.data.reader.catalog import Catalog, scan_together
from hpctrain.data.reader.digests import DIGEST_KEY, Fingerprint
from hpctrain.data.reader.fingerprint import digest_in_files, digests_in_memory, fingerprint
from hpctrain.data.reader.groups import HoldOut
from hpctrain.data.reader.orienting import OtherGrid
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.serving import (
    RowsInMemory,
    Supply,
    from_memory,
    gathered,
    serve,
    slots_of,
    stream,
)
from hpctrain.data.reader.serving_windows import WindowServer
from hpctrain.data.reader.sharing import read_together
from hpctrain.data.reader.splitting import (
    split_positions,
    warning_of_fraction,
)
from hpctrain.data.reader.timeline import in_time_order
from hpctrain.data.reader.window_table import FramePools, WindowTable
from hpctrain.data.reader.windows import Windows
from hpctrain.data.sizing import share
from hpctrain.data.sources.paths import Paths, as_paths, missing_shards

AnyTable = Table | WindowTable
Memory = RowsInMemory | FramePools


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

    Attributes:
        rank: This rank in `comm`.
        size: The number of ranks in `comm`.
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
    ) -> None:
        comm = Alone() if comm is None else comm
        require_at_least(1, lanes=lanes, stride=stride)
        budget, paths, fields = parse_size(memory_budget), as_paths(paths), named_fields(fields)
        if not (has_windows := any(f.steps for f in fields.values())) and (series or stride > 1):
            raise InputError("series and stride apply to windows. Give a Field its steps.")
        files = scan_together(paths, fields, comm)
        stored = Catalog(in_time_order(files) if series else files, fields)
        if series and stored.other_grid:
            raise InputError(f"{stored.other_grid} The files of a series must share one grid.")
        table: AnyTable
        if has_windows:
            windows = Windows(stored, fields, series, stride)
            table = WindowTable(windows, Selection.first(len(windows)), windows.outputs, budget)
        else:
            table = Table(stored, Selection.first(len(stored)), stored.outputs, budget)
        self._hold(table, None, lanes, comm.rank, comm.size)
        self._share_if_small(comm)
        if self.rank == 0:
            blocks = table.blocks
            gap = missing_shards(paths, (file.path for file in stored.files))
            crowding = blocks.crowding(self.size, lanes) if lanes else None
            for warning in filter(None, [gap, *table.catalog.doubts, blocks.warning, crowding]):
                warnings.warn(warning, stacklevel=2)
            if stored.other_grid:
                words = f"{stored.other_grid} Their values are taken as they lie."
                warnings.warn(words, OtherGrid, stacklevel=2)

    def _hold(
        self, table: AnyTable, memory: Memory | None, lanes: int | None, rank: int, size: int
    ) -> None:
        self._table, self._memory, self._lanes = table, memory, lanes
        self.rank, self.size = rank, size
        self._crop: Crop | None = None

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        files = len(self._table.catalog.files)
        return f"<ShardedDataset of {len(self):,} rows in {files:,} files: {self.shapes}>"

    @property
    def fields(self) -> dict[str, Field]:
        """Each array of a batch by its name, including those that come with ragged fields."""
        fields = {name: output.field for name, output in self._table.outputs.items()}
        return fields | {name: Field(name) for name in companions(self._table.concatenated)}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row of each field, in the fields' order. A length that varies is -1."""
        shapes = {name: output.shape for name, output in self._table.outputs.items()}
        for name, elements in self._table.concatenated.items():
            shapes |= {name: (-1, *elements.shape), lengths_name(name): (), rows_name(name): (-1,)}
        return shapes

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        """The type of each field in a batch."""
        dtypes = {name: (o.elements or o).dtype for name, o in self._table.outputs.items()}
        return dtypes | dict.fromkeys(companions(self._table.concatenated), COUNT)

    @property
    def streams(self) -> bool:
        """Whether the rows are too many for the memory budget, and are read in each epoch."""
        return not self._table.blocks.is_kept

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
        """This rank's slice, possibly empty, of each global batch of one epoch.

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
        ragged, is_even = self._table.concatenated, self._is_cut_by_size and size > 1
        slots_for = partial(slots_of, rank=rank, size=size, worker=worker, workers=workers)
        supply = self._supplier(plan, readers, size, warns=rank == worker == 0)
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
        """Whole files for this rank and worker, balanced by rows, in the data set's order."""
        rank, size = self._view(rank, size)
        slots_of(0, rank, size, worker, workers)
        catalog = self._table.catalog
        edges = self._table.selection.positions_of(catalog.file_edges).tolist()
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
            Shard(Path(catalog.files[file].path), range(edges[file], edges[file + 1]), self._table)
            for file in sorted(mine)
        ]

    def split(
        self, fraction: float, seed: int = 0, comm: Communicator | None = None
    ) -> tuple["ShardedDataset", "ShardedDataset"]:
        """The rest, and a held-out share: of rows, of trajectories, or the end of a series.

        With `comm` the call is collective, and the ranks share the reading of small parts.
        """
        require_at_least(0, seed=seed)
        return self._split(HoldOut(fraction, seed), comm, self)

    def subset(self, start: int, stop: int, fields: Iterable[str] = ()) -> "ShardedDataset":
        """Rows `start` to `stop - 1`, with only `fields` if given. Rows keep their numbers."""
        start, stop, _ = slice(start, stop).indices(len(self))
        return self._narrowed(Selection(np.array([start]), np.array([stop])), fields)

    def locate(self, row: int) -> tuple[Path, int]:
        """The file that holds a row of `Batch.index`, and the row's number within that file."""
        edges = self._table.catalog.file_edges
        if not 0 <= row < edges[-1]:
            raise IndexError(f"There is no row {row}: the files hold {edges[-1]}.")
        file = int(edges.searchsorted(row, "right")) - 1
        return Path(self._table.catalog.files[file].path), int(row - edges[file])

    def fingerprint(self) -> Fingerprint:
        """Counts and digests that change with any value, but not with the folder or the ranks.

        Data that streams is read once for this, and later only its files that were touched.
        """
        if self.streams:
            digests: Fingerprint = {DIGEST_KEY: digest_in_files(self._table)}
        else:
            digests = digests_in_memory(self._table, self._in_memory())
        memory = self._memory
        read = (memory if isinstance(memory, RowsInMemory) else self._table).read
        return fingerprint(self._table, read) | digests

    def _split(
        self, rule: HoldOut, comm: Communicator | None, longer: "ShardedDataset"
    ) -> tuple["ShardedDataset", "ShardedDataset"]:
        """The held-out part comes from `longer`: the same steps, in windows of any length."""
        others, held_out = split_positions(self._table, longer._table, rule)
        if self.rank == 0 and (warning := warning_of_fraction(self._table, len(others), rule)):
            warnings.warn(warning, stacklevel=3)
        if not self.streams:
            self._share_if_small(comm)
            self._in_memory()
        rooms = self._rooms(len(others), len(held_out))
        rest, valid = (
            self._narrowed(others, room=rooms[0]),
            longer._narrowed(held_out, room=rooms[1]),
        )
        rest._share_if_small(comm)
        valid._share_if_small(comm)
        return rest, valid

    def _view(self, rank: int | None, size: int | None) -> tuple[int, int]:
        return self.rank if rank is None else rank, self.size if size is None else size

    @property
    def _is_cut_by_size(self) -> bool:
        """Rows that stream are read only by the rank whose slots they are in."""
        return bool(self._table.concatenated) and not self.streams

    def _supplier(self, plan: Epoch, readers: int, ranks: int, warns: bool) -> Supply:
        """Its batches hold the rows of concatenated fields apart."""
        blocks, width = self._table.blocks, min(plan.batch_size, len(self))
        lanes = self._lanes or blocks.default_lanes(width)
        warns = warns and plan.shuffle and not self._lanes  # Given ones are judged once.
        if warns and (crowding := blocks.crowding(min(ranks, width), lanes)):
            warnings.warn(crowding, stacklevel=3)
        return partial(self._supply, lanes, readers)

    def _supply(
        self, lanes: int, readers: int, epoch: Epoch, slots: range, steps: range
    ) -> Iterator[Batch]:
        table = self._table
        if not slots:
            return (table.allocate(0) for _ in steps)
        memory = None if self.streams else self._in_memory()
        if isinstance(memory, RowsInMemory):
            return from_memory(memory.rows, epoch, slots, steps, memory.places)
        if isinstance(table, WindowTable):
            server = WindowServer(table, self._crop, epoch, slots, steps)
            return server.streamed(lanes, readers) if memory is None else server.from_memory(memory)
        if epoch.shuffle and table.blocks.fits_in_memory:
            return gathered(table, epoch, slots, steps)
        return stream(table, epoch, slots, steps, lanes, readers)

    def _share_if_small(self, comm: Communicator | None) -> None:
        if comm is None or comm.size == 1 or self.streams or self._memory is not None:
            return
        if isinstance(table := self._table, WindowTable):
            self._memory = table.load_together(comm)
        else:
            self._memory = RowsInMemory(read_together(table, comm))

    def _in_memory(self) -> Memory:
        if self._memory is None and isinstance(table := self._table, WindowTable):
            self._memory = table.load(table.needs(table.selection.rows()))
        elif self._memory is None:
            self._memory = RowsInMemory(self._table.read(0, len(self)))
        return self._memory

    def _rooms(self, first: int, second: int) -> tuple[int, int]:
        """The memory of two parts with so many rows. The smaller gets what the larger leaves."""
        room, row_bytes = self._table.room, self._table.blocks.row_bytes
        if not self.streams or min(first, second) * row_bytes > room:
            return room, room  # They share their rows, or have buffers only in their turn.
        left = max(room - max(first, second) * row_bytes, room // 8, 1)
        return (room, left) if first >= second else (left, room)

    def _narrowed(
        self, positions: Selection, fields: Iterable[str] = (), room: int | None = None
    ) -> "ShardedDataset":
        table, owners = self._table, companions(self._table.concatenated)
        names = [owners.get(name, name) for name in fields] or list(table.outputs)
        for name in names:
            if name not in table.outputs:
                raise InputError(f"There is no field {name!r}. {near_choices(name, table.outputs)}")
        outputs = {name: table.outputs[name] for name in names}
        selection, memory = table.selection.within(positions), self._memory
        if isinstance(memory, RowsInMemory):  # Windows find their steps by number.
            memory = memory.narrowed(positions, names)
        return self._with(
            table.changed(selection=selection, outputs=outputs, room=room or table.room), memory
        )

    def _with(self, table: AnyTable, memory: Memory | None) -> "ShardedDataset":
        other = object.__new__(type(self))  # The files are scanned already.
        other._hold(table, memory, self._lanes, self.rank, self.size)
        return other


@dataclass(frozen=True)
class Shard:
    """One file of a data set, and which of the data set's rows it holds."""

    path: Path
    rows: range
    _table: AnyTable = field(repr=False, compare=False)

    def read(self) -> Batch:
        """All of the file's rows at once, whatever the memory budget."""
        rows = self._table.read(self.rows.start, self.rows.stop)
        return concatenated(rows, self._table.concatenated)
