"""Where a model's outputs lie in the data that it predicts on, which need not hold the targets."""

import json
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from hpctrain.base.errors import InputError
from hpctrain.base.log import logger
from hpctrain.data import ShardedDataset
from hpctrain.data.comparing import metadata_of
from hpctrain.data.forecasting import axes_of, column_of, frame_shape_of, in_order_of_files
from hpctrain.data.sources.axes import Axis, key_of
from hpctrain.data.sources.axis_matching import places_among
from hpctrain.data.sources.coordinates import NO_COORDINATES, Coordinate, FieldCoordinates
from hpctrain.data.sources.field_metadata import (
    PROJECTIONS,
    FieldMetadata,
    KnownCoordinate,
    metadata_from,
)
from hpctrain.grids.layout import Layout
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
    fed = {target: settings.inputs[index] for index, target in fed_inputs(settings).items()}
    trained_inputs = {
        name: trained_metadata(scaled, "input", index)
        for index, name in enumerate(settings.inputs)
        if name in data.reader.table.outputs  # which lacks the lengths of ragged rows
    }
    inputs, places = _Inputs(data, trained_inputs, _other_grid_axes(settings, scaled)), []
    for index in range(len(settings.targets)):
        trained = trained_metadata(scaled, "target", index)
        if index in fed and fed[index] in trained_inputs:
            place = inputs.place_of_input(fed[index])
        else:
            place = inputs.place_of(trained)
        place = place._replace(units=trained.units)
        # Models of earlier releases know no coordinates, and keep the order that they always gave.
        places.append(_in_file_order(place) if trained.coordinates else place)
    return places


def placed_for(data: ShardedDataset, settings: Settings, scaled: ScaledModel) -> ScaledModel:
    """Return the model, told which points of its matched inputs are those of training."""
    if not (isinstance(layout := scaled.layout, Layout) and layout.packs_fields):
        return scaled
    fields = list(zip(settings.inputs, layout.inputs, strict=False))
    if any(len(frame_shape_of(data, name).shape) != len(one.shape) for name, one in fields):
        return scaled  # The check of shapes says so.
    points = [_points(data, settings, scaled, layout, n) for n in range(len(layout.grids))]
    if all(one is None for one in points):
        return scaled
    _check_grids_moved_together(points, layout)
    layout = layout.at_points([None if one is None else torch.tensor(one) for one in points])
    return scaled.changed(layout=layout)


def _points(
    data: ShardedDataset, settings: Settings, scaled: ScaledModel, layout: Layout, grid_number: int
) -> np.ndarray | None:
    """Return `Gaps.trained_points` of one grid, or None if none of its inputs has coordinates."""
    trained = layout.grids[grid_number]
    sides, found = list(trained), dict[int, np.ndarray]()
    for index, (name, field) in enumerate(zip(settings.inputs, layout.inputs, strict=False)):
        if field.grid_number != grid_number:
            continue
        among = places_among(trained_metadata(scaled, "input", index), metadata_of(data, name))
        for number, axis in enumerate(field.grid):
            if axis is not None:
                sides[number] = frame_shape_of(data, name).shape[axis]
            if axis in among:
                places = field._replace(steps=0).to_channels(torch.tensor(among[axis])[None])
                found.setdefault(number, places[0, 0].numpy())
    if not found:
        return None
    for number, along in enumerate(np.indices(sides, sparse=True)):
        # An axis without coordinates is that of training if it is as long.
        found.setdefault(number, np.where(sides[number] == trained[number], along, -1))
    return np.stack(np.broadcast_arrays(*(found[number] for number in sorted(found))))


def _check_grids_moved_together(points: Sequence[np.ndarray | None], layout: Layout) -> None:
    """Refuse inputs of which only some grids have left the region of training."""
    is_kept = {
        number: np.array_equal(one, np.indices(layout.grids[number]))
        for number, one in enumerate(points)
        if one is not None
    }
    names = {is_kept.get(one.grid_number): one.name for one in reversed(layout.inputs)}
    if True in names and False in names:
        raise InputError(
            f"The input {names[False]!r} lies at other points than in training, and "
            f"{names[True]!r}, on another grid, at the same. Give both for one region."
        )
    if layout.has_own_target_grid and False in names:
        logger.warning(
            f"The input {names[False]!r} lies at other points than in training, and no input lies "
            "on the grid of the targets. So the predictions get no coordinates in space, and no "
            "place is marked as missing."
        )


def trained_metadata(scaled: ScaledModel, role: str, index: int) -> FieldMetadata:
    """Return what the training data said of an input or a target."""
    return metadata_from(scaled.fields.get(place_of(role, index), {}))


def _other_grid_axes(settings: Settings, scaled: ScaledModel) -> dict[str, Sequence[int | None]]:
    """Return the axes in space of each input that does not lie on the grid of the targets."""
    placed = scaled.layout.inputs if isinstance(scaled.layout, Layout) else []
    return {n: one.grid for n, one in zip(settings.inputs, placed, strict=False) if one.grid_number}


class _Inputs:
    """The axes and coordinates of the inputs, which a target has if it had them in training.

    The axes in `apart` belong to other grids, whatever they are called, and so to no target.
    """

    def __init__(
        self,
        data: ShardedDataset,
        trained: Mapping[str, FieldMetadata],
        apart: Mapping[str, Sequence[int | None]],
    ) -> None:
        self._data, self._trained = data, trained
        self._names = in_order_of_files(data, trained)
        self._coordinates = [column_of(data, n).coordinates for n in self._names if n not in apart]
        self._axes: dict[Hashable, Axis] = {}
        self._owners: dict[Hashable, tuple[str, int]] = {}  # the input and the length of each axis
        for name in self._names:
            metadata, sides = trained[name], frame_shape_of(data, name).shape
            for number, axis in enumerate(axes_of(data, name)[: len(metadata.axes)]):
                if metadata.axes[number] and number not in apart.get(name, ()):
                    self._axes.setdefault(_identity(metadata, number), axis)
                    self._owners.setdefault(_identity(metadata, number), (name, sides[number]))

    def place_of_input(self, name: str) -> TargetPlace:
        """Return an input's place. Axes that it shares with an earlier file are as in that file."""
        column, axes, metadata = (
            column_of(self._data, name),
            axes_of(self._data, name),
            self._trained[name],
        )
        sides, renamed = frame_shape_of(self._data, name).shape, {}
        for number, axis in enumerate(axes[: len(metadata.axes)]):
            identity = _identity(metadata, number)
            owner, length = self._owners.get(identity, (name, 0))
            if length == sides[number] and column_of(self._data, owner).home != column.home:
                axes[number] = self._axes[identity]
                renamed[axis.name] = axes[number].name
        shared = {(one.name, one.axes, one.shape): one for one in self._auxiliary}
        auxiliary = []
        for one in column.coordinates.auxiliary:
            if renamed.keys().isdisjoint(one.axes):
                auxiliary.append(one)
                continue
            along = tuple(renamed.get(axis, axis) for axis in one.axes)
            auxiliary.append(shared.get((one.name, along, one.shape), one._replace(axes=along)))
        coordinates = column.coordinates._replace(auxiliary=tuple(auxiliary))
        return TargetPlace(tuple(axes), column.picked, coordinates)

    def place_of(self, target: FieldMetadata) -> TargetPlace:
        """Return the place of a target that is no input. What they lack comes from training."""
        described = json.loads(target.attributes or "{}")
        shared = [self._axes.get(_identity(target, number)) for number in range(len(target.axes))]
        axes = [axis or Axis(name) for axis, name in zip(shared, target.axes, strict=True)]
        found, own = self._along([axis for axis in shared if axis]), []
        for one in target.coordinates:
            if any(shared[n] for n in one.axes) or (one.is_space and self._have_moved):
                continue
            attributes = described.get(one.name) or ({"units": one.units} if one.units else {})
            if one.axes and not one.is_auxiliary:
                number = one.axes[0]
                axes[number] = axes[number]._replace(values=one.values, attributes=attributes)
            else:
                names = tuple(target.axes[number] for number in one.axes)
                own.append(Coordinate.of(one.name, names, one.values, attributes))
        if not (found.grid_mappings or self._have_moved):
            mappings = described.get(PROJECTIONS, {}).items()
            found = found._replace(
                grid_mappings=tuple(
                    Coordinate.of(n, (), np.zeros((), "i4"), a) for n, a in mappings
                )
            )
        found = found._replace(
            auxiliary=(*found.auxiliary, *own),
            attributes={**described.get("", {}), **found.attributes},
        )
        return TargetPlace(tuple(axes), (), found)

    @cached_property
    def _have_moved(self) -> bool:
        """Whether the inputs lie on another region or mesh than in training."""
        for name, trained in self._trained.items():
            pairs = zip(_in_space(trained), _in_space(metadata_of(self._data, name)), strict=False)
            for before, now in ((first.values, second.values) for first, second in pairs):
                if before.shape != now.shape or not np.allclose(before, now, 1e-6, equal_nan=True):
                    return True
        return False

    def _along(self, axes: Sequence[Axis]) -> FieldCoordinates:
        """Return the inputs' auxiliary coordinates along these axes, and their grid mapping."""
        names = {axis.name for axis in axes}
        auxiliary = tuple(one for one in self._auxiliary if names.issuperset(one.axes))
        mapped = next((known for known in self._coordinates if known.grid_mappings), None)
        if mapped is None or not (auxiliary or any(axis.kind == "space" for axis in axes)):
            return FieldCoordinates(auxiliary)
        attributes = {k: text for k, text in mapped.attributes.items() if k == "grid_mapping"}
        return FieldCoordinates(auxiliary, mapped.grid_mappings, attributes)

    @cached_property
    def _auxiliary(self) -> list[Coordinate]:
        """The auxiliary coordinates of all inputs, except scalars, which hold for only one."""
        every = (one for known in reversed(self._coordinates) for one in known.auxiliary)
        return list({one.name: one for one in every if one.axes}.values())


def _identity(metadata: FieldMetadata, axis: int) -> Hashable:
    """Return a value that is equal for the axes that two fields shared in training."""
    own = (one for one in metadata.coordinates if one.axes == (axis,) and not one.is_auxiliary)
    # In space, the same name and length suffice, as the fields of one data set share their grid.
    places = [one.values.shape if one.is_space else tuple(one.values.tolist()) for one in own]
    return key_of(metadata.axes[axis]), *places


def _in_space(metadata: FieldMetadata) -> list[KnownCoordinate]:
    return [one for one in metadata.coordinates if one.is_space and not one.has_labels]


def _in_file_order(place: TargetPlace) -> TargetPlace:
    axes, orders, coordinates = [], [], place.coordinates
    for axis in place.axes:
        order = None if axis.places is None else np.argsort(axis.places)
        if order is not None:
            axis, coordinates = axis.part(order), coordinates.take(axis.name, order)
        axes.append(axis)
        orders.append(order)
    return place._replace(axes=tuple(axes), coordinates=coordinates, orders=tuple(orders))
