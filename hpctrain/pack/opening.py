"""Tells which kind of source each path is."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from hpctrain.base.errors import InputError, near_choices
from hpctrain.data.sources.paths import is_data, refuse_repeats
from hpctrain.pack.arrays import (
    DEEPCHEM_INDEX,
    ArraySet,
    ArrayTable,
    NumpyArray,
    deepchem_shards,
    npz_members,
)
from hpctrain.pack.hdf5 import hdf5_sources
from hpctrain.pack.parquet import SUFFIXES, parquet_files, parquet_sources
from hpctrain.pack.source import Choice, PackSource
from hpctrain.pack.table import TableSource
from hpctrain.pack.text import TableFormat


def open_sources(
    paths: Sequence[Path], asked: Choice, table_format: TableFormat, row_axis: int
) -> Iterator[PackSource]:
    """Yield the sources at these paths, in order. Neighbours of one kind may make one source."""
    refuse_repeats(path.absolute() for path in paths)
    for kind, group in groupby(paths, _kind):
        run = list(group)
        if row_axis and kind != "hdf5":
            raise InputError(f"--row_axis is for HDF5 files, and {run[0]} is not one.")
        match kind:
            case "hdf5":
                yield from hdf5_sources(run, asked, row_axis)
            case "npy":
                yield from _npy_sources(run, asked)
            case "npz":
                yield from (ArraySet(str(path), npz_members(path)) for path in run)
            case "deepchem":
                yield from (shard for path in run for shard in deepchem_shards(path))
            case "parquet":
                yield from (part for path in run for part in parquet_sources(path))
            case "text":
                yield from (TableSource(path, table_format) for path in run)


def _kind(path: Path) -> str:
    if path.is_dir():
        if (path / DEEPCHEM_INDEX).exists():
            return "deepchem"
        return (
            "parquet" if parquet_files(path) and not any(map(is_data, path.iterdir())) else "hdf5"
        )
    if not path.exists():
        if path.is_symlink():
            raise InputError(f"{path} is a link that leads to no file. Point it at one.")
        neighbours = (neighbour.name for neighbour in path.parent.glob("*"))
        raise InputError(f"{path} does not exist. {near_choices(path.name, neighbours)}".strip())
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, but pack needs a file that it can reread.")
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        return suffix[1:]
    if suffix in SUFFIXES:
        return "parquet"
    return "hdf5" if is_data(path) else "text"


def _npy_sources(paths: list[Path], asked: Choice) -> list[PackSource]:
    """Open .npy files: those such as x.npy and y.npy side by side, and any others in turn."""
    arrays = [NumpyArray(path) for path in paths]
    stems = [path.stem.lower() for path in paths]
    words = {word.lower() for words in asked.values() for word in words}
    numbered = all(word.isdecimal() for word in words) and bool(words)
    if not numbered and set(stems) & (words | {"x"}) and not arrays[0].dtype.names:
        if len(set(stems)) < len(stems):
            raise InputError("Two .npy files have the same name. Pack each set as an .npz file.")
        return [ArraySet(" ".join(map(str, paths)), {a.path.stem: a for a in arrays})]
    if len({array.shape[1:] for array in arrays}) > 1:
        raise InputError(
            "The rows of the .npy files differ in shape. If the files belong side by side, "
            f"give their names, as in --inputs {paths[0].stem} --targets {paths[-1].stem}."
        )
    return [
        ArrayTable(array) if ArrayTable.fits(array) else ArraySet(str(array.path), {"x": array})
        for array in arrays
    ]
