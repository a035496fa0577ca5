"""The settings that define a metric. Trials that differ in one cannot be ranked by that metric."""

import json

from hpctrain.base.errors import InputError
from hpctrain.base.scores import BUILT_IN, OF_ENSEMBLES, has_no_direction, metric_of, part_of
from hpctrain.builders import subjects
from hpctrain.sweep.folder import Sweep

# The rows that a metric is measured on, and the weight of each.
OF_THE_ROWS = (
    *("valid", "valid_period", "valid_fraction", "folds", "fold", "split_by", "split_seed"),
    *("row_axis", "trajectory_axis", "decode", "weights", "nan_as_missing"),
    *("window", "series", "stride", "dilation", "valid_rollout"),
)
# What a metric pools, unless it names one term, as `valid_rmse/forces` does.
_OF_THE_TERMS = ("targets", "objective")
# A loss's formula, and the scaling that gives it its units.
_OF_THE_LOSS = (
    *("loss", "objective", "reduction", "loss_shares", "optimizer", "optimizer_file"),
    *("standardize", "train", "period", "model", "init_from", "grid_axes", "residual"),
)
_OF_TRAINING = ("train", "period", "rollout", "crop", "max_n", "epoch_steps")

_REMEDIES = {
    "train": "Set valid, so that all trials are validated on the same files.",
    "period": "Set valid_period, so that all trials are validated on the same times.",
    "rollout": "Set valid_rollout, so that all trials are validated at the same leads.",
    "targets": "Set metric to that of one target, as in valid_rmse/NAME.",
    "grid_axes": "Set metric to the error of one target, as in valid_rmse/NAME.",
    "objective": "Set metric to that of one term, as in valid_rmse/NAME.",
}


def require_one_yardstick(sweep: Sweep, stored: Sweep | None) -> None:
    """Refuse a sweep that cannot be ranked, unless it is already `stored` with that flaw."""
    metric = sweep.metric_among()
    objection = unequal_yardstick(sweep, metric)
    is_as_stored = stored is not None and stored.metric_among() == metric
    if objection and not (stored and unequal_yardstick(stored, metric) and is_as_stored):
        raise InputError(objection)
    has_direction = metric == sweep.monitor and _is_always_set(sweep, "monitor_mode")
    needs_direction = metric_of(metric) not in BUILT_IN or has_no_direction(metric)
    if needs_direction and not (has_direction or is_as_stored):
        raise InputError(
            f"To rank by {metric}, say which way it improves: set monitor to it, and monitor_mode "
            "to min or max."
        )


def unequal_yardstick(sweep: Sweep, metric: str) -> str | None:
    """Return the reason why this metric cannot compare the sweep's groups, or None if it can."""
    defining = _settings_behind(sweep, metric)
    for key in sweep.keys:
        if key.partition(".")[0] in defining and _varies(sweep, key) and not _is_even(sweep, key):
            return (
                f"Trials that differ in {key} cannot be ranked by {metric}, since that setting "
                f"changes what it measures. {_remedy(sweep, key, metric)}"
            )
    return None


def settings_behind_validation(sweep: Sweep) -> set[str]:
    """Return the settings that choose the rows of validation and their leads."""
    names = set(OF_THE_ROWS)
    if not _is_always_set(sweep, "valid"):
        names.add("train")
        if not _is_always_set(sweep, "valid_period"):
            names.add("period")
    if not _is_always_set(sweep, "valid_rollout"):
        names.add("rollout")
    return names


def _settings_behind(sweep: Sweep, metric: str) -> set[str]:
    if metric in ("train_seconds", "rows_per_second"):
        return set()
    names = settings_behind_validation(sweep)
    if not metric.startswith("valid_"):
        names = {*OF_THE_ROWS, *_OF_TRAINING} - {"valid_rollout"}
    if not part_of(metric):
        names.update(_OF_THE_TERMS)
    if metric_of(metric) not in OF_ENSEMBLES:  # The mean of more members has less noise in it.
        names.add("members")
    if metric == sweep.monitor:
        names.add("monitor_mode")
    if metric_of(metric) == "r2":
        names.add("grid_axes")  # whose points share one mean
    if _is_loss(metric):
        names.update(_OF_THE_LOSS)
        if not part_of(metric):
            names.add("loss_weights")
        if subjects.description_key(sweep.settings.get("model")):  # which sets terms and scaling
            names.add("model_args")
    elif metric_of(metric) not in BUILT_IN:
        names.add("metrics")
    return names


def _varies(sweep: Sweep, key: str) -> bool:
    """Whether a swept setting differs between trials in a way that a metric can notice."""
    values = sweep.values_of_key(key)
    if key.startswith("optimizer"):  # which matters only if it names a loss
        lines = [sweep.optimizer_files.get(str(value), value) for value in values]
        if "loss_function" not in f"{key} {lines}".lower():
            return False
    if key == "model":  # which matters only through the default of standardize
        values = ["standardize" in sweep.settings or ":" in str(value) for value in values]
    return any(json.dumps(value) != json.dumps(values[0]) for value in values)


def _is_even(sweep: Sweep, key: str) -> bool:
    """Whether each group has the same values of a setting. Samples are drawn together."""
    together = sweep.drawn if key in sweep.drawn else [key]
    return all(name in sweep.average_over for name in together)


def _is_always_set(sweep: Sweep, name: str) -> bool:
    values = sweep.values_of_key(name) if name in sweep.keys else [sweep.settings.get(name)]
    return all(value and str(value).lower() not in ("none", "null") for value in values)


def _is_loss(metric: str) -> bool:
    return metric_of(metric) in ("loss", "rel_loss")


def _remedy(sweep: Sweep, key: str, metric: str) -> str:
    if key in sweep.average_over:
        return f"Give {key} as a list, so that each group has the same values."
    if key in OF_THE_ROWS:
        return "Give each value a sweep of its own, or name it in average_over."
    if key == "members":
        return "Set metric to valid_crps, which is fair to any number of members from 2."
    if _is_loss(metric):
        return "Set metric to an error such as valid_rmse, or to one term's, as in valid_loss/NAME."
    return _REMEDIES.get(key, "Give each value a sweep of its own.")
