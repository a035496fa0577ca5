"""The rule for when an epoch ends."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass

from hpctrain.train.progress import Progress

UNLIMITED = sys.maxsize


class Cadence(ABC):
    """Says when an epoch ends.

    An epoch is the span between two validations. Records, `patience`, pruning, epoch callbacks and
    schedules count epochs. A pass is one walk through the training data, and the order of the rows
    and all random draws follow from the pass and the step. A cadence therefore changes no update,
    unless a schedule, a callback or an objective acts on epochs.

    A cadence has no state and calls no collective. It answers from a `Progress` alone, so all ranks
    get the same answer, and so does a resumed run.
    """

    @abstractmethod
    def steps_left(self, progress: Progress) -> int:
        """Return the most steps that the epoch may still take, which is 0 once it has ended.

        The loop asks again after that many steps, and whenever a pass ends. An epoch has at least
        one step.
        """

    @abstractmethod
    def steps_per_epoch(self, steps_per_pass: int | None) -> int | None:
        """Return the length of an epoch, or None if it depends on a pass of unknown length."""


@dataclass(frozen=True)
class EveryPass(Cadence):
    """An epoch is one pass over the training data."""

    def steps_left(self, progress: Progress) -> int:
        has_finished_a_pass = progress.epoch_step > 0 and progress.pass_step == 0
        return 0 if has_finished_a_pass else UNLIMITED

    def steps_per_epoch(self, steps_per_pass: int | None) -> int | None:
        return steps_per_pass


@dataclass(frozen=True)
class EveryNSteps(Cadence):
    """An epoch is a fixed number of steps, and the passes go on across epochs."""

    steps: int

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise ValueError(f"An epoch needs at least one step, not {self.steps}.")

    def steps_left(self, progress: Progress) -> int:
        return max(self.steps - progress.epoch_step, 0)

    def steps_per_epoch(self, steps_per_pass: int | None) -> int | None:
        return self.steps
