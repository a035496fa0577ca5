"""The chunks of a Zarr array: where each is stored, and how the usual ones are decoded.

The library's asynchronous way to one chunk takes several times as long as decoding it.
"""

import itertools
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hpctrain.data.sources.storage import Box, overlaps

_COMPRESSORS = frozenset({"blosc", "bz2", "gzip", "lz4", "zlib", "zstd"})
_Slices = tuple[slice, ...]


class ZarrChunks(NamedTuple):
    """The layout of a Zarr array, which is all that reading it needs.

    Attributes:
        folder: The array's place in the store, which is empty or ends with a slash.
        key: The name of a chunk in that folder, with braces for its number along each axis.
        shape: The shape of what is stored under one key, which is a chunk or a shard of chunks.
        fill: The bytes of the value in chunks that are not stored.
        stored_type: The type of a decompressed chunk, or None if only the library can decode it.
        compressors: The settings of each compressor as JSON, in the order of decoding.
    """

    folder: str
    key: str
    shape: tuple[int, ...]
    fill: bytes
    stored_type: np.dtype | None
    compressors: tuple[str, ...]

    @classmethod
    def of(cls, array: Any, folder: str) -> "ZarrChunks":
        shape, metadata = tuple(array.shards or array.chunks), array.metadata
        key = metadata.encode_chunk_key(("{}",) * len(shape))
        fill = b""
        if array.dtype.kind in "biufcS":
            given = metadata.fill_value
            value = np.zeros(1, array.dtype) if given is None else np.full(1, given, array.dtype)
            fill = value.tobytes()
        return cls(folder, key, shape, fill, *_encoding(array))

    def in_box(self, box: Box) -> Iterator[tuple[str, _Slices, _Slices]]:
        """Yield the key of each chunk that meets the box, and their overlap as slices of each."""
        for parts in itertools.product(*map(overlaps, box, self.shape)):
            numbers = [part[0] // side for part, side in zip(parts, self.shape, strict=True)]
            in_chunk, in_box = tuple(part[1] for part in parts), tuple(part[2] for part in parts)
            yield self.folder + self.key.format(*numbers), in_chunk, in_box

    def decode(self, stored: bytes) -> np.ndarray:
        for settings in self.compressors:
            stored = _compressor(settings).decode(stored)
        return np.frombuffer(stored, self.stored_type).reshape(self.shape)


def _encoding(array: Any) -> tuple[np.dtype | None, tuple[str, ...]]:
    """Return the stored type and the compressors, if the chunks are just compressed numbers."""
    metadata, dtype = array.metadata, array.dtype
    if dtype.kind not in "biufc" or array.shards or array.filters:
        return None, ()
    if metadata.zarr_format == 2:
        if metadata.order != "C":
            return None, ()
        settings = [compressor.get_config() for compressor in array.compressors]
    else:
        serializer = array.serializer.to_dict()
        if serializer["name"] != "bytes":
            return None, ()
        is_big = serializer.get("configuration", {}).get("endian") == "big"
        dtype = dtype.newbyteorder(">" if is_big else "<")
        # The streams of these compressors say themselves how they were made.
        settings = [{"id": compressor.to_dict()["name"]} for compressor in array.compressors]
    if any(one["id"] not in _COMPRESSORS for one in settings):
        return None, ()
    return dtype, tuple(json.dumps(one) for one in reversed(settings))


@lru_cache(maxsize=64)
def _compressor(settings: str) -> Any:
    import numcodecs

    numcodecs.blosc.use_threads = False  # as Zarr sets it. The ranks have the other cores.
    return numcodecs.get_codec(json.loads(settings))
