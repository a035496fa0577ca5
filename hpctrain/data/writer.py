"""Writes rows into well-chunked shards, each of which appears only when it is complete."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import h5py
import numpy as np
from numpy.typing import ArrayLike

from hpctrain import atomic
from hpctrain._comm import Communicator
from hpctrain.data.sources.paths import SHARD_NAME
from hpctrain.errors import InputError, listing
from hpctrain.units import parse_size

FORMAT_VERSION = 1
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
        self._attrs = {**(attrs or {}), "hpctrain_format": FORMAT_VERSION}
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
        arrays = {name: _as_rows(name, values) for name, values in fields.items()}
        counts = {len(values) for values in arrays.values()}
        if len(counts) != 1:
            found = listing(f"{name} has {len(values)}" for name, values in arrays.items())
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

    def _plan(self, arrays: dict[str, np.ndarray]) -> None:
        widths = [
            math.prod(a.shape[1:]) * (_TEXT_BYTES if a.dtype.hasobject else a.itemsize)
            for a in arrays.values()
        ]
        most_rows = self._shard_rows or max(1, self._shard_bytes // sum(widths))
        chunk_rows = min(most_rows, max(1, _CHUNK_BYTES // max(widths)))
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
        start = 0
        while start < count:
            if self._shard is None:
                path = atomic.partial_name(self._next_path())
                self._shard = _PartialShard(path, self._chunk, self._filters)
                self._shard.file.attrs.update(self._attrs)
            stop = min(count, start + self._shard_rows - self._shard.rows)
            start += self._shard.take(arrays, start, stop)
            if self._shard.rows == self._shard_rows:
                self.flush()

    def _next_path(self) -> Path:
        return self._folder / f"shard-{self._rank:05}-{self._number:05}.h5"

    def _publish(self, partial: Path) -> Path:
        """Take the next free name. The claim keeps off another writer with the same rank."""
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
    """An open file, and the rows that wait in `chunk` so that HDF5 sees only whole chunks."""

    def __init__(
        self, path: Path, chunk: dict[str, np.ndarray], filters: Mapping[str, object]
    ) -> None:
        # The 1.8 format allows attributes above 64 KiB. Parallel file systems often lack locks.
        self.file = h5py.File(path, "x", libver=("v108", "v110"), locking=False, rdcc_nbytes=0)
        self.path = path
        self.rows = 0
        self._chunk = chunk
        self._chunk_rows = len(next(iter(chunk.values())))
        self._filters = filters
        self._waiting = 0

    def take(self, arrays: dict[str, np.ndarray], start: int, stop: int) -> int:
        """Take as many of these rows as fit the current chunk, and say how many."""
        count = min(stop - start, self._chunk_rows - self._waiting)
        for name, values in arrays.items():
            self._chunk[name][self._waiting : self._waiting + count] = values[start : start + count]
        self._waiting += count
        self.rows += count
        if self._waiting == self._chunk_rows:
            self._store()
        return count

    def finish(self) -> None:
        if self._waiting:
            self._store()
        self.file.close()

    def _store(self) -> None:
        for name, chunk in self._chunk.items():
            values = chunk[: self._waiting]
            if self.rows == self._waiting:
                self.file.create_dataset(
                    name,
                    data=values,
                    dtype=h5py.string_dtype() if values.dtype.hasobject else values.dtype,
                    chunks=values.shape,
                    maxshape=(None, *values.shape[1:]),
                    **self._filters,
                )
            else:
                dataset = self.file[name]
                dataset.resize(self.rows, axis=0)
                dataset[self.rows - self._waiting :] = values
        self._waiting = 0


def _as_rows(name: str, values: ArrayLike) -> np.ndarray:
    """An array of numbers, or an object array of strings."""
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
    """What lies under a mask is not data, so it becomes NaN."""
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
