"""Caches the descriptors of training structures, which never change, in a temporary file.

Shuffling brings each structure to each rank in the end, so the ranks of a node share one file. It
is a list of records that only grows, and each rank keeps its own index of them.
"""

import fcntl
import hashlib
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from hpctrain.atoms.hdnnp.neighbours import Structure
from hpctrain.atoms.hdnnp.symmetry import Descriptors

_LEFT_FREE = 1 << 30  # of the disk
_HEAD = struct.Struct("32s4q")  # a record's key, bytes, atoms, functions and blocks


class DescriptorCache:
    """Computes a structure's descriptors once, and reads them from disk afterwards.

    Structures that do not fit into `most_bytes` or on the disk are computed anew each time.
    """

    def __init__(self, compute: Callable[[Structure], Descriptors], most_bytes: int) -> None:
        self._compute, self._most_bytes = compute, most_bytes
        self._places: dict[bytes, tuple[int, list[int]]] = {}
        self._file: int | None = None
        self._is_shared = False
        self._indexed = 0  # bytes

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Give a copy of the model an empty cache."""
        return DescriptorCache, (self._compute, self._most_bytes)

    def share(self, allgather: Callable[[str | None], list[str | None]]) -> None:
        """Use one file with the ranks that `allgather` reaches. Collective.

        A rank that already has a file, or that cannot open or lock this one, stays with its own.
        """
        with ExitStack() as stack:
            own = None
            with suppress(OSError):
                own = stack.enter_context(tempfile.NamedTemporaryFile(prefix="hpctrain-")).name
            if (first := allgather(own)[0]) and self._file is None:
                with suppress(OSError), Path(first).open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_SH)
                    fcntl.flock(file, fcntl.LOCK_UN)
                    self._use(file.fileno(), is_shared=True)
            allgather(None)  # The file loses its name once all have opened it.

    def __call__(self, structure: Structure) -> Descriptors:
        key = hashlib.sha256(b"".join(array.tobytes() for array in structure)).digest()
        if self._file is not None and key not in self._places:
            with self._alone(self._file):
                self._index_new_records(self._file)
        if self._file is not None and key in self._places:
            return self._read(self._file, *self._places[key])
        found = self._compute(structure)
        try:
            self._keep(key, found)
        except OSError:  # no room after all
            self._most_bytes = 0
        return found

    def _use(self, file: int, is_shared: bool) -> int:
        self._file, self._is_shared = os.dup(file), is_shared
        weakref.finalize(self, os.close, self._file)
        return self._file

    @contextmanager
    def _alone(self, file: int) -> Iterator[None]:
        """Keep the other ranks out, so that none sees half a record."""
        with ExitStack() as stack:
            if self._is_shared:
                fcntl.flock(file, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
            yield

    def _index_new_records(self, file: int) -> None:
        while head := os.pread(file, _HEAD.size, self._indexed):
            key, size, *counts = _HEAD.unpack(head)
            self._places[key] = self._indexed + _HEAD.size, counts
            self._indexed += size

    @staticmethod
    def _read(file: int, start: int, counts: list[int]) -> Descriptors:
        found = Descriptors.empty(*counts)
        os.preadv(file, [array.data for array in found], start)
        return found

    def _keep(self, key: bytes, found: Descriptors) -> None:
        size = _HEAD.size + sum(array.nbytes for array in found)
        if self._indexed + size > self._most_bytes:
            return
        if shutil.disk_usage(tempfile.gettempdir()).free < size + _LEFT_FREE:
            return
        if (file := self._file) is None:
            with tempfile.TemporaryFile() as own:
                file = self._use(own.fileno(), is_shared=False)
        head = _HEAD.pack(key, size, *found.values.shape, len(found.slopes))
        contents = [memoryview(head), *(np.ascontiguousarray(array).data for array in found)]
        with self._alone(file):
            self._index_new_records(file)
            if key in self._places or self._indexed + size > self._most_bytes:
                return
            written = 0
            try:
                written = os.pwritev(file, contents, self._indexed)
            finally:
                if written != size:
                    os.ftruncate(file, self._indexed)
