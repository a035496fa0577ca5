"""Tells which kind of source each path is. HDF5 files go through the reader that training uses."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import h5py

from hpctrain.data.dataset import ShardedDataset
from hpctrain.data.fields import Field
from hpctrain.data.sources.hdf5.files import open_file, root_of
from hpctrain.data.sources.paths import find_files, is_data, natural_key, refuse_repeats
from hpctrain.errors import InputError, listing, near_choices
from hpctrain.pack.arrays import (
    DEEPCHEM_INDEX,
    ArrayTable,
    NamedArrays,
    NumpyArray,
    deepchem_shards,
    npz_members,
)
from hpctrain.pack.source import Block, Choice, ColumnType, PackSource
from hpctrain.pack.table import TableSource
from hpctrain.pack.text import TableFormat


def open_sources(
    paths: Sequence[Path], asked: Choice, table_format: TableFormat, row_axis: int
) -> Iterator[PackSource]:
    """The sources at these paths, in order. Neighbours of one kind may make one source."""
    refuse_repeats(path.resolve() for path in paths)
    for kind, group in groupby(paths, _kind):
        run = list(group)
        if row_axis and kind != "hdf5":
            raise InputError(f"--row_axis is for HDF5 files, and {run[0]} is not one.")
        match kind:
            case "hdf5":
                yield ReaderSource(run, row_axis)
            case "npy":
                yield from _npy_sources(run, asked)
            case "npz":
                yield from (NamedArrays(str(path), npz_members(path)) for path in run)
            case "deepchem":
                yield from (shard for path in run for shard in deepchem_shards(path))
            case "text":
                yield from (TableSource(path, table_format) for path in run)


def _kind(path: Path) -> str:
    if path.is_dir():
        return "deepchem" if (path / DEEPCHEM_INDEX).exists() else "hdf5"
    if not path.exists():
        neighbours = (neighbour.name for neighbour in path.parent.glob("*"))
        raise InputError(f"{path} does not exist. {near_choices(path.name, neighbours)}".strip())
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, but pack needs a file that it can reread.")
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        return suffix[1:]
    return "hdf5" if is_data(path) else "text"


def _npy_sources(paths: list[Path], asked: Choice) -> list[PackSource]:
    """Files such as x.npy and y.npy stand side by side. Any others follow one another."""
    arrays = [NumpyArray(path) for path in paths]
    stems = [path.stem.lower() for path in paths]
    words = {word.lower() for words in asked.values() for word in words}
    numbered = all(word.isdecimal() for word in words) and bool(words)
    if not numbered and set(stems) & (words | {"x"}) and not arrays[0].dtype.names:
        if len(set(stems)) < len(stems):
            raise InputError("Two .npy files have the same name. Pack each set as an .npz file.")
        return [NamedArrays(" ".join(map(str, paths)), {a.path.stem: a for a in arrays})]
    if len({array.shape[1:] for array in arrays}) > 1:
        raise InputError(
            "The rows of the .npy files differ in shape. If the files belong side by side, "
            f"give their names, as in --inputs {paths[0].stem} --targets {paths[-1].stem}."
        )
    return [
        ArrayTable(array) if ArrayTable.fits(array) else NamedArrays(str(array.path), {"x": array})
        for array in arrays
    ]


class ReaderSource(PackSource):
    """Files that training could read as they are."""

    noun = "field"

    def __init__(self, paths: list[Path], row_axis: int) -> None:
        self._files = find_files(paths)
        super().__init__(listing(paths, most=2), sum(Path(f).stat().st_size for f in self._files))
        self._row_axis = row_axis
        self._scanned: set[str] = set()
        root = root_of(open_file(self._files[0]))
        for name in sorted(root, key=natural_key):
            if isinstance(dataset := root.get(name), h5py.Dataset) and dataset.shape:
                self.columns[name] = ColumnType(dataset.dtype)  # Only `find` knows what is read.

    def find(self, word: str) -> list[str]:
        """Any field that the reader knows, in whose paths * stands for groups."""
        if word not in self._scanned:
            data = self._open([word])
            self.columns[word] = ColumnType(data.dtypes[word], data.shapes[word])
            self._scanned.add(word)
            if len(data.shapes) > 1:
                self.notes.append(f"Rows of {word} are padded, and their lengths are not kept.")
        return [word]

    def blocks(self, choice: Choice) -> Iterator[Block]:
        data = self._open(name for names in choice.values() for name in names)
        for batch in data.batches(self._block_rows(choice), shuffle=False):
            yield Block(self._join(choice, batch.__getitem__), (batch.index[-1] + 1) / len(data))

    def _open(self, names: Iterable[str]) -> ShardedDataset:
        fields = [Field(name, row_axis=self._row_axis) for name in names]
        with warnings.catch_warnings(action="ignore"):  # Slow chunks are why the user is here.
            return ShardedDataset(self._files, fields)
