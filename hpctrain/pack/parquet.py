"""Parquet tables, read a few rows at a time."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.base.extras import require_extra
from hpctrain.data.sources.source import natural_key
from hpctrain.pack.source import Block, Choice, ColumnType, PackSource, check_width

SUFFIXES = (".parquet", ".pq", ".parq")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class ParquetSource(PackSource):
    """A Parquet file as a source. A column of equally long lists counts as that many numbers.

    Args:
        partition: The value of each column by which the file's folder is partitioned.
    """

    is_table = True
    noun = "column"

    def __init__(self, path: Path, partition: Mapping[str, np.ndarray]) -> None:
        super().__init__(str(path), path.stat().st_size)
        self._arrow = require_extra("pyarrow", "parquet", f"Reading {path}")
        with self._opened() as file:
            schema = file.schema_arrow
            check_width(path, len(schema))
            if len(set(schema.names)) < len(schema):
                raise InputError(f"{path} has two columns of one name. Rename one.")
            first, whole = next(file.iter_batches(1), None), _without_nulls(file.metadata)
        self.has_rows = bool(first)
        self._partition = {n: value for n, value in partition.items() if n not in schema.names}
        if not first:
            return
        index = _index_columns(schema)
        for column in schema:
            if found := self._type_of(column.type, first[column.name], column.name in whole):
                is_index = column.name in index or column.name.startswith("__index_level_")
                self.columns[column.name] = ColumnType(*found, unnamed=is_index)
            else:
                self.unusable[column.name] = "neither numbers nor text"
        for name, value in self._partition.items():
            self.columns[name] = ColumnType(value.dtype)

    def blocks(self, choice: Choice) -> Iterator[Block]:
        names, done = list({name: None for some in choice.values() for name in some}), 0
        stored = [name for name in names if name not in self._partition]
        with self._opened() as file:
            for batch in file.iter_batches(self._block_rows(choice), columns=stored):
                arrays = {name: self._values(name, batch[name], done) for name in stored}
                arrays |= {n: np.repeat(value, len(batch)) for n, value in self._partition.items()}
                done += len(batch)
                yield Block(self._join(choice, arrays.__getitem__), done / file.metadata.num_rows)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        parquet = require_extra("pyarrow.parquet", "parquet", f"Reading {self.name}")
        try:
            with Path(self.name).open("rb") as stream:  # pyarrow might take a name for a URL
                yield parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
        except (self._arrow.ArrowException, OSError) as error:
            raise InputError(f"{self.name} cannot be read as Parquet: {error}") from None

    def _type_of(
        self, kind: Any, first: Any, is_whole: bool
    ) -> tuple[np.dtype, tuple[int, ...]] | None:
        types = self._arrow.types
        if types.is_dictionary(kind):
            return self._type_of(kind.value_type, first.dictionary_decode(), is_whole)
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            inner = self._type_of(kind.value_type, elements := first.flatten(), False)
            if inner and not inner[0].hasobject and len(elements):
                return inner[0], (len(elements) // len(first), *inner[1])
        elif types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
            return np.dtype(object), ()
        elif types.is_floating(kind) or (
            is_whole and (types.is_integer(kind) or types.is_boolean(kind))
        ):
            return np.dtype(kind.to_pandas_dtype()), ()
        elif types.is_integer(kind) or types.is_boolean(kind) or types.is_decimal(kind):
            return np.dtype(float), ()  # which has NaN for those that are missing
        return None

    def _values(self, name: str, array: Any, rows_before: int) -> np.ndarray:
        column, rows = self.columns[name], len(array)
        if self._arrow.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if not column.numeric:
            return np.array([text or "" for text in array.to_pylist()], object)
        for side in column.shape:
            lengths = array.value_lengths().to_numpy(zero_copy_only=False)
            if (lengths != side).any():
                odd = np.argmax(lengths != side)
                raise InputError(
                    f"{self.name}, row {rows_before + odd * rows // len(array)}: the list in "
                    f"{name} is not {side} long, as the first is. Pad the lists to one length."
                )
            array = array.flatten()
        array = array.cast(self._arrow.from_numpy_dtype(column.dtype), safe=False)
        return array.to_numpy(zero_copy_only=False).reshape(rows, *column.shape)


def parquet_files(path: Path) -> list[Path]:
    """Return the file itself, or the Parquet files in a folder and its partitions, as year=2020."""
    if not path.is_dir():
        return [path]
    files = []
    for entry in sorted(path.glob("[!._]*"), key=lambda part: natural_key(part.name)):
        if entry.is_dir() and "=" in entry.name:
            files += parquet_files(entry)
        elif entry.suffix.lower() in SUFFIXES and entry.is_file():
            files.append(entry)
    return files


def parquet_sources(path: Path) -> list[ParquetSource]:
    """Open a file, or those parts of a folder that have rows."""
    files = parquet_files(path)
    partitions = [_partition_of(file.relative_to(path)) for file in files]
    for name in dict.fromkeys(name for partition in partitions for name in partition):
        values = _typed([partition.get(name) for partition in partitions])
        for number, partition in enumerate(partitions):
            partition[name] = values[number : number + 1]
    sources = [source for source in map(ParquetSource, files, partitions) if source.has_rows]
    if not sources:
        raise InputError(f"There are no rows in {path}.")
    return sources


def _partition_of(part: Path) -> dict[str, Any]:
    """Return the texts that the folders of a part give to columns, or None for no value."""
    pairs = (folder.split("=", 1) for folder in part.parent.parts)
    return {unquote(name): None if text == _NO_VALUE else unquote(text) for name, text in pairs}


def _typed(texts: list[str | None]) -> np.ndarray:
    """Return the values of a partition's column as whole numbers, as floats, or else as text."""
    for dtype in (np.int64, np.float64):
        with suppress(ValueError, OverflowError):
            return np.array(["nan" if text is None else text for text in texts]).astype(dtype)
    return np.array([text or "" for text in texts], object)


def _index_columns(schema: Any) -> list[object]:
    """Return the names of the columns in which pandas has stored a table's index."""
    with suppress(ValueError, KeyError, TypeError):
        return list(json.loads((schema.metadata or {})[b"pandas"])["index_columns"])
    return []


def _without_nulls(metadata: Any) -> set[str]:
    """Return the columns that have no missing values, by the file's statistics."""
    has_nulls: dict[str, bool] = {}
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            may = not chunk.statistics or chunk.statistics.null_count != 0
            has_nulls[chunk.path_in_schema] = has_nulls.get(chunk.path_in_schema, False) or may
    return {name for name, may in has_nulls.items() if not may}
