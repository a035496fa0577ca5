"""Writes an output as a Zarr store of version 3, in the form that xarray reads."""

import json
import math
import os
import re
import shutil
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from hpctrain.base import atomic
from hpctrain.base.description import Variable
from hpctrain.base.extras import require_extra
from hpctrain.workflows.output_file import require_replaceable
from hpctrain.workflows.output_store import MARK, OutputStore, mark_of

_CHUNK_BYTES = 1 << 20
_METADATA = "zarr.json"
_FILE_OF_A_STORE = re.compile(r"([^/]+/)?zarr\.json|[^/]+/c(/\d+)*")


class ZarrStore(OutputStore):
    """A Zarr store. An alias shares its array's files, where the file system has hard links."""

    def __init__(self, out: Path) -> None:
        super().__init__(out)
        self._zarr = require_extra("zarr", "zarr", f"Writing the Zarr store {out}")
        self._arrays: dict[str, Any] = {}

    def add(self, variables: Mapping[str, Variable]) -> None:
        for name, variable in variables.items():
            self._arrays[name] = array = self._group.create_array(
                name,
                shape=variable.shape,
                dtype=str if variable.is_text else variable.dtype,
                chunks=_chunks(variable),
                fill_value=np.nan if variable.dtype.kind == "f" else None,
                dimension_names=variable.dimensions,
                attributes={k: np.asarray(v).tolist() for k, v in variable.attributes.items()},
            )
            if variable.values is not None:
                array[...] = variable.values

    def __getitem__(self, name: str) -> Any:
        return self._arrays[name]

    def add_alias(self, alias: str, name: str) -> bool:
        arrays = self._arrays.values()
        is_dimension = any(alias in (array.metadata.dimension_names or ()) for array in arrays)
        if is_dimension or (self._draft / alias).exists():
            return False
        shutil.copytree(self._draft / name, self._draft / alias, copy_function=_link)
        return True

    def publish(self, attributes: Mapping[str, str]) -> None:
        mark = mark_of(_arrays_in(self._draft), attributes)
        self._group.update_attributes({**attributes, MARK: mark})
        # The library warns that the specification lacks this summary, but xarray looks for it.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self._zarr.consolidate_metadata(self._draft)
        self._require_replaceable()
        atomic.publish_folder(self._draft, self.out)

    def _require_replaceable(self) -> None:
        kind = "an earlier store of predictions"
        require_replaceable(self.out, kind, _holds_only_predictions, is_folder=True)

    def _new_draft(self) -> Path:
        return atomic.new_draft_folder(self.out)

    def _open(self, stack: ExitStack) -> None:
        self._group = self._zarr.create_group(self._draft, zarr_format=3)


def _chunks(variable: Variable) -> tuple[int, ...]:
    """Return chunks of whole pieces, so that no chunk is written again for each lead."""
    if not variable.shape:
        return ()
    piece = variable.piece or variable.shape[1:]
    rows = _CHUNK_BYTES // max(1, math.prod(piece) * variable.dtype.itemsize)
    return tuple(max(1, side) for side in (min(rows, variable.shape[0]), *piece))


def _link(source: str, target: str) -> None:
    """Share a chunk. Metadata is copied, so that an array's attributes can change alone."""
    if Path(source).name != _METADATA:
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copy(source, target)


def _arrays_in(store: Path) -> list[str]:
    return [entry.name for entry in store.iterdir() if entry.name != _METADATA]


def _holds_only_predictions(store: Path) -> bool:
    """Return whether `predict` made this store, and nobody has added to it since."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        attributes = json.loads((store / _METADATA).read_bytes())["attributes"]
        if attributes[MARK] != mark_of(_arrays_in(store), attributes):
            return False
        files = (path.relative_to(store) for path in store.rglob("*") if not path.is_dir())
        return all(_FILE_OF_A_STORE.fullmatch(file.as_posix()) for file in files)
    return False
