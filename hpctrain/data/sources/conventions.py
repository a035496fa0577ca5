"""What netCDF and MATLAB mean by the attributes that they put on a dataset."""

from typing import NamedTuple

import h5py
import numpy as np

from hpctrain.errors import InputError

# netCDF fills unwritten floats with this and records it in no attribute.
_NETCDF_FLOAT_FILL = 9.969209968386869e36


class Packing(NamedTuple):
    """value = stored * scale + offset, and NaN where `stored` is one of the fills."""

    scale: float
    offset: float
    fills: tuple[float, ...]
    unsigned: bool
    dtype: np.dtype

    def decode(self, stored: np.ndarray) -> np.ndarray:
        numbers = stored.view(stored.dtype.str.replace("i", "u")) if self.unsigned else stored
        values = numbers.astype(self.dtype)
        if (self.scale, self.offset) != (1, 0):
            values *= self.scale
            values += self.offset
        for fill in self.fills:
            values[stored == fill] = np.nan
        return values


def packing_of(dataset: h5py.Dataset, stored: np.dtype) -> Packing | None:
    if stored.kind not in "iuf":
        return None
    scale, offset = _numbers(dataset, "scale_factor"), _numbers(dataset, "add_offset")
    if scale.size > 1 or offset.size > 1:
        raise InputError("has more than one scale_factor or add_offset. Set decode to false.")
    fills = [*_numbers(dataset, "_FillValue"), *_numbers(dataset, "missing_value")]
    if stored.kind == "f" and dataset.dtype == stored and dataset.fillvalue == _NETCDF_FLOAT_FILL:
        fills.append(dataset.fillvalue)
    unsigned = _text(dataset, "_Unsigned").lower() == "true" and stored.kind == "i"
    if not (scale.size or offset.size or fills or unsigned):
        return None
    return Packing(
        scale=scale.item() if scale.size else 1,
        offset=offset.item() if offset.size else 0,
        fills=tuple({fill.item() for fill in fills}),
        unsigned=unsigned,
        dtype=np.result_type(np.float32, stored, *(a.dtype for a in (scale, offset) if a.size)),
    )


def is_from_matlab(dataset: h5py.Dataset) -> bool:
    return "MATLAB_class" in dataset.attrs


def refuse_lookalikes(dataset: h5py.Dataset) -> None:
    """Some datasets read as numbers without an error, but those numbers are not data."""
    if _numbers(dataset, "MATLAB_empty").any():
        raise InputError("is an empty MATLAB array. Choose another field or leave this file out.")
    if _text(dataset, "MATLAB_class") == "char":
        raise InputError("is MATLAB text (char), not numbers. Choose another field.")


def _numbers(dataset: h5py.Dataset, name: str) -> np.ndarray:
    values = np.ravel(dataset.attrs.get(name, ()))
    return values if values.dtype.kind in "iuf" else np.empty(0)


def _text(dataset: h5py.Dataset, name: str) -> str:
    value = dataset.attrs.get(name, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
