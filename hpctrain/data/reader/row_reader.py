"""The inside of a ShardedDataset: a table, and its rows in memory if they fit."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from hpctrain.base.collectives import Communicator, run_on_all
from hpctrain.base.errors import InputError, near_choices
from hpctrain.data.batch import Batch, view
from hpctrain.data.fields import companions
from hpctrain.data.grids import Crop
from hpctrain.data.order import Epoch, OrderRules
from hpctrain.data.reader.catalog import BatchField, Catalog
from hpctrain.data.reader.checksums import ChecksumPass
from hpctrain.data.reader.digests import DIGEST_KEY, Fingerprint
from hpctrain.data.reader.fingerprint import (
    digest_in_files,
    digests_in_memory,
    fingerprint,
    take_checksums,
)
from hpctrain.data.reader.groups import HoldOut
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.serving import RowsInMemory, Supply, from_memory, gathered, stream
from hpctrain.data.reader.serving_windows import WindowServer
from hpctrain.data.reader.sharing import read_together
from hpctrain.data.reader.splitting import split_positions, warning_of_fraction
from hpctrain.data.reader.window_table import FramePools, WindowTable
from hpctrain.data.reader.windows import Windows

AnyTable = Table | WindowTable
_Memory = RowsInMemory | FramePools


class RowReader:
    """Serves a table's rows, from memory or from the files, and derives readers of parts of it.

    This is what the rest of hpctrain uses of a data set beyond its public methods. Only the
    reader itself touches the rows in memory, and decides which derived readers share them.

    Args:
        table: The rows and fields, with their read plan.
        lanes: The lanes that the user asked for, if any.
        memory: The rows, if they have been read already.
        crop: The patch that is served of each row, if not all of it.
        earlier: Rows that were read when the files were fewer, under the same numbers.
    """

    def __init__(
        self,
        table: AnyTable,
        lanes: int | None = None,
        memory: _Memory | None = None,
        crop: Crop | None = None,
        earlier: Sequence[Batch] = (),
    ) -> None:
        self.table, self._lanes, self._memory, self._crop = table, lanes, memory, crop
        self._earlier = earlier

    @property
    def streams(self) -> bool:
        """Whether the rows are too many for the memory budget, and are read in each epoch."""
        return not self.table.blocks.is_kept

    @property
    def is_cut_by_size(self) -> bool:
        """Whether ranks get equally many elements of ragged rows, and not equally many rows.

        That needs the whole global batch on every rank, which data that streams does not give.
        """
        return bool(self.table.concatenated) and not self.streams

    @property
    def windows(self) -> WindowTable:
        """The table of a data set that is known to have windows."""
        assert isinstance(self.table, WindowTable)
        return self.table

    def supply(self, epoch: Epoch, readers: int, ranks: int, warns: bool) -> Supply:
        """Return the source of an epoch's batches, in which ragged rows are still apart."""
        blocks, width = self.table.blocks, min(epoch.batch_size, len(self.table))
        lanes = self._lanes or blocks.default_lanes(width)
        # Lanes that the user gave were judged when the data was opened.
        warns = warns and epoch.shuffle and not self._lanes
        if warns and (crowding := blocks.crowding(min(ranks, width), lanes)):
            warnings.warn(crowding, stacklevel=3)
        return partial(self._batches, lanes, readers)

    def read_windows(self, positions: range, frames: Mapping[str, range | None]) -> Batch:
        """Return these frames of some fields for a few windows, from memory if they are there."""
        table, memory = self.windows.only(frames), self._memory_unless_streaming()
        assert not isinstance(memory, RowsInMemory)
        rows = table.selection.rows_at(np.array(positions))
        return table.cut(memory or table.load(table.needs(rows)), rows)

    def share_if_small(self, comm: Communicator | None) -> None:
        """Read rows that fit the budget now, into one copy for each node. Collective."""
        if comm is None or comm.size == 1 or self.streams or self._memory is not None:
            return
        if isinstance(self.table, WindowTable):
            self._memory = self.table.load_together(comm)
        else:
            self._memory = RowsInMemory(read_together(self.table, comm, self._take_head()))

    def pin_values(self, comm: Communicator, this_pass: ChecksumPass) -> None:
        """Read the rows into memory or take their checksums, so a touch is harmless. Collective."""
        if not self.streams:
            run_on_all(comm, self._in_memory)
        elif not self.table.catalog.stored.digests:
            take_checksums(self.table, comm, this_pass)

    def fingerprint(self) -> Fingerprint:
        """Return the counts and digests that tell these rows from any others."""
        digests: Fingerprint = {}
        if not self.streams:
            digests = digests_in_memory(self.table, self._in_memory())
        elif not self.table.catalog.stored.digests:
            digests = {DIGEST_KEY: digest_in_files(self.table)}
        read = (self._memory if isinstance(self._memory, RowsInMemory) else self.table).read
        return fingerprint(self.table, read) | digests

    def of_table(self, table: AnyTable, earlier: Sequence["RowReader"] = ()) -> "RowReader":
        """Return a reader of another table, which shares no memory with this one.

        It copies what the `earlier` readers hold, whose files must be the first of the table's.
        """
        held = [one._memory.rows for one in earlier if isinstance(one._memory, RowsInMemory)]
        return RowReader(table, self._lanes, earlier=held)

    def with_rules(self, rules: OrderRules, comm: Communicator) -> "RowReader":
        """Return a reader of the same rows in another version of the order. Collective."""
        other = RowReader(self.table.changed(rules=rules), self._lanes, self._memory)
        other.share_if_small(comm)
        return other

    def with_catalog(
        self, catalog: Catalog | Windows, has_same_values: bool, comm: Communicator
    ) -> "RowReader":
        """Return a reader of the same rows as another catalog arranges them. Collective."""
        outputs = {name: catalog.outputs[name] for name in self.table.outputs}
        table = self.table.changed(catalog=catalog, outputs=outputs)
        other = RowReader(table, self._lanes, self._memory if has_same_values else None)
        other.share_if_small(comm)
        if self._memory is not None and not other.streams:  # It stays independent of its files.
            run_on_all(comm, other._in_memory)
        return other

    def with_outputs(self, outputs: Mapping[str, BatchField]) -> "RowReader":
        """Return a reader of some fields or frames of the same rows, in the same memory."""
        table = self.table.changed(outputs=outputs)
        return RowReader(table, self._lanes, self._memory_unless_streaming())

    def cropped(self, crop: Crop) -> "RowReader":
        """Return a reader that serves a patch of each row, from the same memory."""
        return RowReader(self.table, self._lanes, self._memory_unless_streaming(), crop)

    def narrowed(
        self, positions: Selection, fields: Iterable[str] = (), room: int | None = None
    ) -> "RowReader":
        """Return a reader of the rows at `positions`, with only `fields` if any are given."""
        table, owners = self.table, companions(self.table.concatenated)
        names = [owners.get(name, name) for name in fields] or list(table.outputs)
        for name in names:
            if name not in table.outputs:
                raise InputError(f"There is no field {name!r}. {near_choices(name, table.outputs)}")
        outputs = {name: table.outputs[name] for name in names}
        selection, memory = table.selection.within(positions), self._memory
        if isinstance(memory, RowsInMemory):  # Windows find their frames by number.
            memory = memory.narrowed(positions, names)
        part = table.changed(selection=selection, outputs=outputs, room=room or table.room)
        earlier = self._earlier if part.blocks.is_kept else ()
        return RowReader(part, self._lanes, memory, earlier=earlier)

    def split(
        self, rule: HoldOut, comm: Communicator | None, longer: "RowReader", warns: bool
    ) -> tuple["RowReader", "RowReader"]:
        """Return readers of the training rows and of the held-out rows. Collective with `comm`.

        The held-out rows come from `longer`, which has the same frames in windows of any length.
        """
        others, held_out = split_positions(self.table, longer.table, rule)
        if warns and (warning := warning_of_fraction(self.table, len(others), rule)):
            warnings.warn(warning, stacklevel=3)
        if not self.streams:
            self.share_if_small(comm)
            self._in_memory()
        rooms = self._rooms(len(others), len(held_out))
        rest, valid = self.narrowed(others, room=rooms[0]), longer.narrowed(held_out, room=rooms[1])
        rest.share_if_small(comm)
        valid.share_if_small(comm)
        return rest, valid

    def _batches(
        self, lanes: int, readers: int, epoch: Epoch, slots: range, steps: range
    ) -> Iterator[Batch]:
        table = self.table
        if not slots:
            return (table.allocate(0) for _ in steps)
        memory = self._memory_unless_streaming()
        if isinstance(memory, RowsInMemory):
            return from_memory(memory.rows, epoch, slots, steps, memory.places)
        if isinstance(table, WindowTable):
            server = WindowServer(table, self._crop, epoch, slots, steps)
            return server.streamed(lanes, readers) if memory is None else server.from_memory(memory)
        if epoch.shuffle and table.blocks.fits_in_memory:
            return gathered(table, epoch, slots, steps)
        return stream(table, epoch, slots, steps, lanes, readers)

    def _memory_unless_streaming(self) -> _Memory | None:
        return None if self.streams else self._in_memory()

    def _in_memory(self) -> _Memory:
        """Return the rows in memory, and read them first if that has not been done."""
        if self._memory is None:
            table = self.table
            if isinstance(table, WindowTable):
                self._memory = table.load(table.needs(table.selection.rows()))
            else:
                rows, known = table.allocate(len(table)), 0
                if (head := self._take_head()) is not None:
                    known = len(head.index)
                    rows.index[:known] = head.index
                    for name, values in rows.items():
                        values[:known] = head[name]
                table.read_into(view(rows, known, len(table)), known)
                self._memory = RowsInMemory(rows)
        return self._memory

    def _take_head(self) -> Batch | None:
        """Return the earlier rows with which the table begins, if any, and forget the others."""
        table, earlier, self._earlier = self.table, self._earlier, ()
        forms = {name: (output.shape, output.dtype) for name, output in table.outputs.items()}
        for rows in earlier:
            count = len(rows.index)
            if (
                {name: (values.shape[1:], values.dtype) for name, values in rows.items()} == forms
                and count in table.blocks.edges
                and np.array_equal(rows.index, table.selection.rows_at(np.arange(count)))
            ):
                return rows
        return None

    def _rooms(self, first: int, second: int) -> tuple[int, int]:
        """Divide the memory between two parts of so many rows. The larger part chooses first."""
        room, row_bytes = self.table.room, self.table.blocks.row_bytes
        if not self.streams or min(first, second) * row_bytes > room:
            return room, room  # They share their rows, or have buffers only in their turn.
        left = max(room - max(first, second) * row_bytes, room // 8, 1)
        return (room, left) if first >= second else (left, room)
