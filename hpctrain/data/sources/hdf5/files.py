"""Opening HDF5 files read-only and without locks, and noticing when they change."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import hdf5plugin  # noqa: F401  (importing it registers its filters)
from h5py import h5d, h5f, h5p

from hpctrain.errors import InputError

# What h5py raises for a damaged file depends on the structure that is damaged.
HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError)

_UNLOCKED = h5p.create(h5p.FILE_ACCESS)
_UNLOCKED.set_file_locking(False, True)
# Each block is read once, so a larger chunk cache would only hold memory.
_UNLOCKED.set_cache(0, 521, 2**20, 0.75)


class Stamp(NamedTuple):
    """A file as it was when it was scanned."""

    path: str
    size: int
    modified: int

    @classmethod
    def of(cls, path: str) -> "Stamp":
        status = os.stat(path)  # noqa: PTH116
        return cls(path, status.st_size, status.st_mtime_ns)


def require_unchanged(stamps: Iterable[Stamp]) -> None:
    for stamp in stamps:
        try:
            what = None if Stamp.of(stamp.path) == stamp else "changed"
        except OSError as error:
            what = f"vanished ({error.strerror})"
        if what:
            raise InputError(
                f"{stamp.path} {what} while it was in use. "
                "Leave input files alone until the job ends."
            )


def open_file(path: str) -> h5f.FileID:
    """The file closes with its last reference; h5py's `close` takes as long as opening."""
    try:
        try:
            return h5f.open(os.fsencode(path), h5f.ACC_RDONLY, _UNLOCKED)
        except OSError as error:
            if "locking" not in str(error) or "match" not in str(error):
                raise
            # The host program has this file open, and HDF5 wants the same flags from us.
            return h5f.open(os.fsencode(path), h5f.ACC_RDONLY)
    except OSError as error:
        raise InputError(_why_unopened(path, error)) from None


def open_dataset(file: h5f.FileID, path: str, access: h5p.PropDAID | None = None) -> h5d.DatasetID:
    return h5d.open(file, path.encode(errors="surrogateescape"), access)


def _why_unopened(path: str, error: OSError) -> str:
    reason = str(error)
    if "signature not found" in reason:
        return f"{path} is not an HDF5 file. `hpctrain pack` converts tables and arrays."
    if "truncated" in reason:
        return f"{path} is truncated: it ends before its data does. Copy or write it again."
    if "unable to lock" in reason:
        return f"{path} cannot be locked. Unset HDF5_USE_FILE_LOCKING or set it to FALSE."
    if error.errno:
        return f"Cannot open {path}: {os.strerror(error.errno)}."
    return f"Cannot open {path}: {reason}. It is damaged or still being written."
