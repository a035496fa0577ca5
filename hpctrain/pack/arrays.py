"""NumPy files and DeepChem's DiskDataset folders, read a few rows at a time and never unpickled."""

import json
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from hpctrain.base.errors import InputError, listing
from hpctrain.pack.source import BLOCK_BYTES, Block, Choice, ColumnType, PackSource, check_width
from hpctrain.pack.text import TableFormat, TextFile

_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)
DEEPCHEM_INDEX = "metadata.csv.gzip"
_DEEPCHEM_ARRAYS: tuple[str, ...] = ("X", "y", "w", "ids")


class NumpyArray:
    """A .npy file, or a member of an .npz file."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path = path
        self._member = member
        with self._open() as stream:
            self.shape, self._by_columns, self.dtype = _read_header(stream)

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        total, *row_shape = self.shape
        with self._open() as stream, ExitStack() as stack:
            _read_header(stream)
            if self._by_columns:
                if self._member:  # A row is spread over the whole member, which cannot be mapped.
                    copy = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, copy)
                    copy.seek(0)
                    stream = copy
                whole = np.memmap(stream, self.dtype, "r", stream.tell(), self.shape, "F")
                yield from (
                    np.array(whole[start : start + rows]) for start in range(0, total, rows)
                )
                return
            for start in range(0, total, rows):
                shape = (min(rows, total - start), *row_shape)
                size = math.prod(shape) * self.dtype.itemsize
                if len(data := stream.read(size)) < size:
                    raise EOFError("the file is cut short")
                yield np.frombuffer(data, self.dtype).reshape(shape)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with _reading(self.path):
            if self._member is None:
                with self.path.open("rb") as stream:
                    yield stream
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(self._member) as stream:
                    yield stream


def npz_members(path: Path) -> dict[str, NumpyArray]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
    return {name.removesuffix(".npy"): NumpyArray(path, name) for name in names}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"{path} cannot be read as a NumPy file: {error}") from None


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


class ArraySet(PackSource):
    """Arrays whose rows belong together, such as x and y."""

    def __init__(self, name: str, arrays: Mapping[str, NumpyArray]) -> None:
        paths = {array.path for array in arrays.values()}
        super().__init__(name, sum(path.stat().st_size for path in paths))
        self._arrays = arrays
        for key, array in arrays.items():
            if array.dtype.hasobject:
                self.unusable[key] = "pickled"
            elif array.dtype.kind not in "biufSU":
                self.unusable[key] = "neither real numbers nor text"
            elif not array.shape or 0 in array.shape[1:]:
                self.unusable[key] = "not made of rows"
            else:
                self.columns[key] = ColumnType(array.dtype, array.shape[1:])

    def blocks(self, choice: Choice) -> Iterator[Block]:
        arrays = {name: self._arrays[name] for names in choice.values() for name in names}
        total, *other_totals = {array.shape[0] for array in arrays.values()}
        if other_totals:
            counts = listing(f"{name} has {array.shape[0]:,}" for name, array in arrays.items())
            raise InputError(f"{self.name}: the arrays differ in their rows: {counts}.")
        done = 0
        streams = [array.blocks(self._block_rows(choice)) for array in arrays.values()]
        for parts in zip(*streams, strict=True):
            done += len(parts[0])
            by_name = dict(zip(arrays, parts, strict=True))
            yield Block(self._join(choice, by_name.__getitem__), done / total)


class ArrayTable(PackSource):
    """One array as a table: a matrix with columns numbered from 1, or a structured array."""

    is_table = True
    noun = "column"

    def __init__(self, array: NumpyArray) -> None:
        super().__init__(str(array.path), array.path.stat().st_size)
        self._array = array
        if array.dtype.names:
            members = {name: array.dtype[name] for name in array.dtype.names}
            self.columns = {name: ColumnType(m.base, m.shape) for name, m in members.items()}
        else:
            check_width(self.name, array.shape[1])
            self.columns = {str(i + 1): ColumnType(array.dtype) for i in range(array.shape[1])}
            self.notes.append("The array's columns are numbered from 1.")

    @staticmethod
    def fits(array: NumpyArray) -> bool:
        return not array.dtype.hasobject and len(array.shape) == (1 if array.dtype.names else 2)

    def blocks(self, choice: Choice) -> Iterator[Block]:
        row_bytes = len(self.columns) * 8 + self._array.dtype.itemsize
        position = {name: index for index, name in enumerate(self.columns)}
        places = {field: np.array([position[n] for n in names]) for field, names in choice.items()}
        done = 0
        for rows in self._array.blocks(max(1, BLOCK_BYTES // row_bytes)):
            done += len(rows)
            if rows.dtype.names:
                fields = self._join(choice, rows.__getitem__)
            else:
                fields = {f: rows[:, at[0] if f == "ids" else at] for f, at in places.items()}
            yield Block(fields, done / self._array.shape[0])


def deepchem_shards(folder: Path) -> list[PackSource]:
    """Return a source for each shard that a DiskDataset lists."""
    index = folder / DEEPCHEM_INDEX
    header, *rows = [r.cells for r in TextFile(index, TableFormat()).records(",")] or [[]]
    if "X" not in header:
        raise InputError(f"{index} has no column X, so it does not list a DiskDataset's shards.")
    tasks = _task_names(folder / "tasks.json")
    shards: list[PackSource] = []
    for number, row in enumerate(rows):
        # Old releases wrote whole paths, which are wrong once the folder has moved.
        files = {
            key: folder / Path(cell).name for key, cell in zip(header, row, strict=False) if cell
        }
        arrays = {key: NumpyArray(files[key]) for key in _DEEPCHEM_ARRAYS if key in files}
        if "X" in arrays and arrays["X"].shape[:1] == (0,):
            continue
        shard = ArraySet(f"{folder} (shard {number})", arrays)
        if "y" in shard.columns and shard.columns["y"].width == len(tasks):
            shard.labels["y"] = tasks
        shards.append(shard)
    return shards


def _task_names(path: Path) -> list[str]:
    try:
        return [str(task) for task in json.loads(path.read_bytes())] if path.exists() else []
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a list of task names: {error}") from None
