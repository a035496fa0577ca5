"""Checks trained trials against today's data and code, before they are extended or called done."""

from collections.abc import Collection, Sequence
from functools import partial

from hpctrain.base.errors import InputError
from hpctrain.distributed.group import Group
from hpctrain.runs.folder import RunFolder
from hpctrain.settings.run_spec import RunSpec
from hpctrain.sweep.folder import Sweep, TrialFolder
from hpctrain.sweep.origins import require_same_origins
from hpctrain.sweep.states import OVER, Standing, own_files
from hpctrain.sweep.trials import settings_of

_NAMING_DATA = ("train", "valid", "inputs", "targets", "weights", "constants", "init_from")


def trials_to_recheck(sweep: Sweep, trials: Sequence[Standing]) -> list[int]:
    """Choose a few finished trials that together use all the sweep's data and code.

    The list is empty unless the whole sweep is over, or finished trials are about to train on.
    """
    if all(trial.state in OVER for trial in trials):
        numbers = [trial.number for trial in trials]
    else:
        left = (trial.number for trial in trials if trial.state in ("pending", "failed"))
        numbers = [number for number in left if _has_finished_before(sweep, number)]
    chosen: list[int] = []
    covered: set[tuple[str, str]] = set()
    for number in numbers:
        values = ((key, str(value)) for key, value in sweep.values(number).items())
        named = {(key, text) for key, text in values if key in _NAMING_DATA or ":" in text}
        if not chosen or not named <= covered:
            chosen.append(number)
            covered |= named
    return chosen


def recheck(sweep: Sweep, numbers: Collection[int], group: Group, trains_on: bool) -> None:
    """Refuse the sweep if `fit` would refuse to resume any of these trials. Collective."""
    for number in numbers:
        from hpctrain.workflows.fitting import require_unchanged  # imports torch

        settings = group.run_on_root(partial(settings_of, sweep, number))
        # Without a checkpoint, only the other trials can tell of an edit of the code.
        has_checkpoints = group.run_on_root(RunFolder(settings.out or "").has_checkpoints)
        compare = partial(require_same_origins, sweep, number)
        # Any device will do, and a login node may lack the trials' own.
        spec = RunSpec(
            settings.model_copy(update={"device": "auto"}),
            check_identity=compare if trains_on or not has_checkpoints else None,
        )
        require_unchanged(spec, group)


def _has_finished_before(sweep: Sweep, number: int) -> bool:
    try:
        _, summary = own_files(sweep, number, TrialFolder(sweep.out, number))
    except InputError:  # The trial's state tells of this.
        return False
    return summary.get("status") == "finished"
