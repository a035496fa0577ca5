"""From files, folders and patterns to an ordered list of files."""

import glob
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from hpctrain.data.sources.formats import SOURCES
from hpctrain.data.sources.source import natural_key
from hpctrain.errors import InputError, near_choices

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_files(paths: Paths) -> list[str]:
    """Absolute paths. Named files keep their order; folders and patterns sort naturally."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise InputError("No data was given. Name HDF5 files, folders or patterns.")
    try:
        files = [file for path in given for file in _expand(Path(path).expanduser())]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    refuse_repeats(files)
    return files


def refuse_repeats(files: Iterable[str | Path]) -> None:
    """No file may be given twice."""
    [(file, count)] = Counter(files).most_common(1)
    if count > 1:
        raise InputError(f"{file} is given {count} times, so its rows would repeat. Give it once.")


def is_data(entry: Path | os.DirEntry[str]) -> bool:
    """Whether some source reads this. A folder may be one store, and not a list of files."""
    return any(source.recognises(entry) for source in SOURCES)


def _expand(path: Path) -> list[str]:
    matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    if not matches:
        raise InputError(_nothing_at(path))
    files = []
    for match in map(Path, sorted(matches, key=natural_key)):
        is_folder = match.is_dir() and not is_data(match)
        files += _files_in(match) if is_folder else [str(match.absolute())]
    return files


def _files_in(folder: Path) -> list[str]:
    with os.scandir(folder.absolute()) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    shards = [entry for entry in entries if is_data(entry)]
    if shards:
        return [entry.path for entry in sorted(shards, key=lambda e: natural_key(e.name))]
    remedy = (
        f"For those in its subfolders, give a pattern such as '{folder}/**/*.h5'."
        if any(entry.is_dir() for entry in entries)
        else "`hpctrain pack` makes them from tables and arrays."
    )
    raise InputError(f"The folder {folder} holds no HDF5 files. {remedy}")


def _nothing_at(path: Path) -> str:
    if not path.parent.is_dir():
        return f"Nothing is at {path}. Check the name of its folder, {path.parent}."
    neighbours = [p.name for p in path.parent.iterdir() if not p.name.startswith(".")]
    choices = near_choices(path.name, sorted(neighbours, key=natural_key))
    return f"No file, folder or pattern matches {path}. {choices or 'Its folder is empty.'}"
