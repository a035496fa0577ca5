"""Turns files, folders and patterns into an ordered list of files."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import count
from pathlib import Path

from hpctrain.base.errors import InputError, listing, near_choices
from hpctrain.base.options import checked_path
from hpctrain.data.sources.formats import SOURCES
from hpctrain.data.sources.source import natural_key

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


SHARD_NAME = re.compile(r"shard-(\d+)-(\d+)\.h5")
# `pack` keeps this folder among the shards for as long as they are neither all old nor all new.
REPLACING = ".pack.replaced"


def find_files(paths: Paths) -> list[str]:
    """Return absolute paths. Named files keep their order; folders and patterns sort naturally."""
    given = as_paths(paths)
    if not given:
        raise InputError("No data was given. Name HDF5 files, folders or patterns.")
    try:
        files = [file for path in given for file in _expand(path)]
        parts = map(os.path.split, files)
        for folder in {folder for folder, name in parts if SHARD_NAME.fullmatch(name)}:
            _require_whole(Path(folder))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    refuse_repeats(files)
    return files


def as_paths(paths: Paths) -> list[Path]:
    """Return one path or many as a list, with `~` expanded."""
    is_many = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    return [_as_path(path) for path in (paths if is_many else [paths])]  # type: ignore[union-attr]


def identity(path: str | Path) -> Hashable:
    """Return a key that is equal for all names of one file, within one process."""
    try:
        status = os.stat(path)  # noqa: PTH116  (pathlib would take longer than the call)
    except OSError:
        return path  # Whoever opens it says why that fails.
    # Some file systems that are not on a disk number no file.
    return (status.st_dev, status.st_ino) if status.st_ino else Path(path).resolve()


def size_of(path: str) -> int:
    """Return the size of a file, or of all files in a store."""
    files = Path(path).rglob("*") if Path(path).is_dir() else [Path(path)]
    return sum(file.stat().st_size for file in files if file.is_file())


def refuse_repeats(files: Iterable[str | Path]) -> None:
    """Refuse a file that is given twice, under any name."""
    names = defaultdict(list)
    for file in files:
        names[identity(file)].append(str(file))
    first, *others = max(names.values(), key=len)
    if others:
        aliases = [name for name in dict.fromkeys(others) if name != first]
        also = f" (also as {listing(aliases, most=3)})" if aliases else ""
        raise InputError(
            f"{first} is given {len(others) + 1} times{also}, so its rows would repeat. "
            "Give it once."
        )


def files_without(paths: Paths, others: Paths) -> tuple[list[str], list[str]]:
    """Return the files at `paths` that are not at `others` under any name, and those that are."""
    theirs = set(map(identity, find_files(others)))
    is_shared = {file: identity(file) in theirs for file in find_files(paths)}
    return [f for f in is_shared if not is_shared[f]], [f for f in is_shared if is_shared[f]]


def missing_shards(paths: Paths, files: Iterable[str]) -> str | None:
    """Return a warning if the shards' numbers have a gap, in a folder that was given whole."""
    whole = {str(path.absolute()) for path in as_paths(paths)}
    numbers = defaultdict(set)
    for folder, name in map(os.path.split, files):
        if folder in whole and (shard := SHARD_NAME.fullmatch(name)):
            numbers[folder, shard[1]].add(int(shard[2]))
    for (folder, rank), present in numbers.items():
        if missing := max(present) + 1 - len(present):
            first = next(number for number in count() if number not in present)
            return (
                f"{folder} lacks {missing:,} of its shards, from shard-{rank}-{first:05}.h5 on. "
                f"Copy or write them again. If they are left out on purpose, give '{folder}/*.h5'."
            )
    return None


def is_data(entry: Path | os.DirEntry[str]) -> bool:
    """Whether some source reads this. A folder may be one store, and not a list of files."""
    return any(source.recognises(entry) for source in SOURCES)


def _as_path(path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"{path!r} is not a path. Name HDF5 files, folders or patterns.")
    return Path(checked_path(os.fsdecode(path)))


def _require_whole(folder: Path) -> None:
    if (folder / REPLACING).exists():
        raise InputError(
            f"{folder} holds only some of its shards: a pack is replacing them, or was killed "
            f"while it did. If none is running, delete {folder / REPLACING} and pack again."
        )


def _expand(path: Path) -> list[str]:
    matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    if not matches:
        raise InputError(_nothing_at(path))
    files = []
    for match in map(Path, sorted(matches, key=natural_key)):
        if match == path and (path.is_fifo() or path.is_char_device()):  # Opening one may block.
            raise InputError(f"{match} is a pipe or a device. Save its contents as a file.")
        is_folder = match.is_dir() and not is_data(match)
        files += _files_in(match) if is_folder else [str(match.absolute())]
    return files


def _files_in(folder: Path) -> list[str]:
    with os.scandir(folder.absolute()) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    shards = [entry for entry in entries if is_data(entry)]
    if shards:
        return [entry.path for entry in sorted(shards, key=lambda e: natural_key(e.name))]
    _require_whole(folder)
    remedy = (
        f"For those in its subfolders, give a pattern such as '{folder}/**/*.h5'."
        if any(entry.is_dir() for entry in entries)
        else "`hpctrain pack` makes them from tables and arrays."
    )
    raise InputError(
        f"The folder {folder} holds no HDF5 files, netCDF files or Zarr stores. {remedy}"
    )


def _nothing_at(path: Path) -> str:
    if not path.parent.is_dir():
        return f"Nothing is at {path}. Check the name of its folder, {path.parent}."
    neighbours = [p.name for p in path.parent.iterdir() if not p.name.startswith(".")]
    choices = near_choices(path.name, sorted(neighbours, key=natural_key))
    return f"No file, folder or pattern matches {path}. {choices or 'Its folder is empty.'}"
