"""Turns what the user gave into valid settings, or into one message about what is wrong."""

import glob
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hpctrain.base.checker import explanation
from hpctrain.base.errors import InputError, blaming, near_choices
from hpctrain.base.options import as_float, checked_path, merged_value
from hpctrain.data.fields import companions
from hpctrain.models.builtins import BUILTINS
from hpctrain.optim.spec_parser import (
    SOAP_LR,
    is_only_soap,
    read_optimizer_lines,
    wants_full_batch,
    with_references,
)
from hpctrain.settings.definitions import Settings, is_set
from hpctrain.settings.field_names import FIELD_OPTIONS, fed_inputs, with_options_respelt
from hpctrain.settings.values import is_object

DEFAULT_BATCH_SIZE = 64
ALTERNATIVES = (
    ("batch_size", "num_batches"),
    ("valid", "valid_fraction"),
    ("valid", "folds"),
    ("valid_fraction", "folds"),
    ("valid_period", "valid_fraction"),
    ("valid_period", "folds"),
    ("drop_last", "allow_duplicates"),
    ("optimizer", "optimizer_file"),
)
NAMING_CODE = ("model", "loss", "objective", "constraint", "after_update")
OF_WINDOWS = ("series", "stride", "dilation", "residual", "rollout", "valid_rollout")
_RANK_DEPENDENT = {
    "per_rank": "the rows of a batch then depend on the ranks",
    "compression": "each rank then rounds its own sum",
    "compile": "compiled and eager calls round differently",
}
_MOST_FRAMES = 10**8
_UNSET = ("none", "null", "[]", "()", "false", "f", "no", "n", "off")


def make_settings(given: Mapping[str, object]) -> Settings:
    """Return checked settings, with dependent defaults filled in and paths made absolute."""
    settings = with_options_respelt(parse_settings(given))
    _check_together(settings)
    return settings.model_copy(update=_resolved(settings))


def parse_settings(given: Mapping[str, object]) -> Settings:
    """Check each value alone. Whether the values go together is left to `make_settings`."""
    values = {}
    for name, value in given.items():
        require_setting(name)
        is_none = isinstance(value, str) and value.lower() in ("none", "null")
        may_be_empty = not Settings.model_fields[name].default
        if not (value is None or (is_none and may_be_empty)):
            values[name] = value
    try:
        return Settings.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise InputError(explanation(error["loc"][0], error)) from None


def overlaid(base: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, Any]:
    """Lay `changes` over `base`. Mappings such as model_args are merged.

    A setting that is switched on in `changes` also removes its alternative from `base`.
    """
    merged = dict(base)
    for pair in ALTERNATIVES:
        for name, other in (pair, pair[::-1]):
            change = changes.get(name)
            if str(change).lower().strip(".") not in _UNSET and as_float(change) != 0:
                merged.pop(other, None)
    for name, value in changes.items():
        merged[name] = merged_value(merged.get(name), value)
    return merged


def require_setting(name: str, others: Iterable[str] = (), purpose: str = "") -> None:
    """Refuse an unknown name. `others` are offered too, as names that the user may have meant."""
    if name not in Settings.model_fields:
        hint = near_choices(str(name), [*Settings.model_fields, *others])
        if name == "sweep":
            hint = "Run a sweep file with `hpctrain sweep`."
        raise InputError(f"There is no setting {name!r}{purpose}. {hint}")


def _check_together(settings: Settings) -> None:
    for first, second in ALTERNATIVES:
        if is_set(settings, first) and is_set(settings, second):
            raise InputError(f"Set {first} or {second}, not both.")
    own = BUILTINS[settings.model].settings if settings.model in BUILTINS else ("model_args",)
    for name in ("model_args", *(name for entry in BUILTINS.values() for name in entry.settings)):
        if name not in own and is_set(settings, name):
            instead = " and ".join(own)
            raise InputError(f"{name} has no effect on the model {settings.model}. Use {instead}.")
    if len(settings.window) not in (0, 2):
        raise InputError("window takes two numbers: the steps in and the steps out, such as 4 1.")
    _check_time_and_grid(settings)
    if not settings.targets and (not settings.objective or settings.model in BUILTINS):
        raise InputError(
            "targets must not be empty, unless an objective trains a model of your own."
        )
    if settings.weights and not settings.targets:
        raise InputError("weights belong to targets. Without those, name that field in inputs.")
    if len(settings.weights) not in (0, 1, len(settings.targets)):
        raise InputError("weights takes one field, or one for each target.")
    if settings.precision and settings.dtype == "float64":
        raise InputError("precision applies to float32. Remove it, or set dtype to float32.")
    if settings.per_rank and (settings.parallel_processes or settings.num_batches):
        raise InputError("per_rank goes with neither parallel_processes nor num_batches.")
    if settings.follow and settings.batch_step and settings.schedule and not settings.epoch_steps:
        raise InputError(
            "With follow, epochs grow, so a schedule with batch_step cannot know the run's steps. "
            "Set epoch_steps."
        )
    for name, reason in _RANK_DEPENDENT.items():
        if settings.slices and getattr(settings, name):
            raise InputError(f"slices cannot go with {name}, since {reason}. Remove one.")
    used = [*settings.inputs, *settings.targets, *settings.weights]
    used += [owner for name, owner in companions(settings.concatenate).items() if name in used]
    if settings.fold >= (settings.folds or 1):
        raise InputError(f"fold counts from 0, so fold {settings.fold} needs folds above that.")
    if settings.concatenate and (settings.window or settings.grid_axes):
        raise InputError("window and grid_axes need rows of one shape, and go without concatenate.")
    for name in FIELD_OPTIONS:
        for field in getattr(settings, name):
            if field not in (*used, settings.split_by):
                raise InputError(
                    f"{name} names {field!r}, which is not among the inputs, targets or weights. "
                    f"{near_choices(field, used)}"
                )


def _check_time_and_grid(settings: Settings) -> None:
    for name in OF_WINDOWS:
        if is_set(settings, name) and not settings.window:
            raise InputError(f"{name} needs window: the steps in and the steps out, such as 4 1.")
    if settings.crop and not settings.grid_axes:
        raise InputError("crop needs grid_axes, which says which axes of one step are space.")
    if len(settings.crop) not in (0, 1, len(settings.grid_axes)):
        raise InputError("crop takes one size, or one for each of grid_axes.")
    if settings.grid_axes and not settings.targets:
        raise InputError("grid_axes needs targets, which say what the model's channels are.")
    if settings.grid_axes and (settings.pad or settings.lengths):
        raise InputError(
            "grid_axes needs rows of one shape, and so goes with neither pad nor lengths."
        )
    span = sum(settings.window) * settings.dilation * most_applications(settings)
    if span > _MOST_FRAMES:
        raise InputError(
            f"window, dilation and rollout make {span:,} steps, and the limit is {_MOST_FRAMES:,}."
        )
    repeats = most_applications(settings) > 1
    for name, is_used in (("residual", settings.residual), ("A rollout", repeats)):
        if is_used and not fed_inputs(settings):
            raise InputError(f"{name} needs a target that is among the inputs too, written alike.")


def most_applications(settings: Settings) -> int:
    return max(settings.rollout, settings.valid_rollout or 1)


def _resolved(settings: Settings) -> dict[str, object]:
    update: dict[str, object] = {
        "train": [_absolute_pattern("train", path) for path in settings.train],
        "valid": [_absolute_pattern("valid", path) for path in settings.valid],
        "out": _absolute("out", settings.out) if settings.out else None,
        "init_from": _absolute("init_from", settings.init_from) if settings.init_from else None,
    }
    for name in NAMING_CODE:
        reference = getattr(settings, name)
        update[name] = absolute_code(name, reference) if reference else None
    update["metrics"] = [absolute_code("metrics", name) for name in dict.fromkeys(settings.metrics)]
    builtin = BUILTINS.get(settings.model)
    for name, value in {
        "standardize": bool(settings.grid_axes),
        **(builtin.defaults if builtin else {}),
    }.items():
        if getattr(settings, name) is None:
            update[name] = value
    lines = settings.optimizer
    if settings.optimizer_file:
        lines, update["optimizer_file"] = read_optimizer_lines(settings.optimizer_file), None
    absolute = partial(with_references, change=partial(absolute_code, "optimizer"))
    made_absolute = absolute(lines) if isinstance(lines, str) else list(map(absolute, lines))
    if made_absolute != settings.optimizer:
        update["optimizer"] = made_absolute
    # So high a rate would undo what earlier weights have learned.
    if is_only_soap(lines) and "lr" not in settings.model_fields_set and not settings.init_from:
        update["lr"] = SOAP_LR
    is_full = wants_full_batch(lines) and settings.step_freq == 1
    if settings.batch_size is None and settings.num_batches is None and not is_full:
        update["batch_size"] = DEFAULT_BATCH_SIZE
    return update


def _absolute(setting: str, path: str) -> str:
    with blaming(setting):
        return str(Path(checked_path(path)).absolute())


def absolute_code(setting: str, reference: str) -> str:
    """Return a reference to code with its file's path made absolute, if it names a file."""
    source, _, member = reference.rpartition(":")
    if source.endswith(".py") and not is_object(source):
        return f"{_absolute(setting, source)}:{member}"
    return reference


def _absolute_pattern(setting: str, path: str) -> str:
    """Make a path or pattern absolute, without taking the working directory as a pattern."""
    whole = _absolute(setting, path)
    if os.path.lexists(whole) or not glob.has_magic(path) or path.startswith(("/", "~")):
        return whole
    return str(Path(glob.escape(str(Path.cwd())), path))
