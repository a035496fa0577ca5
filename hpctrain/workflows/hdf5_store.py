"""Writes an output as plain HDF5, or as netCDF-4, which is HDF5 with named dimensions."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpctrain.base import atomic
from hpctrain.base.description import Variable
from hpctrain.workflows.output_file import require_replaceable
from hpctrain.workflows.output_store import MARK, OutputStore, mark_of

_UNMARKED_NAME = re.compile(r"(prediction|deviation|lengths)(_\d+)?|ids")


class HDF5Store(OutputStore):
    """An HDF5 file of contiguous datasets. An alias is a hard link, and takes no room."""

    _tracks_order = False

    def add(self, variables: Mapping[str, Variable]) -> None:
        for name, variable in variables.items():
            self.file.create_dataset(name, variable.shape, _stored_type(variable))

    def __getitem__(self, name: str) -> h5py.Dataset:
        return self.file[name]

    def add_alias(self, alias: str, name: str) -> bool:
        with suppress(ValueError, OSError, TypeError):
            self.file[alias] = self.file[name]
            return True
        return False

    def publish(self, attributes: Mapping[str, str]) -> None:
        for key, text in attributes.items():
            self.file.attrs[key] = _attribute(text)
        self.file.attrs[MARK] = _attribute(mark_of(dict(_members(self.file)), self.file.attrs))
        self.file.flush()
        self.file.close()
        self._require_replaceable()
        atomic.publish(self._draft, self.out)

    def _require_replaceable(self) -> None:
        require_replaceable(self.out, "an earlier file of predictions", _holds_only_predictions)

    def _new_draft(self) -> Path:
        return atomic.new_draft(self.out)

    def _open(self, stack: ExitStack) -> None:
        self.file = h5py.File(self._draft, "w", locking=False, track_order=self._tracks_order)
        stack.callback(self._close)

    def _close(self) -> None:
        with suppress(OSError, RuntimeError):  # on a full disk, closing fails as well
            self.file.close()


class NetCDFStore(HDF5Store):
    """A netCDF-4 file."""

    _tracks_order = True  # The netCDF library appends to no other file.

    def add(self, variables: Mapping[str, Variable]) -> None:
        import h5netcdf

        # Opening reads all that the file holds, so it is done once for all variables.
        with h5netcdf.File(self.file, "a") as file:
            for name, variable in variables.items():
                for dimension, length in zip(variable.dimensions, variable.shape, strict=True):
                    if dimension not in file.dimensions:
                        file.dimensions[dimension] = length
                dtype = _stored_type(variable)
                values = None if variable.values is None else variable.values.astype(dtype)
                created = file.create_variable(name, variable.dimensions, dtype, values)
                created.attrs.update({k: _attribute(v) for k, v in variable.attributes.items()})
                if dtype.kind == "f" and (values is None or np.isnan(values).any()):
                    # As HDF5's own fill value, this would have the whole array written twice.
                    created.attrs["_FillValue"] = np.full(1, np.nan, dtype)


def _stored_type(variable: Variable) -> np.dtype:
    return h5py.string_dtype() if variable.is_text else variable.dtype


def _attribute(value: object) -> object:
    """Return plain text as characters, which netCDF's Fortran and C programs expect."""
    if isinstance(value, str) and value and value.isascii():
        return np.bytes_(value)
    return value


def _holds_only_predictions(path: Path) -> bool:
    """Return whether `predict` made this file, and nobody has added to it since."""
    with suppress(OSError, KeyError, RuntimeError), h5py.File(path, "r", locking=False) as file:
        members = dict(_members(file))
        if not all(isinstance(one, h5py.Dataset) and not one.chunks for one in members.values()):
            return False
        if MARK in file.attrs:
            return _text(file.attrs[MARK]) == mark_of(members, file.attrs)
        # Earlier releases left no mark, so their files are known by what they hold.
        if set(file.attrs) - {"_NCProperties"} or "prediction" not in members:
            return False
        # A dataset is equal to its aliases.
        own = {one for name, one in members.items() if _UNMARKED_NAME.fullmatch(name)}
        attached = {name for one in own for name in _text(one.attrs.get("coordinates", "")).split()}
        return all(one in own or one.is_scale or name in attached for name, one in members.items())
    return False


def _members(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dataset with its path, as an alias may have slashes. Links are not followed."""
    for name in group:
        link = group.get(name, getlink=True)
        member = group[name] if isinstance(link, h5py.HardLink) else link
        if isinstance(member, h5py.Group) and len(member):
            yield from _members(member, f"{prefix}{name}/")
        else:
            yield prefix + name, member


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
