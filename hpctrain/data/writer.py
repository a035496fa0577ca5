"""Writes rows into well-chunked shards, each of which appears only when it is complete."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.typing import ArrayLike

from hpctrain.base import atomic
from hpctrain.base.collectives import Communicator
from hpctrain.base.errors import InputError, listing
from hpctrain.base.units import parse_size
from hpctrain.data.sizing import edges_of
from hpctrain.data.sources.hdf5.arrays import LENGTHS_ATTRIBUTE
from hpctrain.data.sources.paths import SHARD_NAME

FORMAT_VERSION, RAGGED_FORMAT_VERSION = 1, 2
_CHUNK_BYTES = 256 * 1024
_TEXT_BYTES = 32  # HDF5's reference to a string, and a short string
_FILTERS: dict[str | None, dict[str, object]] = {
    None: {},
    "gzip": {"compression": "gzip", "shuffle": True},
}


class ShardWriter:
    """Appends rows to `folder/shard-RANK-NUMBER.h5`, after any shards that are already there.

    Every rank has its own writer and never communicates: `comm` only gives the `rank`.
    A shard ends at about `shard_size` bytes before compression, or else at `shard_rows` rows.
    The rows of the fields in `ragged` differ in length, and are given as one array each.
    `attrs` are stored in every shard. `paths` lists the shards that this writer has finished.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        comm: Communicator | None = None,
        rank: int | None = None,
        shard_size: int | str = "256MiB",
        shard_rows: int | None = None,
        compression: str | None = None,
        attrs: Mapping[str, object] | None = None,
        ragged: Iterable[str] = (),
    ) -> None:
        if comm is not None and rank is not None:
            raise InputError("Give ShardWriter either comm or rank, not both.")
        if rank is not None and rank < 0:
            raise InputError(f"rank must be 0 or more, not {rank}.")
        if shard_rows is not None and shard_rows < 1:
            raise InputError(f"shard_rows must be 1 or more, not {shard_rows}.")
        if compression not in _FILTERS:
            raise InputError(f"compression must be 'gzip' or None, not {compression!r}.")
        self.paths: list[Path] = []
        self._folder = Path(folder).absolute()
        self._rank = comm.rank if comm is not None else rank or 0
        self._shard_bytes = parse_size(shard_size)
        self._shard_rows = shard_rows or 0
        self._filters = _FILTERS[compression]
        self._ragged = {name: f"{name}_lengths" for name in ragged}
        version = RAGGED_FORMAT_VERSION if self._ragged else FORMAT_VERSION
        self._attrs = {**(attrs or {}), "hpctrain_format": version}
        self._chunk: dict[str, np.ndarray] = {}
        self._shard: _PartialShard | None = None
        self._closed = False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"{self._folder} cannot be a folder: a file is in the way.") from None
        names = filter(None, (SHARD_NAME.fullmatch(path.name) for path in self._folder.iterdir()))
        self._number = max((int(n[2]) + 1 for n in names if int(n[1]) == self._rank), default=0)

    def append(self, /, **fields: ArrayLike) -> None:
        """Copy rows, counted by each field's first axis. The first rows fix shapes and types."""
        if self._closed:
            raise InputError(f"The ShardWriter for {self._folder} is closed.")
        arrays = self._as_arrays(fields)
        rows = {name: len(arrays[self._ragged.get(name, name)]) for name in fields}
        counts = set(rows.values())
        if len(counts) != 1:
            found = listing(f"{name} has {count}" for name, count in rows.items())
            raise InputError(f"append needs fields with equally many rows: {found or 'got none'}.")
        if not (count := counts.pop()):
            return
        if not self._chunk:
            self._plan(arrays)
        self._check(arrays)
        try:
            self._write(arrays, count)
        except BaseException:
            self._abandon()
            raise

    def flush(self) -> None:
        """Finish the current shard now, as at a simulation's checkpoint."""
        if self._shard is None:
            return
        try:
            self._shard.finish()
            self.paths.append(self._publish(self._shard.path))
        except BaseException:
            self._abandon()
            raise
        self._shard = None

    def close(self) -> None:
        """Finish the last shard."""
        self.flush()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._abandon()

    def _as_arrays(self, fields: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the fields as arrays. A ragged field gives two: its elements and its lengths."""
        arrays = {n: _as_rows(n, values) for n, values in fields.items() if n not in self._ragged}
        for name, lengths in self._ragged.items():
            if name not in fields or lengths in fields:
                raise InputError(
                    f"{name} is ragged, so append needs it, and makes {lengths} itself."
                )
            rows = [_as_rows(name, row) for row in fields[name]]
            filled = [row for row in rows if len(row)] or rows or [np.empty(0)]
            if len({row.shape[1:] for row in filled}) > 1:
                raise InputError(f"The rows of {name} may differ only along their first axis.")
            arrays[name] = np.concatenate(filled)
            arrays[lengths] = np.array(list(map(len, rows)), np.int64)
        return arrays

    def _plan(self, arrays: dict[str, np.ndarray]) -> None:
        """Choose the rows per chunk and per shard from the first rows."""
        self._widths = widths = {
            name: math.prod(a.shape[1:]) * (_TEXT_BYTES if a.dtype.hasobject else a.itemsize)
            for name, a in arrays.items()
        }
        most_rows = self._shard_rows or max(1, self._shard_bytes // sum(widths.values()))
        chunk_rows = max(1, _CHUNK_BYTES // max(widths.values()))
        if not self._ragged:
            chunk_rows = min(most_rows, chunk_rows)
            self._shard_rows = self._shard_rows or most_rows - most_rows % chunk_rows
        self._chunk = {n: np.empty((chunk_rows, *a.shape[1:]), a.dtype) for n, a in arrays.items()}

    def _check(self, arrays: dict[str, np.ndarray]) -> None:
        if arrays.keys() != self._chunk.keys():
            raise InputError(
                f"append got the fields {listing(arrays)}, "
                f"but earlier rows have {listing(self._chunk)}."
            )
        for name, new in arrays.items():
            old = self._chunk[name]
            fits = new.dtype.hasobject == old.dtype.hasobject and np.can_cast(new.dtype, old.dtype)
            if not fits or new.shape[1:] != old.shape[1:]:
                raise InputError(
                    f"Rows of {name} are now {_describe(new)}, which does not fit "
                    f"the earlier rows, {_describe(old)}."
                )

    def _write(self, arrays: dict[str, np.ndarray], count: int) -> None:
        edges = {name: edges_of(arrays[lengths]) for name, lengths in self._ragged.items()}
        # How full a shard is counts in rows, or in bytes if only those say when it ends.
        room = self._shard_rows or self._shard_bytes
        filling = rows = np.arange(count + 1)
        if not self._shard_rows:
            filling = np.sum([edges.get(n, rows) * width for n, width in self._widths.items()], 0)
        start = 0
        while start < count:
            if self._shard is None:
                path = atomic.partial_name(self._next_path())
                self._shard = _PartialShard(path, self._chunk, self._filters, self._ragged)
                self._shard.file.attrs.update(self._attrs)
            stop = min(count, int(filling.searchsorted(filling[start] + room - self._shard.filled)))
            for name, values in arrays.items():
                first, last = edges[name][[start, stop]] if name in edges else (start, stop)
                self._shard.columns[name].add(values[first:last])
            self._shard.filled += filling[stop] - filling[start]
            start = stop
            if self._shard.filled >= room:
                self.flush()

    def _next_path(self) -> Path:
        return self._folder / f"shard-{self._rank:05}-{self._number:05}.h5"

    def _publish(self, partial: Path) -> Path:
        """Give a shard the next free name. A claim file keeps off other writers of this rank."""
        while True:
            target = self._next_path()
            self._number += 1
            claim = target.with_name(f".{target.name}.claim")
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                continue
            try:
                if not os.path.lexists(target):
                    atomic.publish(partial, target)
                    return target
            finally:
                claim.unlink()

    def _abandon(self) -> None:
        self._closed = True
        shard, self._shard = self._shard, None
        if shard is not None:
            with suppress(OSError, RuntimeError):  # A full disk fails again here.
                shard.file.close()
            shard.path.unlink(missing_ok=True)


class _PartialShard:
    """A shard that is being written. `ragged` names the dataset of each ragged field's lengths."""

    def __init__(
        self,
        path: Path,
        chunks: Mapping[str, np.ndarray],
        filters: Mapping[str, object],
        ragged: Mapping[str, str],
    ) -> None:
        # The 1.8 format allows attributes above 64 KiB. Parallel file systems often lack locks.
        self.file = h5py.File(path, "x", libver=("v108", "v110"), locking=False, rdcc_nbytes=0)
        self.path, self.filled, self._ragged = path, 0, ragged
        self.columns = {
            name: _Column(self.file, name, one, filters) for name, one in chunks.items()
        }

    def finish(self) -> None:
        for column in self.columns.values():
            column.store()
        for name, lengths in self._ragged.items():
            self.file[name].attrs[LENGTHS_ATTRIBUTE] = lengths
        self.file.close()


class _Column:
    """A dataset, and the values that wait in `chunk` so that HDF5 sees only whole chunks."""

    def __init__(
        self, file: h5py.File, name: str, chunk: np.ndarray, filters: Mapping[str, object]
    ) -> None:
        self._file, self._name, self._chunk, self._filters = file, name, chunk, filters
        self._stored = self._waiting = 0

    def add(self, values: np.ndarray) -> None:
        while count := min(len(values), len(self._chunk) - self._waiting):
            self._chunk[self._waiting : self._waiting + count] = values[:count]
            self._waiting, values = self._waiting + count, values[count:]
            if self._waiting == len(self._chunk):
                self.store()

    def store(self) -> None:
        values = self._chunk[: self._waiting]
        if not self._stored:
            self._file.create_dataset(
                self._name,
                data=values,
                dtype=h5py.string_dtype() if values.dtype.hasobject else values.dtype,
                chunks=(len(values) or 1, *values.shape[1:]),
                maxshape=(None, *values.shape[1:]),
                **self._filters,
            )
        elif self._waiting:
            dataset = self._file[self._name]
            dataset.resize(self._stored + self._waiting, axis=0)
            dataset[self._stored :] = values
        self._stored, self._waiting = self._stored + self._waiting, 0


def _as_rows(name: str, values: ArrayLike) -> np.ndarray:
    """Return the values as an array of numbers, or as an object array of strings."""
    try:
        array = _unmasked(name, values)
    except InputError:
        raise
    except ValueError:
        raise InputError(f"The rows of {name} differ in shape. Pad them to one.") from None
    if not array.ndim:
        raise InputError(f"{name} is one value, but its first axis must count rows: pass [value].")
    if 0 in array.shape[1:]:
        raise InputError(f"The rows of {name} are empty: its shape is {array.shape}.")
    if array.dtype.kind in "biufc":
        return array
    if array.dtype.kind in "OSTU":
        array = array.astype(object)
        if all(_is_text(value) for value in array.flat):
            return array
    raise InputError(f"{name} must hold numbers, or UTF-8 text without NUL characters.")


def _unmasked(name: str, values: ArrayLike) -> np.ndarray:
    """Return the values as a plain array, in which masked values are NaN."""
    rows = values if isinstance(values, list | tuple) else [values]
    if not any(isinstance(row, np.ma.MaskedArray) for row in rows):
        return np.asarray(values)
    array = np.ma.asarray(values) if isinstance(values, np.ndarray) else np.ma.stack(rows)
    if array.dtype.kind in "fc":
        return array.filled(np.nan)
    if np.ma.is_masked(array):
        raise InputError(
            f"{name} has masked values, which are stored as NaN, and {array.dtype} has none. "
            "Give it as floats from the first row on, or fill the masked values."
        )
    return array.data


def _is_text(value: object) -> bool:
    with suppress(UnicodeError):
        text = value.encode() if isinstance(value, str) else value
        return isinstance(text, bytes) and "\0" not in text.decode()
    return False


def _describe(rows: np.ndarray) -> str:
    return f"{'text' if rows.dtype.hasobject else rows.dtype} of shape {rows.shape[1:]}"
