"""Checks that the fields which are stacked on one grid lie at the same coordinates."""

from collections.abc import Sequence

from hpctrain.base.errors import InputError
from hpctrain.data import ShardedDataset
from hpctrain.data.comparing import metadata_of
from hpctrain.data.sources.axes import key_of
from hpctrain.data.sources.field_metadata import KnownCoordinate
from hpctrain.data.sources.points import comparable, places_of


def require_aligned(data: ShardedDataset, grid_axes: Sequence[int]) -> None:
    """Refuse fields that have different values of one coordinate of the grid.

    Coordinates of different names are not compared, so the grids may be staggered.
    """
    outputs = data.reader.table.outputs
    first: dict[str, tuple[str, KnownCoordinate]] = {}
    for name in sorted(outputs, key=lambda name: outputs[name].field.constant):
        field, metadata = outputs[name].field, metadata_of(data, name)
        count = len(metadata.axes)
        if not count:
            continue
        spans_grid = not field.constant and count >= len(grid_axes)
        on_grid = {axis % count for axis in grid_axes} if spans_grid else set(range(count))
        for ours in metadata.coordinates:
            if ours.values.size < 2 or not on_grid.issuperset(ours.axes):
                continue
            if spans_grid:
                first.setdefault(key_of(ours.name), (field.path, ours))
            path, theirs = first.get(key_of(ours.name), (field.path, ours))
            # Fields that vary and differ in size get the message about their shapes.
            if (field.constant or ours.values.size == theirs.values.size) and _differ(ours, theirs):
                raise InputError(
                    f"{field.path!r} has {_in_words(ours)}, but {path!r} has {_in_words(theirs)}. "
                    "With grid_axes, all fields must lie at the same points. Cut them to one "
                    "region, in their files or with slices."
                )


def _differ(ours: KnownCoordinate, theirs: KnownCoordinate) -> bool:
    if ours.encoded == theirs.encoded:
        return False
    if ours.values.size != theirs.values.size or (side := comparable(ours, theirs)) is None:
        return True
    wanted, given, tolerance = (values.ravel() for values in side)
    return places_of([side._replace(wanted=wanted, given=given, tolerance=tolerance)]) is None


def _in_words(coordinate: KnownCoordinate) -> str:
    values = coordinate.values.ravel()
    return f"{values.size:,} values of {coordinate.name} from {values[0]} to {values[-1]}"
