"""From the settings for grids and time, and the data's schema, to layouts and rollouts."""

from collections.abc import Callable, Sequence

from hpctrain.base.errors import InputError
from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import narrowed_in_time, step_of
from hpctrain.data.grids import Crop, Grid, GridAxes, Step
from hpctrain.grids.layout import Layout, Placement
from hpctrain.grids.rollout import Rollout
from hpctrain.grids.stepping import Stepping
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import NEXT, FieldRoles
from hpctrain.loaders.schema import Schema
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.builtins import BUILTINS
from hpctrain.settings.definitions import Settings
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.supervised import Supervised


def one_application(loader: Loader, settings: Settings) -> Loader:
    """The same windows, with only the steps that the model takes and gives at once."""
    if not (settings.window and isinstance(loader, ShardLoader)):
        return loader
    fields, inputs = loader.data.fields, loader.batching.roles.inputs
    steps = {
        name: field.steps and field.steps[: settings.window[name not in inputs]]
        for name, field in fields.items()
    }
    if max(settings.rollout, settings.valid_rollout or 1) == 1 or all(
        steps[n] == f.steps for n, f in fields.items()
    ):
        return loader
    return ShardLoader(narrowed_in_time(loader.data, steps), loader.batching).head(loader.rows)


def layout_for(settings: Settings, loss: Loss, describe: Callable[[], Schema]) -> Layout:
    """Return the layout of a new model, still without the means that take a pass over the data."""
    if loss.kind == "classes" or (settings.residual and loss.classifies):
        raise InputError(
            "grid_axes and residual are for fields of values, and the loss is for classes."
        )
    bases = []
    if settings.residual:
        input_of = {target: index for index, target in Stepping.of(settings).fed.items()}
        bases = [input_of.get(target) for target in range(len(settings.targets))]
    if not settings.grid_axes:
        return Layout(bases=bases)
    schema = describe()
    placed, inputs = _placements(schema, settings.grid_axes), len(schema.inputs)
    return Layout(placed[:inputs], placed[inputs:], bases, settings.model in BUILTINS)


def _placements(schema: Schema, grid_axes: Sequence[int]) -> list[Placement]:
    """Find where each input, and then each target, lies on the grid."""
    if not all(field.is_real for field in schema.fields):
        raise InputError("grid_axes takes arrays of real numbers. Slice complex ones in a model.")
    # Data that is given in Python is named by its place, as in "input 1".
    names = [place if f.path is None else f.name for place, f in schema.by_place().items()]
    fields = list(zip(names, schema.fields, strict=True))
    frames = {name: Step(f.frame_shape, f.metadata.axes, f.is_constant) for name, f in fields}
    grid = Grid.of(frames, grid_axes, names[len(schema.inputs) :])
    return [
        Placement(name.removesuffix(NEXT), len(f.frames or ()), f.frame_shape, grid.axes[name])
        for name, f in fields
    ]


def rollout_of(task: Supervised, settings: Settings) -> Rollout:
    """Wrap a task in the stepping that the settings ask for."""
    longer_by = (settings.valid_rollout or settings.rollout) / settings.rollout
    return Rollout(task, Stepping.of(settings), settings.rollout, longer_by)


def crop_of(data: ShardedDataset, roles: FieldRoles, settings: Settings) -> Crop:
    grid = _grid_of(data, roles, settings.grid_axes)
    size = tuple(settings.crop * (len(grid.shape) // len(settings.crop)))
    if any(part > side for part, side in zip(size, grid.shape, strict=True)):
        raise InputError(
            f"crop is {list(size)}, which is larger than the grid, {list(grid.shape)}."
        )
    return Crop(grid, size)


def weight_axes(data: ShardedDataset, roles: FieldRoles, settings: Settings) -> dict[int, GridAxes]:
    """For each target whose weights are a map or follow an axis: which axes they follow."""
    found = {}
    names = roles.weights * (len(roles.targets) if len(roles.weights) == 1 else 1)
    for index, (name, target) in enumerate(zip(names, roles.targets, strict=False)):
        own, theirs = step_of(data, name), step_of(data, target)
        if own.shape == theirs.shape:
            axes: Sequence[int | None] = range(len(own.shape))
        elif settings.grid_axes:
            grid = _grid_of(data, roles, settings.grid_axes)
            follows = dict(zip(grid.axes[target], grid.axes[name], strict=True))
            axes = [follows.get(axis) for axis in range(len(theirs.shape))]
        else:
            grid = Grid.of(
                {target: theirs, name: own._replace(is_constant=True)},
                range(len(theirs.shape)),
                [target],
            )
            axes = grid.axes[name]
        is_placed = all(side == 1 or axis in axes for axis, side in enumerate(own.shape))
        if settings.grid_axes and not is_placed:
            raise InputError(
                f"The weights {name!r}, of shape {list(own.shape)}, are neither a map on the grid "
                f"of {data.fields[target].path!r} nor clearly along one of its axes. Give a map, "
                "or a variable of a netCDF file, which names its axes."
            )
        has_steps = [data.fields[one].steps is not None for one in (name, target)]
        is_clear = settings.grid_axes or (
            own.is_constant and (own.names or not _leads(own.shape, data.shapes[target]))
        )
        if is_placed and is_clear and has_steps != [True, False]:
            lead = [0, *[1 if has_steps[0] else None] * has_steps[1]]
            found[index] = (*lead, *(None if a is None else 1 + has_steps[0] + a for a in axes))
    return found


def _leads(sides: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether weights fit the leading axes, which they follow unless something says otherwise."""
    return len(sides) <= len(shape) and all(n in (1, m) for n, m in zip(sides, shape, strict=False))


def _grid_of(data: ShardedDataset, roles: FieldRoles, grid_axes: Sequence[int]) -> Grid:
    return Grid.of({name: step_of(data, name) for name in data.shapes}, grid_axes, roles.targets)
