"""Caches the descriptors of training structures, which never change, in a temporary file."""

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

import numpy as np

from hpctrain.atoms.hdnnp.neighbours import Structure
from hpctrain.atoms.hdnnp.symmetry import Descriptors

_LEFT_FREE = 1 << 30  # of the disk

_Form = tuple[tuple[int, ...], np.dtype]


class DescriptorCache:
    """Computes a structure's descriptors once, and reads them from disk afterwards.

    Structures that do not fit into `most_bytes` or on the disk are computed anew each time.
    """

    def __init__(self, compute: Callable[[Structure], Descriptors], most_bytes: int) -> None:
        self._compute, self._most_bytes = compute, most_bytes
        self._places: dict[bytes, tuple[int, list[_Form]]] = {}
        self._file: IO[bytes] | None = None
        self._size = 0

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Give a copy of the model an empty cache."""
        return DescriptorCache, (self._compute, self._most_bytes)

    def __call__(self, structure: Structure) -> Descriptors:
        key = hashlib.sha256(b"".join(array.tobytes() for array in structure)).digest()
        if self._file and key in self._places:
            start, forms = self._places[key]
            arrays = [np.empty(*form) for form in forms]
            os.preadv(self._file.fileno(), [array.data for array in arrays], start)
            return Descriptors(*arrays)
        found = self._compute(structure)
        try:
            self._keep(key, found)
        except OSError:  # no room after all
            self._most_bytes = 0
        return found

    def _keep(self, key: bytes, found: Descriptors) -> None:
        size = sum(array.nbytes for array in found)
        if self._size + size > self._most_bytes:
            return
        if shutil.disk_usage(tempfile.gettempdir()).free < size + _LEFT_FREE:
            return
        if not self._file:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
            weakref.finalize(self, self._file.close)
        contents = [np.ascontiguousarray(array).data for array in found]
        if os.pwritev(self._file.fileno(), contents, self._size) == size:
            self._places[key] = self._size, [(array.shape, array.dtype) for array in found]
            self._size += size
