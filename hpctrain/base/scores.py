"""The keys of a run's numbers, such as `valid_rmse/forces`: their labels, and which way is better.

A key is the data, a metric, and after a slash the term or target that it is about.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

_LABELS = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "nrmse": "NRMSE",
    "vrmse": "VRMSE",
    "max_error": "largest error",
    "roc_auc": "ROC-AUC",
    "pr_auc": "PR-AUC",
    "crps": "CRPS",
}
_OF_THE_EFFORT = {"train_seconds": "Training seconds", "rows_per_second": "Rows per second"}
_MORE_IS_BETTER = ("r2", "accuracy", "roc_auc", "pr_auc", "rows_per_second")

USUAL_METRICS = ("rmse", "mae", "r2", "accuracy")  # Validation gives those that apply, unasked.
METRICS = (*USUAL_METRICS, "nrmse", "vrmse", "max_error", "roc_auc", "pr_auc")
OF_ENSEMBLES = ("crps", "spread")  # Validation gives these when there are several members.
BUILT_IN = (*METRICS, *OF_ENSEMBLES, "loss", "rel_loss", "seconds", "rows_per_second")
BY_LEAD = {  # Lists, with a number for each step ahead.
    "rmse_by_lead": "RMSE",
    "persistence_by_lead": "Persistence",
    "crps_by_lead": "CRPS",
    "spread_by_lead": "Spread",
}
# Those that a run may have whatever its settings, in the order in which they are shown.
USUAL_KEYS = (
    *(f"valid_{name}" for name in (*USUAL_METRICS, "loss")),
    "train_loss",
    *_OF_THE_EFFORT,
)


def full_key(given: str) -> str:
    """Complete a typed key, which may lack `valid_` or have a built-in name in capitals."""
    head, slash, part = given.partition("/")
    if metric_of(head.lower()) in BUILT_IN:
        head = head.lower()
    is_whole = head.startswith(("train_", "valid_")) or head in ("rel_loss", "rows_per_second")
    return f"{'' if is_whole else 'valid_'}{head}{slash}{part}"


def metric_name(reference: str) -> str:
    """Return the name of an entry of the setting `metrics`. For code, that is the function's."""
    return reference.rpartition(":")[2].rpartition(".")[2]


def metric_of(key: str) -> str:
    head = key.partition("/")[0]
    return head.partition("_")[2] if head.startswith(("train_", "valid_")) else head


def part_of(key: str) -> str:
    """Return the term or target that a key is about, or "" for a number over all of them."""
    return key.partition("/")[2]


@cache  # a sweep asks about the same few keys for each of its trials
def is_score(key: str) -> bool:
    """Return whether a key is of a single number that says how good the model is."""
    return key.startswith(("train_", "valid_")) and metric_of(key) not in (
        "rows",
        "seconds",
        *BY_LEAD,
    )


def pools_units(key: str, keys: Iterable[str]) -> bool:
    """Return whether a key is of a number with units over several targets, which may differ."""
    has_units = metric_of(key) in ("rmse", "mae", "max_error", *OF_ENSEMBLES)
    return has_units and sum(other.startswith(f"{key}/") for other in keys) > 1


def stands_in_for_pooled(key: str, keys: Iterable[str]) -> bool:
    """Return whether a target's number is to be shown because the one over all pools units."""
    return bool(part_of(key)) and pools_units(key.partition("/")[0], keys)


def has_no_direction(key: str) -> bool:
    """Return whether neither more nor less is better. A spread should match the error."""
    return metric_of(key) == "spread"


def more_is_better(key: str) -> bool:
    return metric_of(key) in _MORE_IS_BETTER


def metric_label(key: str) -> str:
    return _LABELS.get(metric_of(key), metric_of(key))


def label(key: str) -> str:
    """Return a key's heading, such as `Validation RMSE of forces`."""
    if key in _OF_THE_EFFORT:
        return _OF_THE_EFFORT[key]
    data = "Validation" if key.startswith("valid_") else "Training"
    return f"{data} {metric_label(key)}" + (f" of {part_of(key)}" if part_of(key) else "")


def place_of(key: str) -> tuple[int, str]:
    """Return a sort key that puts the usual keys in their order, after any others."""
    head = key.partition("/")[0]
    return USUAL_KEYS.index(head) if head in USUAL_KEYS else -1, key


def by_lead(numbers: Mapping[str, Any]) -> dict[str, dict[str, list[float]]]:
    """Return the scores by lead, for each field and by label."""
    found: dict[str, dict[str, list[float]]] = {}
    for key, scores in numbers.items():
        if metric_of(key) in BY_LEAD:
            found.setdefault(part_of(key), {})[BY_LEAD[metric_of(key)]] = scores
    return found
