"""Zarr stores of versions 2 and 3 as a source, through the optional library."""

import base64
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.base.extras import require_extra
from hpctrain.data.sources.conventions import numbers_in
from hpctrain.data.sources.named_arrays import NamedArrays
from hpctrain.data.sources.storage import Box, Storage, Unwritten
from hpctrain.data.sources.zarr_chunks import ZarrChunks
from hpctrain.data.sources.zarr_stores import FolderStore, ZipStore


class Zarr(NamedArrays):
    """A store in a folder or a zip file. A store of a single array gives it the store's name.

    From version 3.1 on, the library opens no array that would be unpickled.
    """

    errors = (
        OSError,
        ValueError,
        TypeError,
        KeyError,
        RuntimeError,
        EOFError,
        zlib.error,
        BadZipFile,
    )

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._store = ZipStore(path) if Path(path).is_file() else FolderStore(path)
        self._root: Any = None
        self._nodes: dict[str, Any] = {}

    @staticmethod
    def recognises(entry: Path | os.DirEntry[str]) -> bool:
        return FolderStore.recognises(entry) or ZipStore.recognises(entry)

    def open(self) -> Any:
        if self._root is None:
            zarr = require_extra("zarr", "zarr", f"Reading the Zarr store {self.path}")
            try:
                root = self._store.open_root(zarr)
            except self.errors as error:
                raise InputError(
                    f"Cannot open the Zarr store {self.path} ({error}). Copy or write it again."
                ) from None
            name = Path(self.path.removesuffix(".zip")).stem
            self._root = {name: root} if _is_array(root) else root
        return self._root

    def close(self) -> None:
        super().close()
        self._store.close()

    def has(self, path: str) -> bool:
        return _is_array(self._node(path))

    def paths(self) -> Iterable[str]:
        if isinstance(root := self.open(), dict):
            return list(root)
        return [path for path, node in root.members(max_depth=None) if _is_array(node)]

    def attributes(self, path: str) -> Mapping[str, object]:
        node = self._node(path) if path else self.open()
        return {} if isinstance(node, dict) else dict(node.attrs)

    def has_former_gaps(self, path: str) -> bool:
        if not self.has(path):
            return False
        array = self._node(path)
        attributes = dict(array.attrs)
        was_masked = "_ARRAY_DIMENSIONS" in attributes and array.metadata.fill_value == 0
        is_masked = _missing_mark(array, attributes) is not None
        if not was_masked or is_masked or 0 in numbers_in(attributes, "missing_value"):
            return False
        return any((array.blocks[chunk] == 0).any() for chunk in np.ndindex(array.cdata_shape))

    def read_box(self, storage: Storage, box: Box, out: np.ndarray) -> None:
        chunks = storage.layout
        assert isinstance(chunks, ZarrChunks)
        if chunks.stored_type is None:
            self._read_with_library(storage.path, chunks, box, out)
            return
        for key, in_chunk, in_box in chunks.in_box(box):
            if (stored := self._store.read(key)) is None:
                out[in_box] = np.frombuffer(chunks.fill, storage.dtype)[0]
            else:
                out[in_box] = chunks.decode(stored)[in_chunk]

    def _read_with_library(self, path: str, chunks: ZarrChunks, box: Box, out: np.ndarray) -> None:
        try:
            out[...] = self._node(path)[tuple(slice(side.start, side.stop) for side in box)]
        finally:
            for key, _, _ in chunks.in_box(box):
                self._store.note_read(key)

    def _node(self, path: str) -> Any:
        if path not in self._nodes:
            self._nodes[path] = self.open().get(path)
        return self._nodes[path]

    def _describe(self, path: str) -> tuple[Storage, Mapping[str, object], Sequence[str]]:
        array = self._node(path)
        attributes = dict(array.attrs)
        names = attributes.get("_ARRAY_DIMENSIONS") or getattr(
            array.metadata, "dimension_names", ()
        )
        if (fill := _missing_mark(array, attributes)) is not None:
            attributes["_FillValue"] = fill
        return self._storage(path, array), attributes, [name or "" for name in names or ()]

    def _storage(self, path: str, array: Any) -> Storage:
        chunks = ZarrChunks.of(array, "" if isinstance(self.open(), dict) else f"{path}/")
        last = tuple(range(length)[-1:] for length in array.shape)
        is_cut = array.size and not all(self._store.has(key) for key, *_ in chunks.in_box(last))
        return Storage(
            path,
            array.shape,
            array.dtype,
            is_raw=False,
            chunks=array.chunks or None,
            filters=(0,),
            layout=chunks,
            unwritten=Unwritten(chunks.fill, array.shape) if is_cut and chunks.fill else None,
        )


def _missing_mark(array: Any, attributes: Mapping[str, object]) -> object:
    """Return the number that marks an array's missing values, or None if there is none."""
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and array.dtype.kind == "f":
        try:
            return float(fill)  # The netCDF library writes "NaN".
        except ValueError:
            return np.frombuffer(base64.b64decode(fill), "<f8")  # as xarray writes it
    if fill is not None or array.metadata.zarr_format != 2 or "_ARRAY_DIMENSIONS" not in attributes:
        return fill
    # In version 2, xarray keeps the mark as the array's own fill. But 0 is the library's default
    # for that, so it marks nothing unless the values are packed.
    is_packed = "scale_factor" in attributes or "add_offset" in attributes
    return array.metadata.fill_value if is_packed or array.metadata.fill_value != 0 else None


def _is_array(node: object) -> bool:
    return hasattr(node, "shape")
