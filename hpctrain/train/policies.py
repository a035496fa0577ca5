"""The policies that say when a run is over, and when it saves or stops before that."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from hpctrain.cluster import signals
from hpctrain.cluster.time_limit import Pace
from hpctrain.distributed.group import Group
from hpctrain.train.progress import Progress, Record


class Monitor(NamedTuple):
    """The number in an epoch's record by which epochs are compared.

    Attributes:
        is_chosen: Whether the user has named it.
    """

    key: str
    more_is_better: bool = False
    is_chosen: bool = False

    def is_best(self, value: float, progress: Progress) -> bool:
        sign = -1 if self.more_is_better else 1
        return sign * value < (sign * progress.best_loss if progress.best_epoch else math.inf)


@dataclass
class StopPolicy:
    """Decides between epochs whether the run is over, from the history that all ranks share.

    Attributes:
        should_continue: Says on rank 0, from an epoch's record, whether the run may go on.
    """

    epochs: int
    rel_loss_tol: float = 0.0
    patience: int | None = None
    should_continue: Callable[[Record], bool] | None = None
    is_pruned: bool = False

    def goes_on(self, progress: Progress, group: Group) -> bool:
        """Return whether to train for another epoch, or the rest of this one. Collective."""
        should_continue = self.should_continue
        is_between_epochs = bool(progress.history) and progress.epoch_step == 0
        if should_continue and is_between_epochs and not self.reached(progress):
            self.is_pruned = not group.run_on_root(lambda: should_continue(progress.history[-1]))
        return not self.reached(progress)

    def reached(self, progress: Progress) -> str | None:
        """Return the name of the setting that ends the run here, or "callback", or None."""
        done = len(progress.history)
        if progress.is_last_epoch and not progress.epoch_step:
            return "callback"
        if self.is_pruned:
            return "prune"
        if self.patience and done - progress.best_epoch >= self.patience:
            return "patience"
        if self.rel_loss_tol and done and progress.history[-1]["rel_loss"] <= self.rel_loss_tol:
            return "rel_loss_tol"
        return "epochs" if done >= self.epochs else None


class Requests(NamedTuple):
    """A rank's requests to save or stop. Each step's exchange adds up those of all ranks."""

    end: float = 0  # save and stop
    requeue: float = 0  # save, stop, and queue the job again
    save: float = 0


_NOTHING = Requests()
_SHORTEST_PAUSE, _SHARE_FOR_SAVING = 10.0, 0.05


class InterruptPolicy:
    """Turns this rank's signals and clock into requests. `deadline` is by `time.monotonic`.

    One that `is_eager` saves after the first step, and then as often as costs little.
    """

    def __init__(
        self,
        pace: Pace,
        deadline: float = math.inf,
        save_seconds: float = math.inf,
        save_steps: int = 0,
        is_eager: bool = False,
    ) -> None:
        self._deadline, self._save_seconds, self._save_steps = deadline, save_seconds, save_steps
        self._pace, self._is_eager = pace, is_eager
        self._save_in(0 if is_eager else save_seconds)

    def is_signalled(self) -> bool:
        self._pace.look(monotonic())
        return bool(signals.received)

    def note_save(self) -> None:
        soon = max(_SHORTEST_PAUSE, self._pace.save_seconds / _SHARE_FOR_SAVING)
        self._save_in(min(self._save_seconds, soon if self._is_eager else math.inf))

    def saves_after(self, step: int) -> bool:
        """Return whether a save is due after this step. All ranks agree without an exchange."""
        return self._save_steps > 0 and step % self._save_steps == 0

    def requests(self) -> Requests:
        self._pace.look(now := monotonic())
        if now < self._quiet_until and not signals.received:
            return _NOTHING
        return Requests(
            end=signals.any_of(signals.ENDINGS),
            requeue=signals.any_of(signals.WARNINGS) or now >= self._deadline,
            save=now >= self._next_save,
        )

    def _save_in(self, seconds: float) -> None:
        self._next_save = monotonic() + seconds
        self._quiet_until = min(self._next_save, self._deadline)
