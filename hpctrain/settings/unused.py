"""Warns of settings that are valid, but have no effect because of other settings."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from hpctrain.base.errors import InputError
from hpctrain.base.log import logger
from hpctrain.base.options import as_list, warn_of_repeats
from hpctrain.distributed.group import Group
from hpctrain.optim.factors import split_schedule
from hpctrain.optim.spec_parser import (
    SOAP_LR,
    OptimizerLine,
    is_only_soap,
    parse_optimizers,
    uses_jacobian,
)
from hpctrain.settings.definitions import Settings, is_set
from hpctrain.settings.values import is_object

# Each setting that only tunes another, and that other one.
_NEEDS = {
    "activation": "hidden",
    "batch_step": "schedule",
    "keep_best": "patience",
    "monitor_mode": "monitor",
    "checkpoint_every": "out",
    "keep_checkpoints": "out",
    "max_requeues": "out",
}


def warn_of_idle_settings(runs: Iterable[Settings]) -> None:
    """Warn of each setting that has no effect in any of these runs: one, or a sweep's trials."""
    idle: dict[str, str] = {}
    working: set[str] = set()
    schedules = set()
    for settings in runs:
        reasons = _reasons(settings)
        idle |= {name: reason for name, reason in reasons.items() if is_set(settings, name)}
        working |= Settings.model_fields.keys() - reasons.keys()
        if settings.schedule and not is_object(settings.schedule):
            schedules.add(settings.schedule)
    for name in sorted(idle.keys() - working):
        logger.warning(f"{name} has no effect {idle[name]}.")
    for schedule in sorted(schedules):
        warn_of_repeats(split_schedule(schedule)[1], " in the schedule")


def warn_of_other_ranks(ranks: int | None, group: Group) -> None:
    """Warn if `ranks` differs from the number that a launcher started, which wins."""
    if group.rank == 0 and group.size > 1 and ranks not in (None, group.size):
        logger.warning(f"ranks is {ranks}, but the launcher has started {group.size}, which count.")


def _reasons(settings: Settings) -> dict[str, str]:
    """Return the settings that would have no effect, each with words that say why."""
    found = {
        name: f"without {need}" for name, need in _NEEDS.items() if not getattr(settings, need)
    }
    if not (settings.valid_fraction or settings.folds):
        found |= dict.fromkeys(["split_seed", "split_by"], "without valid_fraction or folds")
    if lines := _known_lines(*map(str, as_list(settings.optimizer))):
        is_soaps_default = settings.lr == SOAP_LR and is_only_soap(settings.optimizer)
        if not (is_soaps_default or any(line.takes_lr for line in lines)):
            found["lr"] = "here, since each optimizer has its own or takes none"
        if not any(uses_jacobian(line.kind) for line in lines):
            found["loss_shares"] = "without a Kalman filter"
        own = ["mse" if uses_jacobian(line.kind) else line.loss_function for line in lines]
        if all(own) and settings.loss not in own:
            found["loss"] = "on the updates, since each optimizer has its own. It is only reported"
    return found


@lru_cache(maxsize=1024)  # a sweep's trials mostly share them
def _known_lines(*texts: str) -> list[OptimizerLine]:
    """Parse optimizer lines. An object, or a type that is not yet registered, gives none."""
    with suppress(InputError):
        return parse_optimizers(texts)
    return []
