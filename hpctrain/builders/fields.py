"""From the data settings to the reader's fields."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from hpctrain.base.collectives import Communicator
from hpctrain.base.errors import InputError, blaming, listing, near_choices
from hpctrain.base.log import logger
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.comparing import MARKS, has_packed_gaps
from hpctrain.data.fields import companions, lengths_name
from hpctrain.data.forecasting import other_grid
from hpctrain.data.reader.orienting import OtherGrid
from hpctrain.data.sources.paths import Paths
from hpctrain.integrations.deepchem.model import is_of_deepchem
from hpctrain.loaders.micro_batch import NEXT, FieldRoles
from hpctrain.models.base import Shape, fixed_output_shapes
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.definitions import Settings, is_set

# Each setting that says what a file's rows are, and the option of `Field` that it becomes.
_ROW_OPTIONS = {
    "window": "steps",
    "row_axis": "row_axis",
    "trajectory_axis": "trajectory_axis",
    "constants": "constant",
    "pad": "pad",
    "lengths": "lengths",
}
_READING = ("decode", "memory_budget", "lanes", "series", "stride")
# Weights that nobody asked for, and that are read because they mark missing targets.
_IMPLIED_WEIGHTS = f"{MARKS} (implied)"


def roles_of(settings: Settings) -> FieldRoles:
    # With a window, one field may be both the input and the target.
    repeated = set(settings.inputs) if settings.window else set()
    targets = (name + NEXT if name in repeated else name for name in settings.targets)
    return FieldRoles(tuple(settings.inputs), tuple(targets), tuple(settings.weights))


def inputs_of(settings: Settings, scaled: ScaledModel) -> FieldRoles:
    """The fields that a trained model reads. An objective may have had more for itself."""
    if settings.objective and 0 < len(scaled.columns) < len(settings.inputs):
        return FieldRoles(tuple(settings.inputs[: len(scaled.columns)]))
    if scaled.columns and len(scaled.columns) != len(settings.inputs):
        raise InputError(
            f"The model takes {len(scaled.columns)} input(s), and inputs names "
            f"{len(settings.inputs)}. Set inputs to one field for each, in the model's order."
        )
    return FieldRoles(tuple(settings.inputs))


def trained_shapes(roles: FieldRoles, scaled: ScaledModel) -> dict[str, Shape]:
    """A built-in model and the scaling take padded rows only at the length they know."""
    fixed = fixed_output_shapes(scaled.model)
    if scaled.packs_fields or not (fixed or scaled.scales):
        return {}
    inputs = [column.shape for column in scaled.columns]
    known = [scale.mean.shape if scale else () for scale in scaled.target_scales]
    targets = fixed or known
    groups = (roles.inputs, inputs), (roles.targets, targets), (roles.weights, targets)
    return dict(pair for names, shapes in groups for pair in zip(names, shapes, strict=False))


def open_shards(
    paths: Paths,
    settings: Settings,
    roles: FieldRoles,
    comm: Communicator,
    *extra: str,
    pad_to: Mapping[str, Shape] | None = None,
) -> ShardedDataset:
    """Fields that are padded anyway get their shape in `pad_to`, and otherwise their longest."""
    steps = steps_by_name(settings, roles, *extra)
    paths_of = dict(zip(roles.targets, settings.targets, strict=False))
    wanted = [(name, paths_of.get(name, name), its_steps) for name, its_steps in steps.items()]
    owners = companions(settings.concatenate)
    wanted += [(owners[name], owners[name], None) for name in steps if name in owners]
    lengths = {*owners, *(lengths_name(name) for name, _, _ in wanted)}  # come with their field
    fields = {}
    for name, path, its_steps in wanted:
        # Rows that happen to be equally long must have their lengths too, if the model takes them.
        padded = path in (*settings.pad, *settings.lengths) or lengths_name(name) in roles.inputs
        if name not in lengths:
            fields[name] = field_for(
                path, its_steps, settings, padded, (pad_to or {}).get(name, ())
            )

    def opened() -> ShardedDataset:
        options = {
            name: getattr(settings, name) for name in ("memory_budget", "lanes", "series", "stride")
        }
        if not (settings.grid_axes and settings.window):
            return ShardedDataset(paths, fields, comm, **options)
        with warnings.catch_warnings(action="ignore", category=OtherGrid):
            data = ShardedDataset(paths, fields, comm, **options)
        if contrast := other_grid(data):
            raise InputError(f"{contrast} With grid_axes, the files must share one grid.")
        return data

    data = opened()
    if not (gaps := _unweighted_gaps(data, roles, comm)):
        return data
    if len(roles.targets) > 1:
        raise InputError(f"{gaps}. Give weights a field for each target, with {MARKS!r} for it.")
    del data
    fields[_IMPLIED_WEIGHTS] = replace(fields[roles.targets[0]], path=MARKS)
    with blaming(f"{gaps}, so all files need the weights {MARKS!r}. Pack the tables together"):
        data = opened()
    if comm.rank == 0:
        logger.warning(f"{gaps}, so {MARKS!r} is taken as the weights, as with --weights {MARKS}.")
    return data


def steps_by_name(settings: Settings, roles: FieldRoles, *extra: str) -> dict[str, range | None]:
    """The steps of a window that each field gives, for `rollout` applications."""
    steps_in, steps_out = settings.window or (0, 0)
    steps = range(
        0, (steps_in + settings.rollout * steps_out) * settings.dilation, settings.dilation
    )
    now, following = steps[:steps_in], steps[steps_in:]
    forced = steps[: len(steps) - steps_out]
    found = {name: now if name in settings.targets else forced for name in roles.inputs}
    found |= dict.fromkeys(set(extra) - found.keys(), now)
    found |= dict.fromkeys((*roles.targets, *roles.weights), following)
    constants = {name + end for name in settings.constants for end in ("", NEXT)}
    return {name: None if name in constants else some or None for name, some in found.items()}


def require_weighted_gaps(data: ShardedDataset, roles: FieldRoles, comm: Communicator) -> None:
    """For data whose fields the user has chosen. Collective."""
    if gaps := _unweighted_gaps(data, fitted_roles(roles, data), comm):
        raise InputError(f"{gaps}. Read the field {MARKS!r} too, and name it in weights.")


def check_file_settings(settings: Settings, data: object, rank: int) -> None:
    """For a run that is given no paths, and so opens no file by these settings."""
    fields = data.fields.values() if isinstance(data, ShardedDataset) else []
    for name, option in _ROW_OPTIONS.items():
        unset = getattr(Field("x"), option)
        if is_set(settings, name) and all(getattr(field, option) == unset for field in fields):
            remedy = (
                f"Give its Fields the option {option}"
                if fields
                else "Give rows as the model takes them, with samples along the first axis, and "
                f"leave {name} out"
            )
            raise InputError(
                f"{name} applies to files that are given as paths, and not to this "
                f"{type(data).__name__}. {remedy}. Or give paths: ShardWriter writes such files."
            )
    if isinstance(data, ShardedDataset) and set(settings.concatenate) - {
        n for n, f in data.fields.items() if f.concatenate
    }:
        raise InputError("To concatenate fields of a ShardedDataset, give them that option.")
    for name in ("rollout", "valid_rollout", "dilation", *(() if fields else ("series", "stride"))):
        if is_set(settings, name):
            raise InputError(
                f"{name} applies to files that are given as paths, and not to this "
                f"{type(data).__name__}."
            )
    reading = ("decode",) if is_of_deepchem(data, "DiskDataset") else _READING
    if rank == 0 and (unused := [name for name in reading if is_set(settings, name)]):
        logger.warning(f"Without data that is given as paths, {listing(unused)} has no effect.")


def fitted_roles(roles: FieldRoles, data: ShardedDataset) -> FieldRoles:
    """The roles, checked. Two fields under other names than the defaults are input and target."""
    names = list(data.shapes)
    if _IMPLIED_WEIGHTS in names:
        roles = replace(roles, weights=(_IMPLIED_WEIGHTS,))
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


def _unweighted_gaps(data: ShardedDataset, roles: FieldRoles, comm: Communicator) -> str | None:
    """Words for zeros that stand for missing targets, and that would be learned."""
    for name in () if roles.weights else roles.targets:
        if name in data.shapes and has_packed_gaps(data, name, comm):
            return f"pack stored 0 for the missing values of {data.fields[name].path!r}"
    return None


def field_for(
    path: str, steps: range | None, settings: Settings, padded: bool = False, row_shape: Shape = ()
) -> Field:
    constant, concatenate = path in settings.constants, path in settings.concatenate
    padded = path in settings.pad or (padded and not concatenate)
    of_step = row_shape[1:] if steps else row_shape
    return Field(
        path,
        row_axis=settings.row_axis,
        trajectory_axis=settings.trajectory_axis,
        steps=steps,
        constant=constant,
        pad=padded and (of_step[0] if of_step else True),
        lengths=settings.lengths.get(path),
        concatenate=concatenate,
        decode=settings.decode,
    )
