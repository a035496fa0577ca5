"""Turns the data settings into the reader's fields, and opens files with them."""

from collections.abc import Mapping
from dataclasses import replace

from hpctrain.base.collectives import Communicator
from hpctrain.base.errors import InputError, blaming, listing, near_choices
from hpctrain.base.log import logger
from hpctrain.builders import subjects
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.comparing import MARKS, has_packed_gaps
from hpctrain.data.fields import companions, lengths_name
from hpctrain.data.periods import Period
from hpctrain.data.sources.paths import Paths
from hpctrain.loaders.framing import Framing
from hpctrain.loaders.micro_batch import FieldRoles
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
_DATASET_OPTIONS = ("memory_budget", "lanes", "series", "stride")
_WINDOW_SETTINGS = ("rollout", "valid_rollout", "dilation")
# Weights that nobody asked for, and that are read because they mark missing targets.
_IMPLIED_WEIGHTS = f"{MARKS} (implied)"


def inputs_of(settings: Settings, scaled: ScaledModel) -> FieldRoles:
    """Return the fields that a trained model reads. An objective may have had more for itself."""
    if settings.objective and 0 < len(scaled.columns) < len(settings.inputs):
        return FieldRoles(tuple(settings.inputs[: len(scaled.columns)]))
    if scaled.columns and len(scaled.columns) != len(settings.inputs):
        raise InputError(
            f"The model takes {len(scaled.columns)} input(s), and inputs names "
            f"{len(settings.inputs)}. Set inputs to one field for each, in the model's order."
        )
    return FieldRoles(tuple(settings.inputs))


def trained_shapes(roles: FieldRoles, scaled: ScaledModel) -> dict[str, Shape]:
    """Return the row shapes to pad to, since built-in models and scales take no other length."""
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
    framing: Framing | None = None,
    period: Period | None = None,
) -> ShardedDataset:
    """Open the fields of `roles`, and the `extra` ones, in these files. Collective.

    Args:
        pad_to: The row shapes of fields that are padded anyway. Others get their longest row's.
        framing: How frames become rows, if not as the settings say for training.
        period: The times to take, if not all.
    """
    framing = framing or subjects.framing(settings)
    fields = fields_for(framing.frames(roles, *extra), settings, roles, pad_to or {})
    options = {name: getattr(settings, name) for name in _DATASET_OPTIONS}

    def opened() -> ShardedDataset:
        return framing.open(lambda: ShardedDataset(paths, fields, comm, period=period, **options))

    data = opened()
    framing.require_usable(data, comm)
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


def fields_for(
    frames: Mapping[str, range | None],
    settings: Settings,
    roles: FieldRoles,
    pad_to: Mapping[str, Shape],
) -> dict[str, Field]:
    """Return the reader's field for each name in `frames`, except those that come with another."""
    paths = dict(zip(roles.weights, settings.weights, strict=False))
    paths |= zip(roles.targets, settings.targets, strict=False)
    wanted = [(name, paths.get(name, name), some) for name, some in frames.items()]
    owners = companions(settings.concatenate)
    wanted += [(owners[name], owners[name], None) for name in frames if name in owners]
    implied = {*owners, *(lengths_name(name) for name, _, _ in wanted)}
    fields = {}
    for name, path, some in wanted:
        # Rows that happen to be equally long must have their lengths too, if the model takes them.
        padded = path in (*settings.pad, *settings.lengths) or lengths_name(name) in roles.inputs
        if name not in implied:
            # A file may lack a target if that can be missing, and if it can have another.
            optional = settings.nan_as_missing and name in roles.targets and len(roles.targets) > 1
            fields[name] = field_for(path, some, settings, padded, pad_to.get(name, ()), optional)
    return fields


def require_weighted_gaps(data: ShardedDataset, roles: FieldRoles, comm: Communicator) -> None:
    """Refuse a ShardedDataset of the user's that lacks the weights of its gaps. Collective."""
    if gaps := _unweighted_gaps(data, fitted_roles(roles, data), comm):
        raise InputError(f"{gaps}. Read the field {MARKS!r} too, and name it in weights.")


def check_file_settings(settings: Settings, data: object, rank: int) -> None:
    """Refuse or warn of the settings for opening files, in a run that is given no paths."""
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
    refused = _WINDOW_SETTINGS if fields else (*_WINDOW_SETTINGS, "series", "stride")
    for name in refused:
        if is_set(settings, name):
            raise InputError(
                f"{name} applies to files that are given as paths, and not to this "
                f"{type(data).__name__}."
            )
    reading = ("decode",) if subjects.streams_from_disk(data) else ("decode", *_DATASET_OPTIONS)
    if rank == 0 and (unused := [name for name in reading if is_set(settings, name)]):
        logger.warning(f"Without data that is given as paths, {listing(unused)} has no effect.")


def fitted_roles(roles: FieldRoles, data: ShardedDataset) -> FieldRoles:
    """Return the roles for this data, and refuse fields that it lacks or that hold text.

    If the data has just two fields, under other names than the defaults, they are input and target.
    """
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
    """Describe the zeros that stand for missing targets, if any would be learned as values."""
    if roles.weights:
        return None
    for name in roles.targets:
        if name in data.shapes and has_packed_gaps(data, name, comm):
            return f"pack stored 0 for the missing values of {data.fields[name].path!r}"
    return None


def field_for(
    path: str,
    frames: range | None,
    settings: Settings,
    padded: bool = False,
    row_shape: Shape = (),
    optional: bool = False,
) -> Field:
    """Return the reader's field for a path, with the options that the settings give it."""
    constant, concatenate = path in settings.constants, path in settings.concatenate
    padded = path in settings.pad or (padded and not concatenate)
    frame_shape = row_shape[1:] if frames else row_shape
    pad: bool | int = padded
    if padded and frame_shape:
        pad = frame_shape[0]
    return Field(
        path,
        row_axis=settings.row_axis,
        trajectory_axis=settings.trajectory_axis,
        steps=frames,
        constant=constant,
        pad=pad,
        lengths=settings.lengths.get(path),
        concatenate=concatenate,
        decode=settings.decode,
        optional=optional,
    )
