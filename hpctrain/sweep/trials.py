"""Builds a checked `Sweep` from a file's content, and each trial's settings from that."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hpctrain.base.checker import checked, whole_number
from hpctrain.base.errors import InputError, blaming, near_choices
from hpctrain.base.options import (
    CLASSIFICATION_LOSSES,
    REGRESSION_LOSSES,
    as_list,
    working_directory,
)
from hpctrain.base.scores import (
    METRICS,
    OF_ENSEMBLES,
    USUAL_KEYS,
    USUAL_METRICS,
    full_key,
    is_score,
    metric_name,
    metric_of,
)
from hpctrain.builders import subjects
from hpctrain.optim.spec_parser import (
    OptimizerLine,
    lines_naming_code,
    parse_optimizers,
    read_optimizer_lines,
    with_option,
)
from hpctrain.settings.checking import NAMING_CODE, make_settings, overlaid, require_setting
from hpctrain.settings.definitions import Settings, is_free
from hpctrain.settings.unused import warn_of_idle_settings
from hpctrain.settings.user_code import find
from hpctrain.settings.yaml_file import setting_name
from hpctrain.sweep.folder import Sweep, trial_name, with_splits
from hpctrain.sweep.ranges import Range, draw
from hpctrain.sweep.resources import Resources, warn_of_repeated_options

MAX_TRIALS = 100_000
_OPTIONS = ("samples", "sampler", "sample_seed", "metric", "slurm", "prune", "average_over")
# A run may change these when it resumes, but trials that differ in them do not compare.
_FREE_BUT_DECISIVE = ("train", "valid", "epochs")
_PATHS = ("train", "valid", "init_from", "optimizer_file")
_PRUNE = {"min_epochs": 1, "factor": 2}  # and the least that each may be
_EXAMPLE = "`sweep: {lr: [0.001, 0.01]}`"

_Lists = dict[str, list[object]]


class _NeedsCode(Exception):
    """The optimizer is unknown, unless the model's file registers it."""


def make_sweep(source: dict[str, object], out: Path, runs_code: bool) -> Sweep:
    """Return the sweep that a file's content describes, after checking all its trials.

    Without `runs_code`, the checks end where they would need the model's file.
    """
    settings = dict(source)
    space = _space(settings.pop("sweep", None))
    options = _options(settings, space)
    del settings["out"]
    for name in settings:
        require_setting(name, _OPTIONS)
    grid, drawn = _values(space, options)

    def all_of(name: str) -> list[object]:
        given = [settings.get(name), *grid.get(name, ()), *drawn.get(name, ())]
        return [item for one in given for item in as_list(one) if item]

    identity = {n: v for n, v in settings.items() if not is_free(n) or n in _FREE_BUT_DECISIVE}
    paths = [str(path) for name in _PATHS for path in all_of(name)]
    paths += [str(code) for name in NAMING_CODE for code in all_of(name) if ":" in str(code)]
    lines = (str(line) for one in all_of("optimizer") for line in as_list(one))
    paths += [code for line in lines for code in lines_naming_code(line).values()]
    if key := subjects.description_key(settings.get("model")):
        paths += [
            str(one[key]) for one in all_of("model_args") if isinstance(one, dict) and key in one
        ]
    if not all(path.startswith(("/", "~")) for path in paths):
        # Counted from out, so that a project may move as a whole.
        identity["the working directory, seen from out,"] = os.path.relpath(
            working_directory(), out
        )
    files = {str(path) for path in all_of("optimizer_file")} - {"none", "null"}
    sweep = Sweep(
        out=out,
        directory=str(working_directory()),
        source=source,
        settings=settings,
        identity=identity,
        optimizer_files={path: read_optimizer_lines(path) for path in sorted(files)},
        keys=list(space),
        grid=grid,
        drawn=drawn,
        metric=_metric(options.get("metric")),
        slurm=options.get("slurm", {}),
        prune=_prune(options.get("prune")),
        average_over=_average_over(options.get("average_over"), list(space)),
    )
    if sweep.prune and sweep.metric and not is_score(sweep.metric):
        raise InputError(f"prune needs a loss or a metric of each epoch, and not {sweep.metric}.")
    Resources.of(sweep.slurm)
    warn_of_repeated_options(sweep.slurm)
    with suppress(_NeedsCode):
        warn_of_idle_settings(_checked_trials(sweep, runs_code))
    subjects.warn_of_unused_keys(settings)
    if json.loads(json.dumps(source)) != source:
        raise InputError("A value is NaN, which cannot be stored. Quote it.")
    return sweep


def _space(given: object) -> dict[str, object]:
    if not (isinstance(given, dict) and given):
        raise InputError(f"sweep must map settings to lists or ranges, as in {_EXAMPLE}.")
    space = {}
    for written, values in given.items():
        if (key := _key(str(written))) in space:
            raise InputError(f"sweep gives {key} twice, in different spellings. Keep one.")
        space[key] = values
    return space


def _key(written: str) -> str:
    name, dot, rest = written.partition(".")
    name = setting_name(name)
    return f"{name}{dot}{rest.lower() if name == 'optimizer' else rest}"


def _options(settings: dict[str, object], space: dict[str, object]) -> dict[str, object]:
    """Remove and return the sweep's own options, which may stand beside `sweep` or inside it."""
    options = {}
    for name in _OPTIONS:
        if name in settings and name in space:
            raise InputError(f"{name} stands both inside sweep and beside it. Keep one.")
        if (value := settings.pop(name, space.pop(name, None))) is not None:
            options[name] = value
    if not space:
        raise InputError(f"sweep names no setting. Add one, as in {_EXAMPLE}.")
    return options


def _values(space: dict[str, object], options: dict[str, object]) -> tuple[_Lists, _Lists]:
    grid, ranges = {}, {}
    for key, given in space.items():
        _require_key(key)
        if isinstance(given, dict):
            ranges[key] = Range.of(key, given)
        elif given in ([], None):
            raise InputError(f"The list of {key} is empty. Give it values, or remove it.")
        elif isinstance(given, list):
            grid[key] = given
        else:
            raise InputError(
                f"{key} in sweep must be a list or a range, not {given!r}. Put it in brackets, or "
                "move it out of sweep."
            )
    if ranges and "samples" not in options:
        raise InputError(f"{next(iter(ranges))} is a range, so set samples, as in `samples: 16`.")
    if not ranges and (unused := [name for name in _OPTIONS[:3] if name in options]):
        raise InputError(
            f"{unused[0]} applies to ranges, and this sweep has only lists, which make a grid. "
            "Remove it, or write {choice: [...]} to draw from a list."
        )
    samples = checked("samples", whole_number(at_least=1), options.get("samples", 1))
    seed = checked("sample_seed", whole_number(at_least=0), options.get("sample_seed", 0))
    if (count := samples * math.prod(map(len, grid.values()))) > MAX_TRIALS:
        raise InputError(
            f"The sweep has {f'{count:,}' if count < 1e18 else 'far too many'} trials, and "
            f"{MAX_TRIALS:,} is the most. Use fewer values or samples."
        )
    return grid, draw(ranges, samples, str(options.get("sampler", "random")).lower(), seed)


def _require_key(key: str) -> None:
    name, dot, _ = key.partition(".")
    require_setting(name, _OPTIONS, " to sweep")
    if name == "out":
        raise InputError("out cannot be swept, since trial N lives in OUT/trial-NNNN.")
    if dot and not re.fullmatch(
        r"(model_args|loss_weights|loss_shares)\..+|optimizer\.([0-9]{1,9}\.)?[a-z_]\w*", key
    ):
        raise InputError(
            f"{key} cannot be swept. A key with a dot is model_args.KEY, optimizer.KEY, "
            "optimizer.N.KEY, loss_weights.NAME or loss_shares.NAME."
        )


def _metric(given: object) -> str | None:
    return None if given is None else full_key(str(given))


def _prune(given: object) -> dict[str, int]:
    if given is None or given is False:
        return {}
    if not isinstance(given, dict):
        raise InputError("prune must be a mapping, as in `prune: {min_epochs: 3, factor: 3}`.")
    written = {str(key).lower(): value for key, value in given.items()}
    if unknown := [key for key in written if key not in _PRUNE]:
        raise InputError(f"prune has no key {unknown[0]!r}. {near_choices(unknown[0], _PRUNE)}")
    return {
        key: checked(f"{key} of prune", whole_number(at_least=least), written.get(key, 3))
        for key, least in _PRUNE.items()
    }


def _average_over(given: object, keys: list[str]) -> list[str]:
    words = [word for item in as_list(given or []) for word in str(item).replace(",", " ").split()]
    names = list(dict.fromkeys(map(_key, words)))
    for name in names:
        if name not in keys:
            raise InputError(
                f"average_over names {name}, which is not swept. {near_choices(name, keys)}"
            )
    return with_splits(names, keys)


def settings_of(sweep: Sweep, number: int, runs_code: bool = True) -> Settings:
    """Return a trial's settings: the shared ones, with its values of the swept ones."""
    values = sweep.values(number)
    given = overlaid(sweep.settings, {key: v for key, v in values.items() if "." not in key})
    given = {"report": False, **given, "out": str(sweep.out / trial_name(number))}
    lines = sweep.optimizer_files.get(str(given.get("optimizer_file")))
    if lines and "optimizer" not in given:
        given |= {"optimizer": lines, "optimizer_file": None}
    for name in ("model_args", "loss_weights", "loss_shares"):
        if entries := dict(_under(f"{name}.", values)):
            given = overlaid(given, {name: entries})
    settings = make_settings(subjects.with_presets(given))
    if not (options := _under("optimizer.", values)):
        return settings
    lines = [str(line) for line in _optimizers(settings, runs_code)]
    for key, value in sorted(options, key=lambda option: "." in option[0]):  # N.KEY wins
        index, _, name = key.rpartition(".")
        lines = with_option(lines, name, value, int(index) if index else None)
    return settings.model_copy(update={"optimizer": lines[0] if len(lines) == 1 else lines})


def _checked_trials(sweep: Sweep, runs_code: bool) -> Iterator[Settings]:
    """Yield each trial's settings, checked as far as they can be without the data or the model."""
    parsed: dict[str, list[OptimizerLine]] = {}
    for number in range(sweep.count):
        values = ", ".join(f"{key}={value}" for key, value in sweep.values(number).items())
        with blaming(f"In trial {number} ({values})"):
            settings = settings_of(sweep, number, runs_code)
            if settings.follow:
                raise InputError("Trials are ranked on the same rows, so a sweep cannot follow.")
            for name, key in (("metric", sweep.metric), ("monitor", settings.monitor)):
                _require_measured(name, key, settings)
            if (text := str(settings.optimizer)) not in parsed:
                parsed[text] = _optimizers(settings, runs_code)
            _require_score(settings, parsed[text], sweep.metric or sweep.monitor)
        yield settings
    optimizers = (line for lines in parsed.values() for line in lines)
    if "lr" in sweep.keys and not any(line.takes_lr for line in optimizers):
        raise InputError(
            "Sweeping lr has no effect, since each optimizer has its own or takes none. "
            "Sweep optimizer.lr, or another optimizer.KEY."
        )


def _under(prefix: str, values: dict[str, object]) -> list[tuple[str, object]]:
    return [(key.removeprefix(prefix), v) for key, v in values.items() if key.startswith(prefix)]


def _optimizers(settings: Settings, runs_code: bool) -> list[OptimizerLine]:
    """Parse the optimizers. The model's file is imported only if it may register an unknown one."""
    try:
        return parse_optimizers(settings.optimizer)
    except InputError as unknown:
        if ":" not in settings.model:
            raise
        if not runs_code:
            raise _NeedsCode from None
        try:
            find("model", settings.model)
        except InputError as error:
            raise InputError(f"{unknown} {error}") from None
    return parse_optimizers(settings.optimizer)


def _require_measured(name: str, key: str | None, settings: Settings) -> None:
    """Refuse a key that no trial measures. Names of terms and targets are checked only later."""
    asked = [f"valid_{metric_name(reference)}" for reference in settings.metrics]
    if settings.members > 1:
        asked += [f"valid_{metric}" for metric in OF_ENSEMBLES]
    if key is None or key.partition("/")[0] in (*USUAL_KEYS, *asked):
        return
    if (name, key) == ("monitor", "rel_loss"):
        return
    hint = near_choices(key, [*USUAL_KEYS, *asked])
    if metric_of(key) in METRICS and metric_of(key) not in USUAL_METRICS:
        hint = f"Add {metric_of(key)} to metrics."
    elif metric_of(key) in OF_ENSEMBLES and settings.members == 1:
        hint = "Set members to 2 or more."
    raise InputError(f"{name} cannot be {key.removeprefix('valid_')!r}. {hint}")


def _require_score(settings: Settings, optimizers: list[OptimizerLine], metric: str | None) -> None:
    if not settings.train:
        raise InputError("Set train to HDF5 files, folders or patterns.")
    if (metric or "valid_").startswith("valid_") and not (
        settings.valid or settings.valid_period or settings.valid_fraction or settings.folds
    ):
        raise InputError("There is no validation data to rank by. Set valid or valid_fraction.")
    if any(line.loss_function for line in optimizers):
        return
    if metric == "valid_accuracy" and settings.loss in REGRESSION_LOSSES:
        raise InputError(f"The loss {settings.loss} gives no accuracy. Set metric to valid_rmse.")
    if metric in ("valid_rmse", "valid_mae", "valid_r2") and settings.loss in CLASSIFICATION_LOSSES:
        raise InputError(f"The loss {settings.loss} gives no {metric}. Set metric to accuracy.")
