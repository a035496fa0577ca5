"""The units and axes of the report's maps, as far as the data states them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpctrain.data.forecasting import axes_of
from hpctrain.data.sources.axes import Axis
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.shards import ShardLoader


def labelled(shown: dict[str, Any], loader: Loader, grid_axes: Sequence[int]) -> dict[str, Any]:
    """Add the units, and a description of each axis, to one of `Sample.maps`."""
    field = loader.schema.targets[shown["target"]]
    axes = [Axis()] * len(field.frame_shape)
    if isinstance(loader, ShardLoader):
        axes = axes_of(loader.data, loader.batching.roles.targets[shown["target"]])
    # A picture shows the last two axes of the grid, and a line its only one.
    numbers = grid_axes[-2:]
    described = [
        _described(axes[number], field.frame_shape[number], step)
        for number, step in zip(numbers, shown["steps"][-len(numbers) :], strict=True)
    ]
    return shown | {"units": field.metadata.units, "axes": described}


def _described(axis: Axis, length: int, step: int) -> dict[str, Any]:
    """Return the axis's label and the coordinate of each pixel, or else each pixel's index."""
    values, units = axis.values, axis.attributes.get("units")
    if values is None or values.dtype.kind not in "fiu" or not _is_monotonic(values.astype(float)):
        label = f"{axis.name} (index)" if axis.name else "Index"
        return {"label": label, "values": list(range(0, length, step)), "rises_upwards": False}
    return {
        "label": f"{axis.name} ({units})" if units else axis.name,
        "values": values[::step].tolist(),
        "rises_upwards": axis.attributes.get("positive") != "down",
    }


def _is_monotonic(values: np.ndarray) -> bool:
    gaps = np.diff(values)
    return bool(np.isfinite(values).all() and ((gaps > 0).all() or (gaps < 0).all()))
