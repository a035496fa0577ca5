"""What a file format must offer the reader. `formats.SOURCES` lists those that do."""

import os
import posixpath
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from stat import S_ISDIR
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from hpctrain.base.errors import DataChanged
from hpctrain.data.sources.dataset_info import DatasetInfo
from hpctrain.data.sources.field_metadata import UNKNOWN, FieldMetadata
from hpctrain.data.sources.indexing import View
from hpctrain.data.sources.storage import Box, OneFrame, Storage

Kind = Literal["trajectory", "time", "space", ""]  # What an axis counts.
Stars = tuple[str, ...]  # What the stars in a field's path matched.

_MOST_BUFFERS = 1024  # IOV_MAX


class Found(NamedTuple):
    """An array that a field's path leads to."""

    storage: Storage
    member: str  # What the path says after the array's name and a colon.
    attributes: Mapping[str, object] | None = None
    fill: object = None  # What the format gives for values that were never written.
    is_netcdf: bool = False
    meaning: FieldMetadata = UNKNOWN
    pick: int | None = None  # The field is only this place along the last axis.
    has_missing_marks: bool = False  # These are the targets of `pack`, and it stored weights too.
    lengths: str | None = None  # Its rows lie end to end, and this array holds their lengths.


class Dimension(NamedTuple):
    """What a file says of one axis of an array, before any coordinate is read."""

    name: str = ""
    kind: Kind | None = None  # None leaves it to the name and the coordinate's attributes.
    coordinate: str = ""  # The path of the array that holds its coordinates.
    packed_times: np.ndarray | None = None  # By which `pack` keeps trajectories apart.


class Source(ABC):
    """One file of some format, read-only, and opened only in the ways that its use needs.

    Attributes:
        errors: What the format's library raises for a damaged file.
        other_files: The files that hold values of the arrays found so far, beside this one.
    """

    errors: ClassVar[tuple[type[Exception], ...]]

    def __init__(self, path: str) -> None:
        self.path = path
        self.other_files: set[str] = set()
        self._descriptor: int | None = None
        self._companions: dict[str, Source] = {}

    @staticmethod
    @abstractmethod
    def recognises(entry: Path | os.DirEntry[str]) -> bool:
        """Whether this file or folder is in the format, or is named as if it were."""

    @abstractmethod
    def open(self) -> object:
        """Open the file now, or raise an InputError that names it and says why not."""

    @abstractmethod
    def has(self, path: str) -> bool:
        """Whether there is an array at exactly this path, readable or not."""

    @abstractmethod
    def find(self, field: str) -> dict[Stars, Found]:
        """Return the field's arrays in natural order. An InputError continues "In FILE, "."""

    @abstractmethod
    def paths(self) -> Iterable[str]:
        """Return the paths of all arrays in the file."""

    @abstractmethod
    def contents(self) -> Iterable[tuple[str, DatasetInfo | None]]:
        """List the fields for `inspect`, with None for each that cannot be described."""

    @abstractmethod
    def top_arrays(self) -> Iterable[tuple[str, np.dtype]]:
        """List the names and types of the arrays with rows among which `pack` chooses."""

    def are_one_array(self, first: str, second: str) -> bool:
        """Return whether two paths lead to one stored array, as links make them do."""
        return first == second

    def has_former_gaps(self, path: str) -> bool:
        """Return whether an array holds values that earlier releases took for missing ones."""
        return False

    def only_pandas_table(self) -> str | None:
        """Return the name of the pandas table, if the file holds one and nothing else."""
        return None

    @abstractmethod
    def dimensions(self, found: Found) -> tuple[Dimension, ...]:
        """Describe each of the array's axes, or none if the file says nothing of them."""

    @abstractmethod
    def coordinate(self, path: str) -> Found:
        """Describe the array at exactly this path, which may also hold text or dates.

        An InputError continues "the coordinate PATH ".
        """

    @abstractmethod
    def attributes(self, path: str) -> Mapping[str, object]:
        """Return all attributes of the array at this path, or for an empty path the file's own."""

    @abstractmethod
    def read_box(self, storage: Storage, box: Box, out: np.ndarray) -> None:
        """Fill `out`, which is contiguous, not empty, and of the box's shape and stored type."""

    def companion(self, source: type["Source"], path: str) -> "Source":
        """Return the source of another file, which is closed with this one."""
        if path not in self._companions:
            self._companions[path] = source(path)
        return self._companions[path]

    def close(self) -> None:
        while self._companions:
            self._companions.popitem()[1].close()
        if self._descriptor is not None:
            os.close(self._descriptor)

    def read(self, storage: Storage, box: Box, out: np.ndarray | None = None) -> np.ndarray:
        """Read the box in its stored type. Plain runs of bytes bypass the format's library."""
        if out is None:
            out = np.empty([len(side) for side in box], storage.dtype)
        if not out.size:
            return out
        if storage.value is not None:
            out[...] = storage.value
        elif isinstance(storage.layout, OneFrame):
            self.read(storage.layout.whole, box[1:], out[0, ...])
        elif isinstance(storage.layout, View):
            storage.layout.read(self.read, box, out)
        elif storage.offset is not None and (first := run_start(storage.shape, box)) is not None:
            buffer = out.reshape(-1).view(np.uint8).data
            self.read_bytes(storage.offset + first * storage.dtype.itemsize, [buffer])
        else:
            self.read_box(storage, box, out)
        return out

    def read_bytes(self, offset: int, buffers: list[memoryview]) -> None:
        """Fill the buffers, which are equally long, from one run of the file."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY)
        size, done = len(buffers[0]), 0
        while done < size * len(buffers):
            first, filled = divmod(done, size)
            rest = buffers[first : first + _MOST_BUFFERS]
            rest[0] = rest[0][filled:]
            if not (count := os.preadv(self._descriptor, rest, offset + done)):
                raise OSError("the file ends before its data does")
            done += count


class Stamp(NamedTuple):
    """A file's size and time of modification, as they were when it was scanned.

    A store in a folder has too many parts to look at them all. So its time is the latest among
    the parts that reads have met, if that is after the scan.

    Attributes:
        scanned: When a folder was scanned. A file has 0.
    """

    path: str
    size: int
    modified: int
    scanned: int = 0

    @classmethod
    def of(cls, path: str) -> "Stamp":
        status = os.stat(path)  # noqa: PTH116
        scanned = max(time.time_ns(), status.st_mtime_ns) if S_ISDIR(status.st_mode) else 0
        return cls(path, status.st_size, status.st_mtime_ns, scanned)

    def renewed(self) -> "Stamp":
        """Return the same file's stamp as it is now."""
        status = os.stat(self.path)  # noqa: PTH116
        modified = status.st_mtime_ns
        if (latest := _latest_parts.get(self.path, 0)) > self.scanned:
            modified = max(modified, latest)
        return self._replace(size=status.st_size, modified=modified)


_latest_parts: dict[str, int] = {}  # For each store, the latest time of a part that was read.
_noting = threading.Lock()


def note_part(store: str, status: os.stat_result) -> None:
    """Count a part that was just read for its store's stamp. A time in the future says nothing."""
    with _noting:
        if _latest_parts.get(store, 0) < status.st_mtime_ns <= time.time_ns():
            _latest_parts[store] = status.st_mtime_ns


def stamps_now(stamps: Iterable[Stamp]) -> tuple[Stamp, ...]:
    """Return the present stamps of the same files."""
    try:
        return tuple(stamp.renewed() for stamp in stamps)
    except OSError as error:
        raise changed(error.filename, f"vanished ({error.strerror})") from None


def require_unchanged(stamps: Iterable[Stamp]) -> None:
    """Refuse to go on with files that are no longer as they were scanned."""
    for stamp in stamps:
        if stamps_now([stamp]) != (stamp,):
            raise changed(stamp.path)


def changed(path: str, how: str = "changed") -> DataChanged:
    """Return the error for a file that has changed during the job."""
    return DataChanged(
        f"{path} {how} while it was in use. Leave input files alone until the job ends."
    )


def run_start(shape: tuple[int, ...], box: Box) -> int | None:
    """Return the box's first element, if the box is one unbroken run of the array's elements."""
    first, count = 0, 1
    for length, side in zip(shape, box, strict=True):
        if count > 1 and len(side) < length:
            return None
        first, count = first * length + side.start, count * len(side)
    return first


def paths_by_proximity(folder: str, name: str) -> list[str]:
    """Return where CF looks for an array that is named in a group: there, and then further up."""
    if "/" in name:
        return [posixpath.normpath(posixpath.join("/", folder, name)).strip("/")]
    groups = folder.split("/") if folder else []
    return ["/".join([*groups[:depth], name]) for depth in range(len(groups), -1, -1)]


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Return a key that sorts `run2` before `run10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name
