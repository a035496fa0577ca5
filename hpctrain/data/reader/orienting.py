"""Brings all files to one orientation of their grids, and notices grids that still differ."""

from collections.abc import Iterable

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.axes import Axis, key_of
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.field_metadata import FieldMetadata
from hpctrain.data.sources.indexing import sliced

_BACKWARDS = slice(None, None, -1)


class OtherGrid(UserWarning):
    """Files hold a field at different coordinates."""


class Orientation:
    """The direction of each named axis, which the first field that has the axis decides.

    Attributes:
        contrast: The first difference that no turning removes.
    """

    def __init__(self, expected: Iterable[FieldMetadata], origin: str) -> None:
        self.contrast: str | None = None
        self._directions: dict[str, str] = {}
        self._seen: dict[object, tuple[Axis, str]] = {}
        self._orders: dict[int, tuple[tuple[str, ...], str]] = {}
        for place, meaning in enumerate(expected):
            self._directions |= {
                key_of(name): sign
                for name, sign in zip(meaning.axes, meaning.directions, strict=True)
                if sign
            }
            if meaning.axes:
                self._orders[place] = tuple(map(key_of, meaning.axes)), origin

    def turned(self, column: Column, place: int, origin: str) -> Column:
        """Return the column with its axes running the agreed way.

        `place` is the number of its field, and `origin` names the field and its file.
        """
        axes, items = list(column.axes), [slice(None)] * len(column.axes)
        self._require_order(tuple(axes[n].key for n in column.inner_axes), place, origin)
        for number in column.inner_axes:
            axis = axes[number]
            if (sign := _direction(axis)) and self._directions.setdefault(axis.key, sign) != sign:
                axes[number], items[number] = axis.part(_BACKWARDS), _BACKWARDS
            self._compare(axes[number], (place, axis.key), origin)
            if column.row_axis is not None:
                self._seen.setdefault(axis.key, (axes[number], origin))
        for axis in column.picked:
            if axis.kind != "time":
                self._compare(axis, (place, axis.key), origin)
        if _BACKWARDS not in items:
            return column
        return column._replace(storage=sliced(column.storage, items), axes=tuple(axes))

    def compare_constant(self, column: Column, origin: str) -> None:
        """Compare the grid of a constant from another file with that of the other fields."""
        for axis in (column.axes[number] for number in column.inner_axes):
            if axis.key in self._seen and axis.kind == "space":
                self._compare(axis, axis.key, origin)

    def _require_order(self, keys: tuple[str, ...], place: int, origin: str) -> None:
        ours, first = self._orders.setdefault(place, (keys, origin))
        if keys != ours and sorted(keys) == sorted(ours):
            raise InputError(
                f"{origin} has the axes {', '.join(keys)}, but {first} has {', '.join(ours)}. "
                "Write both in one order."
            )

    def _compare(self, axis: Axis, key: object, origin: str) -> None:
        if axis.values is None or self.contrast:
            return
        ours, first = self._seen.setdefault(key, (axis, origin))
        if (
            ours.values is None
            or ours.values is axis.values
            or len(ours.values) != len(axis.values)
        ):
            return
        wanted = ours.values.astype(float)
        # One file may hold in float32 what another holds in float64.
        tolerance = 1e-3 * np.abs(np.diff(wanted)).min() if len(wanted) > 1 else 0
        if (differs := ~np.isclose(axis.values, wanted, 1e-6, tolerance)).any():
            at = differs.argmax()
            self.contrast = (
                f"{origin} has the {axis.name} {axis.values[at]:g} "
                f"where {first} has {wanted[at]:g}."
            )


def described(meaning: FieldMetadata, column: Column) -> FieldMetadata:
    """Add the names and directions of a frame's axes to `meaning`, if the file names any."""
    axes = [column.axes[number] for number in column.inner_axes] if column.axes else []
    if not (column.is_box and any(axis.name for axis in axes)):
        return meaning
    return meaning._replace(
        axes=tuple(a.name for a in axes), directions=tuple(map(_direction, axes))
    )


def _direction(axis: Axis) -> str:
    if axis.values is None or len(axis.values) < 2 or not axis.name:
        return ""
    before, after = axis.values[:-1], axis.values[1:]
    return "+" if (after > before).all() else "-" if (after < before).all() else ""
