"""Predictions as netCDF-4, with the dimensions, coordinates and units of their source."""

import re
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np

from hpctrain.builders import subjects
from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import axes_of
from hpctrain.data.sources.axes import Axis, key_of
from hpctrain.loaders.schema import place_of
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.definitions import Settings
from hpctrain.workflows.prediction_writer import Plan, PredictionWriter


class NetCDFWriter(PredictionWriter):
    """Writes netCDF. A forecast's dimensions start with its last input's time, and the lead."""

    _keeps_order = True

    def __init__(
        self, out: Path, plan: Plan, data: ShardedDataset, settings: Settings, scaled: ScaledModel
    ) -> None:
        super().__init__(out, plan)
        self._data, self._settings, self._meanings = data, settings, scaled.fields
        self._known = {
            axis.key: axis for name in reversed(data.shapes) for axis in axes_of(data, name)
        }
        self._leading: list[str] = []  # the dimensions before those of a frame
        self._attached: list[str] = []  # the coordinates that are not named like a dimension

    def _name_for(self, target: str) -> str:
        """Return a name that netCDF accepts: without a slash, and without a star at its start."""
        return re.sub(
            r"^\W+",
            "",
            target.rpartition("/")[2] if self._has_short_names else target.replace("/", "_"),
        )

    @property
    def _has_short_names(self) -> bool:
        return len({target.rpartition("/")[2] for target in self._plan.targets}) == len(
            self._plan.targets
        )

    def _add(self, name: str, shape: tuple[int, ...], dtype: np.dtype, target: int | None) -> None:
        meaning = {} if target is None else self._meanings.get(place_of("target", target), {})
        with h5netcdf.File(self._file, "a") as file:
            self._leading = self._leading or self._add_leading(file)
            steps = self._settings.rollout * sum(self._settings.window[1:])
            leading = self._leading[: 2 if shape[1:2] == (steps,) and target is not None else 1]
            sides = shape[len(leading) :]
            names = meaning.get("axes", ())
            names = names if len(names) == len(sides) else [""] * len(sides)
            dimensions = [
                _dimension(file, self._axis(word or f"{name}_axis_{number}", side), side)
                for number, (word, side) in enumerate(zip(names, sides, strict=True))
            ]
            variable = file.create_variable(name, (*leading, *dimensions), dtype)
            if "units" in meaning:
                variable.attrs["units"] = meaning["units"]
            if self._attached and leading == self._leading:
                variable.attrs["coordinates"] = " ".join(self._attached)

    def _axis(self, name: str, side: int) -> Axis:
        """Return an axis as the inputs have it, since the targets need not be in the data."""
        axis = self._known.get(key_of(name), Axis(name))
        return axis if axis.values is not None and len(axis.values) == side else Axis(axis.name)

    def _add_leading(self, file: Any) -> list[str]:
        """Add the dimension of the rows, or a forecast's start and lead, and return their names."""
        settings, rows = self._settings, self._plan.rows
        if not settings.window:
            return [_dimension(file, Axis("row"), rows)]
        start, lead, further = subjects.forecast_axes(self._data, settings)
        lead_name = _dimension(file, lead, settings.rollout * settings.window[1])
        leading = [_dimension(file, start, rows), lead_name]
        for axis in further:
            dimensions = tuple(leading[: np.ndim(axis.values)])
            variable = file.create_variable(axis.name, dimensions, data=axis.values)
            variable.attrs.update(axis.attributes)
            self._attached.append(axis.name)
        return leading


def _dimension(file: Any, axis: Axis, length: int) -> str:
    """Add a dimension if it is new, and return its name. A second length gets another name."""
    name = axis.name
    if name in file.dimensions and file.dimensions[name].size != length:
        name = f"{name}_{length}"
    if name not in file.dimensions:
        file.dimensions[name] = length
        if axis.values is not None:
            file.create_variable(name, (name,), data=axis.values).attrs.update(axis.attributes)
    return name
