"""How far a run has come."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from hpctrain.tasks.task import StepIndex
from hpctrain.tasks.terms import WHOLE, Sums

Record = dict[str, Any]  # one epoch's numbers
History = dict[str, list[float]]  # each number over the epochs
TIMINGS = ("seconds", "rows_per_second")


@dataclass
class Progress:
    """The fields from `epoch_step` to `seconds` are sums over the epoch under way.

    `best_loss` is the best value of whatever is monitored.
    """

    epoch: int = 1
    step: int = 0
    epoch_step: int = 0
    terms: dict[str, Sums] = field(default_factory=dict)
    rows: int = 0
    skipped: int = 0
    seconds: float = 0.0
    updates: int = 0
    best_epoch: int = 0
    best_loss: float = math.inf
    history: list[Record] = field(default_factory=list)

    @property
    def epochs_begun(self) -> int:
        return self.epoch if self.epoch_step else self.epoch - 1

    @property
    def reached(self) -> StepIndex:
        """The last step that was taken, and its epoch."""
        return StepIndex(self.epochs_begun, self.step)

    def state_dict(self) -> str:
        """As JSON, which loads far faster than pickled numbers."""
        return json.dumps(vars(self))

    def load_state_dict(self, saved: str) -> None:
        values = json.loads(saved)
        if "terms" not in values:  # version 1, which did not count the updates either
            values["terms"] = {WHOLE: (values.pop("loss"), values.pop("weight"))}
            values["updates"] = values["step"]
        values["terms"] = {name: Sums(*sums) for name, sums in values["terms"].items()}
        vars(self).update(values)

    def close_epoch(self, record: Record, best: float | None) -> None:
        """`best` is the monitored value, if no epoch has had a better one."""
        if best is not None:
            self.best_epoch, self.best_loss = self.epoch, best
        self.history.append(record)
        self.epoch += 1
        self.epoch_step = self.rows = self.skipped = 0
        self.terms, self.seconds = {}, 0.0

    def columns(self) -> History:
        """The history as one list for each number, without timings."""
        names = dict.fromkeys(name for record in self.history for name in record)
        return {
            name: [record.get(name, math.nan) for record in self.history]
            for name in names or ("epoch", "train_loss", "valid_loss", "lr")
            if name not in TIMINGS
        }
