"""What can be told of a file or a store without reading its fields."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpctrain.data.sources.paths import is_data

_SAMPLES, _SAMPLE_BYTES = 4, 4096


class FileState(NamedTuple):
    """A size and a time of modification. Those of a store sum up all its parts."""

    size: int
    modified: int


def state_of(path: str) -> FileState | None:
    """Return the state of a file as this host sees it, or None if it sees no such file."""
    with suppress(OSError):
        found = [os.stat(path)]  # noqa: PTH116
        if Path(path).is_dir() and is_data(Path(path)):
            found = [part.stat() for part in Path(path).rglob("*") if part.is_file()]
        sizes, times = [one.st_size for one in found], [one.st_mtime_ns for one in found]
        return FileState(sum(sizes), max(times, default=0))
    return None


def is_open_for_writing(path: str) -> bool:
    """Return whether a program holds the lock that HDF5 and netCDF-4 take on a file they write."""
    with suppress(OSError), Path(path).open("rb") as file:  # Many file systems have no locks.
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def signature_of(path: str) -> str:
    """Return a digest of a few bytes, by which a file is known again after a move or a copy."""
    digest = hashlib.blake2b(digest_size=8)
    with suppress(OSError):
        for part in _first_chunks(Path(path)) if Path(path).is_dir() else [Path(path)]:
            with part.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(f"{size} ".encode())
                for number in range(_SAMPLES):
                    start = number * max(size - _SAMPLE_BYTES, 0) // (_SAMPLES - 1)
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()


def _first_chunks(store: Path) -> Iterator[Path]:
    """Yield one chunk of each array at the top of a store."""
    for array in sorted(store.iterdir()):
        for folder, folders, names in os.walk(array):
            folders.sort()
            if chunks := [name for name in names if name[0].isdigit()]:
                yield Path(folder, min(chunks))
                break
