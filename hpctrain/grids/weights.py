"""Finds which axes of a target its weights lie along, as a land mask or a latitude weight does."""

from collections.abc import Sequence

from hpctrain.base.errors import InputError
from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import frame_shape_of
from hpctrain.data.grids import Grid, GridAxes
from hpctrain.data.sources.axes import key_of
from hpctrain.loaders.micro_batch import NEXT, FieldRoles


def weight_axes(
    data: ShardedDataset, roles: FieldRoles, grid_axes: Sequence[int]
) -> dict[int, GridAxes]:
    """Return `Batching.weight_axes` for the targets whose weights are a map or follow an axis."""
    found = {}
    names = roles.weights * len(roles.targets) if len(roles.weights) == 1 else roles.weights
    for index, (name, target) in enumerate(zip(names, roles.targets, strict=False)):
        axes = _axes_in_frame(data, grid_axes, name, target)
        weights = frame_shape_of(data, name)
        is_placed = all(side == 1 or axis in axes for axis, side in enumerate(weights.shape))
        if grid_axes and not is_placed:
            raise InputError(
                f"The weights {name!r}, of shape {list(weights.shape)}, are neither a map on the "
                f"grid of {data.fields[target].path!r} nor clearly along one of its axes. Give a "
                "map, or a variable of a netCDF file, which names its axes."
            )
        # Weights follow the target's leading axes, unless something says otherwise.
        is_stated = weights.names or not _fits_leading_axes(weights.shape, data.shapes[target])
        if not (is_placed and (grid_axes or (weights.is_constant and is_stated))):
            continue
        weights_have_frames = data.fields[name].steps is not None
        target_has_frames = data.fields[target].steps is not None
        if weights_have_frames and not target_has_frames:
            continue
        leading: list[int | None] = [0]
        if target_has_frames:
            leading.append(1 if weights_have_frames else None)
        shift = 2 if weights_have_frames else 1
        found[index] = (*leading, *(None if axis is None else shift + axis for axis in axes))
    return found


def _axes_in_frame(
    data: ShardedDataset, grid_axes: Sequence[int], name: str, target: str
) -> Sequence[int | None]:
    """Return, for each axis of the target's frame, the axis of the weights along it, or None."""
    weights, values = frame_shape_of(data, name), frame_shape_of(data, target)
    every_axis = range(len(values.shape))
    if weights.shape == values.shape:
        ours, theirs = ([key_of(name) for name in side.names] for side in (values, weights))
        if len(set(ours)) == len(every_axis) and sorted(ours) == sorted(theirs):
            return [theirs.index(name) for name in ours]  # A square map may be transposed.
        return every_axis
    target = target.removesuffix(NEXT)
    if grid_axes:
        grid = Grid.of({target: values, name: weights}, grid_axes, [target])
        follows = dict(zip(grid.axes[target], grid.axes[name], strict=True))
        return [follows.get(axis) for axis in every_axis]
    frames = {target: values, name: weights._replace(is_constant=True)}
    return Grid.of(frames, every_axis, [target]).axes[name]


def _fits_leading_axes(sides: Sequence[int], shape: Sequence[int]) -> bool:
    return len(sides) <= len(shape) and all(n in (1, m) for n, m in zip(sides, shape, strict=False))
