"""What netCDF's conventions mean by an array's attributes, in whichever format it is stored."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hpctrain.data.sources.source import Found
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


def packing_of(found: Found, stored: np.dtype) -> Packing | None:
    """How to decode values of the type `stored`, or None if they are as they seem."""
    attributes = found.attributes
    if attributes is None or stored.kind not in "iuf":
        return None
    scale, offset = numbers_in(attributes, "scale_factor"), numbers_in(attributes, "add_offset")
    if scale.size > 1 or offset.size > 1:
        raise InputError("has more than one scale_factor or add_offset. Set decode to false.")
    fills = [*numbers_in(attributes, "_FillValue"), *numbers_in(attributes, "missing_value")]
    if stored.kind == "f" and found.storage.dtype == stored and found.fill == _NETCDF_FLOAT_FILL:
        fills.append(np.float64(_NETCDF_FLOAT_FILL))
    unsigned = text_in(attributes, "_Unsigned").lower() == "true" and stored.kind == "i"
    if not (scale.size or offset.size or fills or unsigned):
        return None
    return Packing(
        scale=scale.item() if scale.size else 1,
        offset=offset.item() if offset.size else 0,
        fills=tuple({fill.item() for fill in fills}),
        unsigned=unsigned,
        dtype=np.result_type(np.float32, stored, *(a.dtype for a in (scale, offset) if a.size)),
    )


def numbers_in(attributes: Mapping[str, object], name: str) -> np.ndarray:
    """An attribute's numbers: none, if it is missing or holds something else."""
    values = np.asarray(attributes.get(name, ())).ravel()
    return values if values.dtype.kind in "iuf" else np.empty(0)


def text_in(attributes: Mapping[str, object], name: str) -> str:
    """An attribute as text, which is empty if it is missing."""
    value = attributes.get(name, "")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
