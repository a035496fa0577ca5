"""Reads NumPy's array format a few rows at a time, and never unpickles."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from hpctrain.errors import InputError

_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


class StoredArray:
    """A .npy file, or a member of an .npz file."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path = path
        self._member = member
        with self._open() as stream:
            self.shape, self._by_columns, self.dtype = _read_header(stream)

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        total, *row_shape = self.shape
        with self._open() as stream, ExitStack() as stack:
            _read_header(stream)
            if self._by_columns:
                if self._member:  # A row is spread over the whole member, which cannot be mapped.
                    copy = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, copy)
                    copy.seek(0)
                    stream = copy
                whole = np.memmap(stream, self.dtype, "r", stream.tell(), self.shape, "F")
                yield from (
                    np.array(whole[start : start + rows]) for start in range(0, total, rows)
                )
                return
            for start in range(0, total, rows):
                shape = (min(rows, total - start), *row_shape)
                size = math.prod(shape) * self.dtype.itemsize
                if len(data := stream.read(size)) < size:
                    raise EOFError("the file is cut short")
                yield np.frombuffer(data, self.dtype).reshape(shape)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with _reading(self.path):
            if self._member is None:
                with self.path.open("rb") as stream:
                    yield stream
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(self._member) as stream:
                    yield stream


def npz_members(path: Path) -> dict[str, StoredArray]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
    return {name.removesuffix(".npy"): StoredArray(path, name) for name in names}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"{path} cannot be read as a NumPy file: {error}") from None


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)
