"""Where a model's outputs lie in the data that it predicts on, which need not hold the targets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import axes_of, column_of
from hpctrain.data.sources.axes import Axis, key_of
from hpctrain.data.sources.coordinates import NO_COORDINATES, FieldCoordinates
from hpctrain.loaders.schema import place_of
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.definitions import Settings
from hpctrain.settings.field_names import fed_inputs


class TargetPlace(NamedTuple):
    """The axes and coordinates of one frame of an output, in the order of the data's first file.

    Attributes:
        axes: The output's last axes. It may have others before them, such as a classifier's.
        picked: The axes of which the target is one place, such as its level.
        orders: For each of `axes`, the model's position of each place, or None if it is the same.
    """

    axes: tuple[Axis, ...] = ()
    picked: tuple[Axis, ...] = ()
    coordinates: FieldCoordinates = NO_COORDINATES
    units: str = ""
    orders: tuple[np.ndarray | None, ...] = ()

    def in_file_order(self, output: np.ndarray) -> np.ndarray:
        """Put an output of the model, which is in the order of training, into this order."""
        for number, order in enumerate(self.orders, output.ndim - len(self.orders)):
            if order is not None and number > 0 and output.shape[number] == len(order):
                output = output.take(order, number)
        return output


def target_places(
    data: ShardedDataset, settings: Settings, scaled: ScaledModel
) -> list[TargetPlace]:
    """Return the place of each target, given data that has been matched to the model."""
    inputs = {target: settings.inputs[index] for index, target in fed_inputs(settings).items()}
    grid = _GridOfInputs(data)
    places = []
    for index in range(len(settings.targets)):
        trained = scaled.fields.get(place_of("target", index), {})
        if inputs.get(index) in data.shapes:
            column = column_of(data, inputs[index])
            axes = tuple(axes_of(data, inputs[index]))
            place = TargetPlace(axes, column.picked, column.coordinates)
        else:
            place = grid.place_of(trained.get("axes", ()))
        places.append(place._replace(units=trained.get("units", "")))
    return places


class _GridOfInputs:
    """The axes and coordinates of all inputs, which a target shares where it has the same axes."""

    def __init__(self, data: ShardedDataset) -> None:
        names = list(reversed(data.shapes))  # so that the first input has the last word
        self._axes = {axis.key: axis for name in names for axis in axes_of(data, name)}
        self._coordinates = [column_of(data, name).coordinates for name in data.shapes]

    def place_of(self, names: Sequence[str]) -> TargetPlace:
        axes = tuple(self._axes.get(key_of(name), Axis(name)) for name in names)
        return TargetPlace(axes, (), self._shared(axes))

    def _shared(self, axes: Sequence[Axis]) -> FieldCoordinates:
        """Return the inputs' maps of coordinates along these axes, and their grid mapping."""
        names = {axis.name for axis in axes}
        auxiliary = {
            one.name: one
            for known in reversed(self._coordinates)
            for one in known.auxiliary
            if one.axes and names.issuperset(one.axes)
        }
        shared = FieldCoordinates(tuple(auxiliary.values()))
        mapped = next((known for known in self._coordinates if known.grid_mappings), None)
        if mapped is None or not (auxiliary or any(axis.kind == "space" for axis in axes)):
            return shared
        attributes = {k: text for k, text in mapped.attributes.items() if k == "grid_mapping"}
        return shared._replace(grid_mappings=mapped.grid_mappings, attributes=attributes)
