"""From the data settings to the reader's fields."""

from collections.abc import Mapping

from hpctrain._comm import Communicator
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.fields import lengths_name
from hpctrain.data.sources.paths import Paths
from hpctrain.errors import InputError, near_choices
from hpctrain.loaders.micro_batch import FieldRoles
from hpctrain.models.base import fixed_output_shapes
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.schema import Settings


def roles_of(settings: Settings) -> FieldRoles:
    # With a window, one field may be both the input and the target.
    repeated = set(settings.inputs) if settings.window else set()
    targets = (f"{name} (next)" if name in repeated else name for name in settings.targets)
    return FieldRoles(tuple(settings.inputs), tuple(targets), tuple(settings.weights))


def inputs_of(settings: Settings, scaled: ScaledModel) -> FieldRoles:
    """The fields that a trained model reads from files."""
    if scaled.columns and len(scaled.columns) != len(settings.inputs):
        raise InputError(
            f"The model takes {len(scaled.columns)} input(s), and inputs names "
            f"{len(settings.inputs)}. Set inputs to one field for each, in the model's order."
        )
    return FieldRoles(tuple(settings.inputs))


def trained_lengths(roles: FieldRoles, scaled: ScaledModel) -> dict[str, int]:
    """A built-in model and the scaling take padded rows only at the length they know."""
    fixed = fixed_output_shapes(scaled.model)
    if not (fixed or scaled.scales):
        return {}
    inputs = [column.shape for column in scaled.columns]
    known = [scale.mean.shape if scale else () for scale in scaled.target_scales]
    targets = fixed or known
    groups = (roles.inputs, inputs), (roles.targets, targets), (roles.weights, targets)
    return {
        name: shape[0]
        for names, shapes in groups
        for name, shape in zip(names, shapes, strict=False)
        if shape
    }


def open_shards(
    paths: Paths,
    settings: Settings,
    roles: FieldRoles,
    comm: Communicator,
    *extra: str,
    pad_to: Mapping[str, int] | None = None,
) -> ShardedDataset:
    """Fields that are padded anyway get the length in `pad_to`, and otherwise their longest."""
    steps_in, steps_out = settings.window or (0, 0)
    now, following = range(steps_in), range(steps_in, steps_in + steps_out)
    wanted = [
        *((name, name, now) for name in (*roles.inputs, *extra)),
        *((n, path, following) for n, path in zip(roles.targets, settings.targets, strict=False)),
        *((name, name, following) for name in roles.weights),
    ]
    lengths = {lengths_name(name) for name, _, _ in wanted}  # they come with their field
    fields = {}
    for name, path, steps in wanted:
        # Rows that happen to be equally long must have their lengths too, if the model takes them.
        padded = path in (*settings.pad, *settings.lengths) or lengths_name(name) in roles.inputs
        if name not in lengths:
            fields[name] = _field(path, steps, settings, padded and (pad_to or {}).get(name, True))
    return ShardedDataset(
        paths, fields, comm, memory_budget=settings.memory_budget, lanes=settings.lanes
    )


def fitted_roles(roles: FieldRoles, data: ShardedDataset) -> FieldRoles:
    """The roles, checked. Two fields under other names than the defaults are input and target."""
    names = list(data.shapes)
    if roles.inputs == ("x",) and "x" not in names and len(names) <= 2:
        if roles.targets == ("y",) and len(names) == 2:
            roles = FieldRoles((names[0],), (names[1],), roles.weights)
        elif not roles.targets:
            roles = FieldRoles((names[0],))
    for name in (*roles.inputs, *roles.targets, *roles.weights):
        if name not in names:
            raise InputError(f"The data has no field {name!r}. {near_choices(name, names)}")
        if data.dtypes[name].kind not in "fiubc":
            raise InputError(f"The field {name!r} holds text, and a model takes numbers.")
    return roles


def _field(path: str, steps: range, settings: Settings, pad: bool | int) -> Field:
    constant = path in settings.constants
    return Field(
        path,
        row_axis=settings.row_axis,
        trajectory_axis=settings.trajectory_axis,
        steps=None if constant else steps or None,
        constant=constant,
        pad=pad,
        lengths=settings.lengths.get(path),
        decode=settings.decode,
    )
