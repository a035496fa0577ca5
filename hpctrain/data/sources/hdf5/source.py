"""HDF5 as a source: finding arrays, and reading boxes by the fastest route that storage allows."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import deflate
import h5py
import numpy as np
from h5py import h5d, h5f, h5p, h5s, h5z

from hpctrain.base.errors import InputError
from hpctrain.data.sources.dataset_info import DatasetInfo
from hpctrain.data.sources.hdf5.arrays import describe
from hpctrain.data.sources.hdf5.dimensions import Scales, dimensions_of
from hpctrain.data.sources.hdf5.files import (
    HDF5_ERRORS,
    Match,
    datasets_in,
    find,
    open_dataset,
    open_file,
    root_of,
)
from hpctrain.data.sources.hdf5.listing import contents_of, top_arrays_of
from hpctrain.data.sources.hdf5.pandas_tables import PandasBlock, columns_of, is_pandas_table
from hpctrain.data.sources.hdf5.sparse import Sparse
from hpctrain.data.sources.hdf5.virtual import VirtualMap, most_open_files, require_spare_descriptor
from hpctrain.data.sources.source import Dimension, Found, Source, Stars, run_start
from hpctrain.data.sources.storage import Box, Storage, overlaps

# In a folder these are shards, so a damaged one is an error. Other files count if they are HDF5.
_SUFFIXES = (".h5", ".hdf5", ".he5", ".nc", ".nc4", ".nxs")
_OWN_FILTERS = {(h5z.FILTER_DEFLATE,), (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE)}

# With a chunk cache, HDF5 reads a whole chunk for a part of one, and copies it once more.
_UNCACHED = h5p.create(h5p.DATASET_ACCESS)
_UNCACHED.set_chunk_cache(0, 0, 0.75)


class HDF5(Source):
    """An HDF5 file, and so also one of netCDF-4, MATLAB 7.3, NeXus or openPMD."""

    errors = HDF5_ERRORS

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._file: h5f.FileID | None = None
        self._datasets: dict[str, h5d.DatasetID] = {}
        self._files_held = 0
        self._scales: Scales = {}

    @staticmethod
    def recognises(entry: Path | os.DirEntry[str]) -> bool:
        if entry.name.lower().endswith(_SUFFIXES):
            return not entry.is_dir()
        return entry.is_file() and h5py.is_hdf5(entry)

    def open(self) -> h5f.FileID:
        if self._file is None:
            self._file = open_file(self.path)
        return self._file

    def close(self) -> None:
        super().close()
        self._datasets.clear()
        self._scales.clear()
        self._file = None

    def has(self, path: str) -> bool:
        return isinstance(root_of(self.open()).get(path), h5py.Dataset)

    def find(self, field: str) -> dict[Stars, Found]:
        arrays = {}
        for stars, match in find(self.open(), field):
            try:
                arrays[stars] = describe(self, self.open(), match)
            except InputError as error:
                raise InputError(f"the field {match.path!r} {error}") from None
        return arrays

    def paths(self) -> Iterable[str]:
        return datasets_in(root_of(self.open()))

    def contents(self) -> Iterable[tuple[str, DatasetInfo | None]]:
        return contents_of(root_of(self.open()))

    def top_arrays(self) -> Iterable[tuple[str, np.dtype]]:
        return top_arrays_of(root_of(self.open()))

    def are_one_array(self, first: str, second: str) -> bool:
        file = h5py.Group(self.open())
        return first == second or (first in file and file[first] == file.get(second))

    def only_pandas_table(self) -> str | None:
        root = root_of(self.open())
        names = list(root)
        return names[0] if len(names) == 1 and is_pandas_table(root.get(names[0])) else None

    def pandas_columns(self, table: str) -> dict[str, tuple[PandasBlock, int]]:
        """Return the block of each column of a pandas table, and the column's place in it."""
        try:
            return columns_of(root_of(self.open())[table])
        except InputError as error:
            raise InputError(f"In {self.path}, {table!r} {error}") from None
        except HDF5_ERRORS as error:
            raise InputError(
                f"In {self.path}, {table!r} is no whole pandas table ({error})."
            ) from None

    def dimensions(self, found: Found) -> tuple[Dimension, ...]:
        return dimensions_of(self.open(), found.storage.path, self._scales)

    def coordinate(self, path: str) -> Found:
        return describe(self, self.open(), Match(path, "", open_dataset(self.open(), path)))

    def attributes(self, path: str) -> Mapping[str, object]:
        attributes: Mapping[str, object] = root_of(self.open())[path or "/"].attrs
        return attributes

    def read_box(self, storage: Storage, box: Box, out: np.ndarray) -> None:
        if isinstance(storage.layout, Sparse):
            storage.layout.read(self, storage.shape, box, out)
        elif isinstance(storage.layout, VirtualMap):
            self._read_virtual(storage, storage.layout, box, out)
        elif not (_is_ours_to_decode(storage) and self._read_chunks(storage, box, out)):
            self._read_with_hdf5(storage, box, out)

    def _make_room(self, files: int) -> None:
        """Close the datasets, if they might otherwise hold too many other files open."""
        if self._files_held + files > _most_files_held():
            self._datasets.clear()
            self._files_held = 0
        self._files_held += files

    def _dataset(self, storage: Storage, access: h5p.PropDAID | None = None) -> h5d.DatasetID:
        if storage.path not in self._datasets:
            if len(self._datasets) > 64:  # A file may hold a million groups.
                self._datasets.clear()
            if storage.is_borrowed:
                self._make_room(1)
            self._datasets[storage.path] = open_dataset(self.open(), storage.path, access)
        return self._datasets[storage.path]

    def _read_virtual(
        self, storage: Storage, sources: VirtualMap, box: Box, out: np.ndarray
    ) -> None:
        for part, files in sources.parts(box, _most_files_held()):
            self._make_room(files)
            values = out if part == box else np.empty(tuple(map(len, part)), storage.dtype)
            self._read_with_hdf5(storage, part, values)
            require_spare_descriptor()
            if values is not out:
                sides = zip(part, box, strict=True)
                out[tuple(slice(p.start - b.start, p.stop - b.start) for p, b in sides)] = values

    def _read_with_hdf5(self, storage: Storage, box: Box, out: np.ndarray) -> None:
        if not (storage.is_raw and box) or storage.dtype.shape:
            where = tuple(slice(side.start, side.stop) for side in box)
            out[...] = h5py.Dataset(self._dataset(storage), readonly=True)[where]
            return
        if storage.layout is not None:  # Unfilled, or with sources that may be. h5py gives zeros.
            out[...] = np.zeros((), out.dtype)
        is_one_run = storage.chunks and run_start(storage.shape, box) is not None
        dataset = self._dataset(storage, _UNCACHED if is_one_run else None)
        space = dataset.get_space()
        space.select_hyperslab(tuple(side.start for side in box), out.shape)
        dataset.read(h5s.create_simple(out.shape), space, out, dataset.get_type())

    def _read_chunks(self, storage: Storage, box: Box, out: np.ndarray) -> bool:
        """Decode with libdeflate, outside h5py's lock. False leaves an odd chunk to HDF5."""
        assert storage.chunks is not None
        dataset = self._dataset(storage)
        for parts in itertools.product(*map(overlaps, box, storage.chunks)):
            corner, in_chunk, in_box = zip(*parts, strict=True)
            try:
                skipped_filters, stored = dataset.read_direct_chunk(corner)
                if skipped_filters:
                    return False
                out[in_box] = _decode(stored, storage)[in_chunk]
            except (RuntimeError, OSError, ValueError, deflate.DeflateError):
                return False  # Never written, or damaged: HDF5 knows which.
        return True


def _most_files_held() -> int:
    """Return a small part of the limit on open files, since other code needs the rest."""
    return min(max(most_open_files() // 8, 1), 256)


def _is_ours_to_decode(storage: Storage) -> bool:
    if not storage.is_raw or storage.chunks is None:
        return False
    # HDF5 reads part of a plain chunk of whole rows well, but interleaves narrower ones slowly.
    splits_rows = storage.chunks[1:] != storage.shape[1:]
    return storage.filters in _OWN_FILTERS or (not storage.filters and splits_rows)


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
