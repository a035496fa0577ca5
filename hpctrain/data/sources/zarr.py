"""Zarr stores of versions 2 and 3 as a source, through the optional library."""

import base64
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.base.extras import require_extra
from hpctrain.data.sources.named_arrays import NamedArrays
from hpctrain.data.sources.storage import Box, Storage

_MARKS = ("zarr.json", ".zgroup", ".zarray")


class Zarr(NamedArrays):
    """A folder that holds a group. One that holds a single array gives it the folder's name.

    From version 3.1 on, the library opens no array that would be unpickled.
    """

    errors = (OSError, ValueError, TypeError, KeyError, RuntimeError, EOFError, zlib.error)

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._root: Any = None
        self._nodes: dict[str, Any] = {}

    @staticmethod
    def recognises(entry: Path | os.DirEntry[str]) -> bool:
        return entry.is_dir() and any(Path(entry, name).exists() for name in _MARKS)

    def open(self) -> Any:
        if self._root is None:
            zarr = require_extra("zarr", "zarr", f"Reading the Zarr store {self.path}")
            try:
                root = zarr.open(Path(self.path), mode="r")
            except self.errors as error:
                raise InputError(
                    f"Cannot open the Zarr store {self.path} ({error}). Copy or write it again."
                ) from None
            self._root = {Path(self.path).stem: root} if _is_array(root) else root
        return self._root

    def has(self, path: str) -> bool:
        return _is_array(self._node(path))

    def paths(self) -> Iterable[str]:
        if isinstance(root := self.open(), dict):
            return list(root)
        return [path for path, node in root.members(max_depth=None) if _is_array(node)]

    def read_box(self, storage: Storage, box: Box, out: np.ndarray) -> None:
        out[...] = self._node(storage.path)[tuple(slice(side.start, side.stop) for side in box)]

    def _node(self, path: str) -> Any:
        if path not in self._nodes:
            self._nodes[path] = self.open().get(path)
        return self._nodes[path]

    def _describe(self, path: str) -> tuple[Storage, Mapping[str, object], Sequence[str]]:
        array = self._node(path)
        if array.dtype.kind not in "biufcS":
            raise InputError(f"holds {array.dtype}, and not plain numbers. Choose another field.")
        attributes = dict(array.attrs)
        names = attributes.get("_ARRAY_DIMENSIONS") or getattr(
            array.metadata, "dimension_names", ()
        )
        # xarray keeps a fill as the array's own in version 2, and a float's as base64 in version 3.
        if "_ARRAY_DIMENSIONS" in attributes and array.metadata.fill_value is not None:
            attributes.setdefault("_FillValue", array.metadata.fill_value)
        if isinstance(fill := attributes.get("_FillValue"), str) and array.dtype.kind == "f":
            attributes["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")
        storage = Storage(
            path, array.shape, array.dtype, False, chunks=array.chunks or None, filters=(0,)
        )
        return storage, attributes, [name or "" for name in names or ()]


def _is_array(node: object) -> bool:
    return hasattr(node, "shape")
