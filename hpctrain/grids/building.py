"""From the settings for grids and time, and the data's shapes, to layouts, crops and rollouts."""

from collections.abc import Sequence

from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.builders.data_scan import first_row
from hpctrain.data import ShardedDataset
from hpctrain.data.forecasting import narrowed_in_time, step_of
from hpctrain.data.grids import Crop, Grid, GridAxes, Step
from hpctrain.distributed.group import Group
from hpctrain.grids.layout import Layout, Placement
from hpctrain.grids.rollout import Stepping
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import NEXT, FieldRoles
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.builtins import BUILTINS
from hpctrain.settings.definitions import Settings
from hpctrain.tasks.losses import Loss


def stepping_of(settings: Settings) -> Stepping:
    varying = {n: name for n, name in enumerate(settings.inputs) if name not in settings.constants}
    fed = {
        n: settings.targets.index(name) for n, name in varying.items() if name in settings.targets
    }
    steps_in, steps_out = settings.window or (0, 0)
    return Stepping(
        steps_in, steps_out, fed if settings.window else {}, [n for n in varying if n not in fed]
    )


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


def layout_for(settings: Settings, loss: Loss, loader: Loader, group: Group) -> Layout | None:
    """Without the means, which take a pass over the data. Collective."""
    if not (settings.grid_axes or settings.residual):
        return None
    if loss.kind == "classes" or (settings.residual and loss.classifies):
        raise InputError(
            "grid_axes and residual are for fields of values, and the loss is for classes."
        )
    inputs_of = {target: index for index, target in stepping_of(settings).fed.items()}
    bases = [inputs_of.get(n) for n in range(len(settings.targets))] if settings.residual else []
    if not settings.grid_axes:
        return Layout(bases=bases)
    row, roles = first_row(loader, group), loader.batching.roles
    members = (*row.inputs, *row.targets)
    if not all(isinstance(values, Tensor) and not values.is_complex() for values in members):
        raise InputError("grid_axes takes arrays of real numbers. Slice complex ones in a model.")
    if isinstance(loader, ShardLoader):
        names, fields = [*roles.inputs, *roles.targets], loader.data.fields
        steps = {name: step_of(loader.data, name) for name in names}
        counts = [len(fields[name].steps or ()) for name in names]
    else:
        names = [
            f"{role} {n + 1}"
            for role, some in (("input", row.inputs), ("target", row.targets))
            for n in range(len(some))
        ]
        steps = {name: Step(tuple(v.shape[1:])) for name, v in zip(names, members, strict=True)}
        counts = [0] * len(names)
    grid = Grid.of(steps, settings.grid_axes, names[len(row.inputs) :])
    placed = [
        Placement(name.removesuffix(NEXT), count, steps[name].shape, grid.axes[name])
        for name, count in zip(names, counts, strict=True)
    ]
    return Layout(
        placed[: len(row.inputs)], placed[len(row.inputs) :], bases, settings.model in BUILTINS
    )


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
