"""Describes predictions by the CF conventions, with the coordinates and units of their source."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from hpctrain.base.version import __version__
from hpctrain.builders import subjects
from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import axes_of
from hpctrain.data.sources.axes import Axis, key_of
from hpctrain.loaders.schema import place_of
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.definitions import Settings
from hpctrain.workflows.description import Description, OutputArray
from hpctrain.workflows.output_store import Variable

_WIDER_TYPES = {np.dtype(bool): np.dtype("i1"), np.dtype("f2"): np.dtype("f4")}  # netCDF lacks them


class CFDescription(Description):
    """The variables of netCDF and Zarr. A forecast's dimensions begin with its start and lead."""

    def __init__(self, data: ShardedDataset, settings: Settings, scaled: ScaledModel) -> None:
        self._data, self._settings, self._meanings = data, settings, scaled.fields
        self._known = {
            axis.key: axis for name in reversed(data.shapes) for axis in axes_of(data, name)
        }
        self._new: dict[str, Variable] = {}
        self._sizes: dict[str, int] = {}
        self._leading: list[str] = []
        self._attached: list[str] = []

    @property
    def attributes(self) -> Mapping[str, str]:
        return {"source": f"hpctrain {__version__}"}

    def names_for(self, names: Sequence[str]) -> list[str]:
        """Return names that netCDF accepts: without a slash, and without a star at the start."""
        short = [name.rpartition("/")[2] for name in names]
        if len(set(short)) < len(short):
            short = [name.replace("/", "_") for name in names]
        return [re.sub(r"^\W+", "", name) for name in short]

    def variables(self, arrays: Sequence[OutputArray]) -> dict[str, Variable]:
        self._new = {}
        self._leading = self._leading or self._add_leading()
        for array in arrays:
            self._add(array)
        return self._new

    def _add(self, array: OutputArray) -> None:
        name, target, shape = array.name, array.target, array.bare.shape
        meaning = {} if target is None else self._meanings.get(place_of("target", target), {})
        steps = self._settings.rollout * sum(self._settings.window[1:])
        leading = self._leading[: 2 if shape[1:2] == (steps,) and target is not None else 1]
        sides = shape[len(leading) :]
        names = meaning.get("axes", ())
        names = names if len(names) == len(sides) else [""] * len(sides)
        dimensions = [
            self._dimension(self._axis(word or f"{name}_axis_{number}", side), side)
            for number, (word, side) in enumerate(zip(names, sides, strict=True))
        ]
        attributes = {"units": meaning["units"]} if "units" in meaning else {}
        if self._attached and leading == self._leading:
            attributes["coordinates"] = " ".join(self._attached)
        dtype = _WIDER_TYPES.get(array.bare.dtype, array.bare.dtype)
        self._new[name] = array.bare._replace(
            dtype=dtype, dimensions=(*leading, *dimensions), attributes=attributes
        )

    def _axis(self, name: str, side: int) -> Axis:
        axis = self._known.get(key_of(name), Axis(name))
        return axis if axis.values is not None and len(axis.values) == side else Axis(axis.name)

    def _add_leading(self) -> list[str]:
        settings, rows = self._settings, len(self._data)
        if not settings.window:
            return [self._dimension(Axis("row"), rows)]
        start, lead, further = subjects.forecast_axes(self._data, settings)
        lead_name = self._dimension(lead, settings.rollout * settings.window[1])
        leading = [self._dimension(start, rows), lead_name]
        for axis in further:
            self._coordinate(axis.name, tuple(leading[: np.ndim(axis.values)]), axis)
            self._attached.append(axis.name)
        return leading

    def _dimension(self, axis: Axis, length: int) -> str:
        name = axis.name
        if self._sizes.get(name, length) != length:
            name = f"{name}_{length}"
        if name not in self._sizes:
            self._sizes[name] = length
            if axis.values is not None:
                self._coordinate(name, (name,), axis)
        return name

    def _coordinate(self, name: str, dimensions: tuple[str, ...], axis: Axis) -> None:
        values = np.asarray(axis.values)
        self._new[name] = Variable(values.shape, values.dtype, dimensions, axis.attributes, values)
