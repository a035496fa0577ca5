"""Decides which coordinates of the data, beyond its axes, are true of the predictions too."""

from collections.abc import Sequence

from hpctrain.base.errors import listing
from hpctrain.base.log import logger
from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import column_of
from hpctrain.data.sources.axes import kind_of
from hpctrain.data.sources.coordinates import Coordinate
from hpctrain.data.sources.points import role_of
from hpctrain.grids.target_places import TargetPlace
from hpctrain.settings.definitions import Settings

_TIMING = ("time", "valid_time", "forecast_period", "forecast_reference_time")


def is_timing(coordinate: Coordinate) -> bool:
    """Return whether a coordinate says when the data holds, or when it was forecast.

    A forecast has a start and leads of its own, so it takes over none of these.
    """
    return coordinate.attributes.get("standard_name", coordinate.name) in _TIMING


def with_true_scalars(
    places: Sequence[TargetPlace], data: ShardedDataset, settings: Settings
) -> list[TargetPlace]:
    """Return the places with the scalar coordinates that hold for all rows of the predictions.

    The time and the member of the inputs are those of every target. Other scalars, such as a
    height, describe only their own field. A warning names what is lost.
    """
    table = data.reader.table
    names = [name for name in settings.inputs if name in table.outputs]
    names = [name for name in names if not table.outputs[name].field.constant]
    scalars = [
        c for name in names for c in column_of(data, name).coordinates.auxiliary if not c.axes
    ]
    if not scalars:
        return list(places)
    uneven = {one for name in names for one in _differing_between_files(data, name)}
    first = {one.name: one for one in reversed(scalars)}
    disputed = {one.name for one in scalars if _content(one) != _content(first[one.name])}
    common = [one for one in first.values() if one.name not in disputed and _holds_for_all(one)]

    def is_replaced(one: Coordinate) -> bool:
        return bool(settings.window) and is_timing(one)

    found, kept = [], set()
    for place in places:
        every = {one.name: one for one in (*common, *place.coordinates.auxiliary)}.values()
        true = tuple(c for c in every if c.axes or not (c.name in uneven or is_replaced(c)))
        kept |= {one.name for one in true}
        found.append(place._replace(coordinates=place.coordinates._replace(auxiliary=true)))
    lost = [c for c in first.values() if c.name not in kept and not is_replaced(c)]
    if said := sorted(repr(c.name) for c in lost if role_of(c.name, c.attributes) != "Z"):
        logger.warning(
            f"The predictions lack the scalar coordinates {listing(said)}, which differ between "
            "the files or describe only an input."
        )
    return found


def _holds_for_all(scalar: Coordinate) -> bool:
    is_member = (
        kind_of(str(scalar.attributes.get("standard_name", scalar.name)), {}) == "trajectory"
    )
    return is_member or is_timing(scalar)


def _content(scalar: Coordinate) -> tuple[object, object]:
    return scalar.key, scalar.attributes.get("units")


def _differing_between_files(data: ShardedDataset, name: str) -> set[str]:
    """Return the names of a field's scalar coordinates that some file gives another value.

    Levels are not among them, since files are matched by those, in whatever units.
    """
    table = data.reader.table
    own = (one for one in column_of(data, name).coordinates.auxiliary if not one.axes)
    first = {c.name: _content(c) for c in own if role_of(c.name, c.attributes) != "Z"}
    columns = (g.columns[table.outputs[name].column] for _, g in table.catalog.groups if g.rows)
    return {
        one.name
        for column in columns
        for one in column.coordinates.auxiliary
        if one.name in first and _content(one) != first[one.name]
    }
