"""Sources for `pack` that are read through the reader: HDF5, netCDF and Zarr."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hpctrain.base.errors import InputError, listing
from hpctrain.data.batch import Batch
from hpctrain.data.comparing import meanings_of, taken_from_outside
from hpctrain.data.dataset import ShardedDataset
from hpctrain.data.fields import Field
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.windows import Windows
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.hdf5.pandas_tables import PandasBlock
from hpctrain.data.sources.hdf5.source import HDF5
from hpctrain.data.sources.paths import find_files, size_of
from hpctrain.data.sources.scan import scan_files
from hpctrain.pack.source import BLOCK_BYTES, Block, Choice, ColumnType, PackSource, check_width


def hdf5_sources(paths: list[Path], asked: Choice, row_axis: int) -> list[PackSource]:
    """Open the files. Those with one pandas table are tables, unless a path in it is asked for."""
    files = find_files(paths)
    if (table := _only_table(files[0])) and not row_axis:
        words = (word.lstrip("/") for words in asked.values() for word in words)
        if not any(word.startswith((f"{table}/", f"{table}:", "*/")) for word in words):
            return [PandasSource(file, _only_table(file) or table) for file in files]
    return [ReaderSource(listing(paths, most=2), files, row_axis)]


class ReaderSource(PackSource):
    """Files that training could read as they are."""

    noun = "field"

    def __init__(self, name: str, files: list[str], row_axis: int) -> None:
        super().__init__(name, sum(map(size_of, files)))
        self._files, self._row_axis = files, row_axis
        self._outsiders: dict[str, str | None] = {}  # For each field that was scanned.
        with closing(source_of(files[0])) as file:  # Only `find` knows what is read.
            self.columns |= {name: ColumnType(dtype) for name, dtype in file.top_arrays()}

    def find(self, word: str) -> list[str]:
        """Look up any field that the reader knows. A * in its path stands for groups."""
        if word not in self._outsiders:
            data = _open(self._files, [word], self._row_axis)
            self.columns[word] = ColumnType(data.dtypes[word], data.shapes[word])
            self._outsiders[word] = taken_from_outside(data, word)
            if names := meanings_of(data).get(word, {}).get("columns"):
                self.labels[word] = list(names)
            if len(data.shapes) > 1:
                self.notes.append(f"Rows of {word} are padded, and their lengths are not kept.")
        return [word]

    def taken_from_outside(self, name: str) -> str | None:
        return self._outsiders[name]

    def blocks(self, choice: Choice) -> Iterator[Block]:
        fields = (name for names in choice.values() for name in names)
        data = _open(self._files, fields, self._row_axis)
        self.trajectory_starts = self._starts(data)
        for batch in data.batches(self._block_rows(choice), shuffle=False):
            yield Block(self._join(choice, batch.__getitem__), (batch.index[-1] + 1) / len(data))

    def _starts(self, data: ShardedDataset) -> np.ndarray:
        """Return the rows that start a trajectory: a file, a group, or a jump in time."""
        stored = data.reader.table.catalog
        fields = {name: replace(field, steps=range(1)) for name, field in stored.fields.items()}
        with suppress(InputError):  # Then rows are no frames in time.
            stored = Windows(Catalog(scan_files(self._files, fields.values()), fields), fields)
        return np.unique(stored.trajectory_edges)[:-1]


class PandasSource(PackSource):
    """A pandas table, whose columns are chosen like those of a text table."""

    is_table = True
    noun = "column"

    def __init__(self, file: str, table: str) -> None:
        super().__init__(file, Path(file).stat().st_size)
        with closing(HDF5(file)) as source:
            places = source.pandas_columns(table)
        check_width(file, len(places))
        self._outsiders: dict[str, str | None] = {}  # For each block.
        # Each block is read once, however many of its columns are taken.
        self._places = {name: (b.path_in(table), place) for name, (b, place) in places.items()}
        types: dict[str, np.dtype | str] = {}
        for name, (block, _) in places.items():
            path = block.path_in(table)
            if path not in types:
                types[path] = self._type_of(block, path)
            if isinstance(dtype := types[path], str):
                self.unusable[name] = dtype
            else:
                # Like a row's label, times and categories are taken only if they are asked for.
                is_label = block.is_time or bool(block.categories)
                self.columns[name] = ColumnType(dtype, unnamed=is_label)

    def blocks(self, choice: Choice) -> Iterator[Block]:
        paths = (self._places[name][0] for names in choice.values() for name in names)
        data = _open([self.name], paths)
        row_bytes = 8 * sum(int(np.prod(shape)) for shape in data.shapes.values())
        for batch in data.batches(max(1, BLOCK_BYTES // row_bytes), shuffle=False):
            fields = self._join(choice, partial(self._column, batch))
            yield Block(fields, (batch.index[-1] + 1) / len(data))

    def taken_from_outside(self, name: str) -> str | None:
        return self._outsiders[self._places[name][0]]

    def _column(self, batch: Batch, name: str) -> np.ndarray:
        path, place = self._places[name]
        return batch[path].reshape(len(batch.index), -1)[:, place]

    def _type_of(self, block: PandasBlock, path: str) -> np.dtype | str:
        """Return the type of the block's values, or the reason why they cannot be used."""
        if block.is_pickled:
            return "pickled"
        data = _open([self.name], [path])
        self._outsiders[path] = taken_from_outside(data, path)
        return data.dtypes[path]


def _only_table(path: str) -> str | None:
    with closing(source_of(path)) as file:
        return file.only_pandas_table()


def _open(files: list[str], names: Iterable[str], row_axis: int = 0) -> ShardedDataset:
    fields = [Field(name, row_axis=row_axis) for name in names]
    with warnings.catch_warnings(action="ignore"):  # Slow chunks are why the user is here.
        return ShardedDataset(files, fields)
