"""What netCDF's conventions mean by an array's attributes, in whichever format it is stored."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.source import Found

# The attributes that a source must pass on.
ATTRIBUTES = frozenset(
    {"scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value"}
    | {"valid_range", "valid_min", "valid_max"}
)

# netCDF gives these for values that were never written, and records them in no attribute.
# Bytes have none, since any of their few values may be data.
_DEFAULT_FILLS = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


class Packing(NamedTuple):
    """How to decode values: stored * scale + offset, and NaN for fills and values out of range."""

    scale: float
    offset: float
    fills: tuple[float, ...]
    lowest: float | None
    highest: float | None
    unsigned: bool
    dtype: np.dtype
    is_implied: bool  # No attribute says that the values are packed, or that some are fills.

    def decode(self, stored: np.ndarray) -> np.ndarray:
        values = _numbers(stored, self.unsigned).astype(self.dtype)
        if (self.scale, self.offset) != (1, 0):
            values *= self.scale
            values += self.offset
        for fill in self.fills:
            values[stored == fill] = np.nan
        if self.lowest is not None:
            values[_numbers(stored, self.unsigned) < self.lowest] = np.nan
        if self.highest is not None:
            values[_numbers(stored, self.unsigned) > self.highest] = np.nan
        return values


def packing_of(found: Found, stored: np.dtype) -> Packing | None:
    """Return how to decode values of the type `stored`, or None if they need no decoding."""
    attributes = found.attributes
    if attributes is None or stored.kind not in "iuf":
        return None
    scale, offset = numbers_in(attributes, "scale_factor"), numbers_in(attributes, "add_offset")
    if scale.size > 1 or offset.size > 1:
        raise InputError("has more than one scale_factor or add_offset. Set decode to false.")
    marked = (*numbers_in(attributes, "_FillValue"), *numbers_in(attributes, "missing_value"))
    fills = {fill.item() for fill in marked}
    unsigned = text_in(attributes, "_Unsigned").lower() == "true" and stored.kind == "i"
    is_implied = not (scale.size or offset.size or fills or unsigned)

    default = None if unsigned else _DEFAULT_FILLS.get(stored.name)
    uses_default = found.is_netcdf and "_FillValue" not in attributes
    if default is not None and (uses_default or found.fill == default):
        fills.add(default)
    is_scaled = bool(scale.size or offset.size)
    lowest, highest = _valid_range(attributes, stored, unsigned, is_scaled)
    if is_implied and not fills and lowest is None and highest is None:
        return None
    unpacked = np.result_type(np.float32, stored, *(a.dtype for a in (scale, offset) if a.size))
    return Packing(
        scale=scale.item() if scale.size else 1,
        offset=offset.item() if offset.size else 0,
        fills=tuple(fills),
        lowest=lowest,
        highest=highest,
        unsigned=unsigned,
        dtype=stored if is_implied and stored.kind == "f" else unpacked,
        is_implied=is_implied,
    )


def numbers_in(attributes: Mapping[str, object], name: str) -> np.ndarray:
    """Return an attribute's numbers, or none if it is missing or holds something else."""
    if name not in attributes:
        return np.empty(0)
    values = np.asarray(attributes[name]).ravel()
    return values if values.dtype.kind in "iuf" else np.empty(0)


def text_in(attributes: Mapping[str, object], name: str) -> str:
    """Return an attribute as text, which is empty if it is missing or holds something else."""
    if type(value := attributes.get(name, "")) is str and not value:
        return ""
    texts = texts_of(value)
    return texts[0] if len(texts) == 1 else ""


def texts_of(values: object, encoding: str = "utf-8") -> tuple[str, ...]:
    """Return a string or an array of strings as a tuple. Other values give an empty one."""
    items = np.asarray(values).ravel().tolist()
    texts = [item.decode(encoding, "replace") if type(item) is bytes else item for item in items]
    return tuple(texts) if all(type(text) is str for text in texts) else ()


def _valid_range(
    attributes: Mapping[str, object], stored: np.dtype, unsigned: bool, is_scaled: bool
) -> tuple[float | None, float | None]:
    """Return the lowest and the highest valid value, in stored units.

    Like the netCDF4 library, this ignores limits that the type cannot hold.
    """

    def limits(name: str) -> list[float]:
        if not (given := numbers_in(attributes, name)).size:
            return []
        if is_scaled and given.dtype.kind == "f" and stored.kind != "f":
            return []  # They are in unpacked units, and would mask nearly everything.
        with np.errstate(all="ignore"):
            cast = given.astype(stored)
        return _numbers(cast, unsigned).tolist() if np.array_equal(cast, given) else []

    if len(both := limits("valid_range")) == 2:
        return both[0], both[1]
    return min(limits("valid_min"), default=None), max(limits("valid_max"), default=None)


def _numbers(stored: np.ndarray, unsigned: bool) -> np.ndarray:
    return stored.view(stored.dtype.str.replace("i", "u")) if unsigned else stored
