"""From files, folders and patterns to an ordered list of files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import h5py

from hpctrain.errors import InputError, near_choices

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

# In a folder these are shards, so a damaged one is an error. Other files count if they are HDF5.
SUFFIXES = (".h5", ".hdf5", ".he5", ".nc", ".nc4", ".nxs")


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Sorts `run2` before `run10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def find_files(paths: Paths) -> list[str]:
    """Absolute paths. Named files keep their order; folders and patterns sort naturally."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise InputError("No data was given. Name HDF5 files, folders or patterns.")
    try:
        files = [file for path in given for file in _expand(Path(path).expanduser())]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    file, count = Counter(files).most_common(1)[0]
    if count > 1:
        raise InputError(f"{file} is given {count} times, so its rows would repeat. Give it once.")
    return files


def _expand(path: Path) -> list[str]:
    if path.is_dir():
        return _files_in(path)
    if path.exists():
        return [str(path.absolute())]
    matches = sorted(glob.glob(str(path), recursive=True), key=natural_key)  # noqa: PTH207
    if not matches:
        raise InputError(_nothing_at(path))
    here = Path.cwd()
    return [
        file
        for match in map(here.joinpath, matches)
        for file in (_files_in(match) if match.is_dir() else [str(match)])
    ]


def _files_in(folder: Path) -> list[str]:
    with os.scandir(folder.absolute()) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    shards = [entry for entry in entries if not entry.is_dir() and _is_shard(entry)]
    if shards:
        return [entry.path for entry in sorted(shards, key=lambda e: natural_key(e.name))]
    remedy = (
        f"For those in its subfolders, give a pattern such as '{folder}/**/*.h5'."
        if any(entry.is_dir() for entry in entries)
        else "`hpctrain pack` makes them from tables and arrays."
    )
    raise InputError(f"The folder {folder} holds no HDF5 files. {remedy}")


def _is_shard(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(SUFFIXES) or (entry.is_file() and h5py.is_hdf5(entry.path))


def _nothing_at(path: Path) -> str:
    if not path.parent.is_dir():
        return f"Nothing is at {path}. Check the name of its folder, {path.parent}."
    neighbours = [p.name for p in path.parent.iterdir() if not p.name.startswith(".")]
    choices = near_choices(path.name, sorted(neighbours, key=natural_key))
    return f"No file, folder or pattern matches {path}. {choices or 'Its folder is empty.'}"
