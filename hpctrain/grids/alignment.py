"""The fields of one grid must lie at the same coordinates, and all grids must run the same way."""

from collections.abc import Hashable, Sequence

from hpctrain.base.errors import InputError
from hpctrain.data import ShardedDataset
from hpctrain.data.comparing import metadata_of
from hpctrain.data.sources.axes import key_of
from hpctrain.data.sources.axis_matching import roles_of
from hpctrain.data.sources.field_metadata import FieldMetadata, KnownCoordinate
from hpctrain.data.sources.points import comparable, places_of
from hpctrain.grids.placement import Placement


def require_aligned(data: ShardedDataset, grid_axes: Sequence[int]) -> None:
    """Refuse fields that have different values of one coordinate of the grid.

    Coordinates of different names are not compared, so the grids may be staggered. Nor are those
    of different sizes, which belong to different grids or get a message about their shapes.
    """
    outputs = data.reader.table.outputs
    first: dict[Hashable, tuple[str, KnownCoordinate]] = {}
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
            key = key_of(ours.name), ours.values.size
            if spans_grid:
                first.setdefault(key, (field.path, ours))
            path, theirs = first.get(key, (field.path, ours))
            if _differ(ours, theirs):
                raise InputError(
                    f"{field.path!r} has {_in_words(ours)}, but {path!r} has {_in_words(theirs)}. "
                    "With grid_axes, fields of one size must lie at the same points. Cut them to "
                    "one region, in their files or with slices."
                )


def oriented(
    placed: Sequence[Placement], metadata: Sequence[FieldMetadata]
) -> tuple[list[Placement], list[list[int]]]:
    """Give each grid the targets' order of axes, and return its axes that run against theirs.

    The fields are the inputs and then the targets. Axes stay as they are unless files tell.
    """
    bearings: dict[int, list[tuple[str, str]]] = {}  # the meaning and direction of each axis
    for one, known in reversed(list(zip(placed, metadata, strict=True))):
        axes = [axis for axis in one.grid if axis is not None]
        if known.axes and len(axes) == len(one.grid):
            meanings = [r or key_of(n) for r, n in zip(roles_of(known), known.axes, strict=True)]
            bearings.setdefault(one.grid_number, [(meanings[a], known.directions[a]) for a in axes])
    wanted, placed = bearings.pop(0, []), list(placed)
    turned: list[list[int]] = [[] for _ in {one.grid_number for one in placed}]
    for number, given in bearings.items():
        ours, theirs = ([meaning for meaning, _ in side] for side in (wanted, given))
        if not (all(theirs) and sorted(ours) == sorted(set(theirs))):
            continue
        order = list(map(theirs.index, ours))
        turned[number] = [n for n, m in enumerate(order) if {wanted[n][1], given[m][1]} == {*"+-"}]
        for place, one in enumerate(placed):
            if one.grid_number == number:
                placed[place] = one._replace(grid=tuple(one.grid[m] for m in order))
    return placed, turned


def _differ(ours: KnownCoordinate, theirs: KnownCoordinate) -> bool:
    if ours.encoded == theirs.encoded:
        return False
    if (side := comparable(ours, theirs)) is None:
        return True
    wanted, given, tolerance = (values.ravel() for values in side)
    return places_of([side._replace(wanted=wanted, given=given, tolerance=tolerance)]) is None


def _in_words(coordinate: KnownCoordinate) -> str:
    values = coordinate.values.ravel()
    return f"{values.size:,} values of {coordinate.name} from {values[0]} to {values[-1]}"
