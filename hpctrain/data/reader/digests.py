"""Checksums of values, which do not depend on how those lie in memory."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import deflate
import numpy as np

Fingerprint = dict[str, str | int | dict[str, str]]

DIGEST_KEY = "digest of the values"

_PIECE_BYTES = 2**20


def checksum(values: np.ndarray, before: int = 0) -> int:
    """Return the CRC-32 of an array's rows, going on from `before`, that of earlier rows."""
    if values.dtype.hasobject:
        for item in values.flat:
            before = _checksum_of_item(item, before)
        return before
    if values.dtype.char in "gG":  # Long doubles have padding, which holds anything.
        values = values.astype(np.complex128)
    for rows in pieces(np.atleast_1d(values)):
        piece = np.ascontiguousarray(np.atleast_1d(values)[rows], values.dtype.newbyteorder("<"))
        before = deflate.crc32(piece.reshape(-1).view(np.uint8).data, before)
    return before


def pieces(values: Any, size: int = _PIECE_BYTES) -> Iterator[slice]:
    """Yield slices of an array's or a tensor's rows, each of about `size` bytes."""
    if values.nbytes:
        each = max(1, size * len(values) // values.nbytes)
        yield from (slice(start, start + each) for start in range(0, len(values), each))


def digest(checksums: Iterable[int]) -> str:
    """Return 16 hexadecimal digits that stand for many checksums, in their order."""
    return hashlib.sha256(np.fromiter(checksums, "<u4").tobytes()).hexdigest()[:16]


def _checksum_of_item(item: object, before: int) -> int:
    """Add text, a number or a ragged row to a checksum. Other objects are left out."""
    if isinstance(item, np.ndarray):
        return checksum(item, deflate.crc32(repr(item.shape).encode(), before))
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, str | bytes | int | float | complex | None):
        return deflate.crc32(f"{item!a},".encode(), before)
    return before
