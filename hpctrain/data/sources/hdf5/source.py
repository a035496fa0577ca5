"""Reading a box out of a dataset by the fastest route that its storage allows."""

import itertools
import math
import os
from functools import cached_property

import deflate
import h5py
import numpy as np
from h5py import h5d, h5f, h5p, h5s, h5z

from hpctrain.data.sources.hdf5.files import open_dataset, open_file
from hpctrain.data.sources.hdf5.storage import Storage

Box = tuple[range, ...]

_OWN_FILTERS = {(h5z.FILTER_DEFLATE,), (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE)}
_MOST_BUFFERS = 1024  # IOV_MAX

# With a chunk cache, HDF5 reads a whole chunk for a part of one, and copies it once more.
_UNCACHED = h5p.create(h5p.DATASET_ACCESS)
_UNCACHED.set_chunk_cache(0, 0, 0.75)


class OpenFile:
    """One shard, opened only in the ways that its reads need."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._datasets: dict[str, h5d.DatasetID] = {}

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._datasets.clear()
        vars(self).pop("_hdf5", None)

    def read(self, storage: Storage, box: Box, out: np.ndarray | None = None) -> np.ndarray:
        """The box in its stored type. `out`, if given, is contiguous and of that shape and type."""
        if out is None:
            out = np.empty([len(side) for side in box], storage.dtype)
        if not out.size:
            return out
        if storage.value is not None:
            out[...] = storage.value
        elif storage.offset is not None and (first := _run_start(storage.shape, box)) is not None:
            buffer = out.reshape(-1).view(np.uint8).data
            self.read_bytes(storage.offset + first * storage.dtype.itemsize, [buffer])
        elif not (_is_ours_to_decode(storage) and self._read_chunks(storage, box, out)):
            self._read_with_hdf5(storage, box, out)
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

    @cached_property
    def _hdf5(self) -> h5f.FileID:
        return open_file(self.path)

    def _dataset(self, path: str, access: h5p.PropDAID | None = None) -> h5d.DatasetID:
        if path not in self._datasets:
            if len(self._datasets) > 64:  # A file may hold a million groups.
                self._datasets.clear()
            self._datasets[path] = open_dataset(self._hdf5, path, access)
        return self._datasets[path]

    def _read_with_hdf5(self, storage: Storage, box: Box, out: np.ndarray) -> None:
        if not (storage.is_raw and box) or storage.dtype.shape:
            where = tuple(slice(side.start, side.stop) for side in box)
            out[...] = h5py.Dataset(self._dataset(storage.path), readonly=True)[where]
            return
        is_one_run = storage.chunks and _run_start(storage.shape, box) is not None
        dataset = self._dataset(storage.path, _UNCACHED if is_one_run else None)
        space = dataset.get_space()
        space.select_hyperslab(tuple(side.start for side in box), out.shape)
        dataset.read(h5s.create_simple(out.shape), space, out, dataset.get_type())

    def _read_chunks(self, storage: Storage, box: Box, out: np.ndarray) -> bool:
        """Decode with libdeflate, outside h5py's lock. False leaves an odd chunk to HDF5."""
        assert storage.chunks is not None
        dataset = self._dataset(storage.path)
        overlaps = [_overlaps(*axis) for axis in zip(box, storage.chunks, strict=True)]
        for parts in itertools.product(*overlaps):
            corner, in_chunk, in_box = zip(*parts, strict=True)
            try:
                skipped_filters, stored = dataset.read_direct_chunk(corner)
                if skipped_filters:
                    return False
                out[in_box] = _decode(stored, storage)[in_chunk]
            except (RuntimeError, OSError, ValueError, deflate.DeflateError):
                return False  # Never written, or damaged: HDF5 knows which.
        return True


def _is_ours_to_decode(storage: Storage) -> bool:
    if not storage.is_raw or storage.chunks is None:
        return False
    # HDF5 reads part of a plain chunk of whole rows well, but interleaves narrower ones slowly.
    splits_rows = storage.chunks[1:] != storage.shape[1:]
    return storage.filters in _OWN_FILTERS or (not storage.filters and splits_rows)


def _run_start(shape: tuple[int, ...], box: Box) -> int | None:
    """The box's first element, if the box is one unbroken run of the dataset's elements."""
    first, count = 0, 1
    for length, side in zip(shape, box, strict=True):
        if count > 1 and len(side) < length:
            return None
        first, count = first * length + side.start, count * len(side)
    return first


def _overlaps(side: range, chunk: int) -> list[tuple[int, slice, slice]]:
    """For each chunk along one axis: its corner, and the overlap as it and the box see it."""
    overlaps = []
    for corner in range(side.start - side.start % chunk, side.stop, chunk):
        start, stop = max(corner, side.start), min(corner + chunk, side.stop)
        in_chunk = slice(start - corner, stop - corner)
        overlaps.append((corner, in_chunk, slice(start - side.start, stop - side.start)))
    return overlaps


def _decode(stored: bytes | bytearray, storage: Storage) -> np.ndarray:
    assert storage.chunks is not None
    count, width = math.prod(storage.chunks), storage.dtype.itemsize
    if h5z.FILTER_DEFLATE in storage.filters:
        stored = deflate.zlib_decompress(stored, count * width)
    data = np.frombuffer(stored, np.uint8)
    if h5z.FILTER_SHUFFLE in storage.filters:
        planes, data = data.reshape(width, count), np.empty((count, width), np.uint8)
        for byte, plane in enumerate(planes):
            data[:, byte] = plane
    return np.frombuffer(data, storage.dtype).reshape(storage.chunks + storage.dtype.shape)
