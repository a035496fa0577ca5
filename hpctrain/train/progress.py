"""How far a run has come."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from hpctrain.tasks.task import StepIndex
from hpctrain.tasks.terms import Sums

Record = dict[str, Any]  # one epoch's numbers
History = dict[str, list[float]]  # each number over the epochs
TIMINGS = ("seconds", "rows_per_second")


@dataclass
class Progress:
    """The counters of a run, which are the same on all ranks except for the times.

    Attributes:
        epoch: The epoch under way, from 1.
        step: The steps taken since the run began.
        data_pass: The pass over the training data that is under way, from 1.
        pass_step: The steps taken in that pass. With `data_pass`, it is the place in the data.
        instalments: How many times data has been taken in, if it grows.
        epoch_step: The steps taken in this epoch, which `terms`, `rows`, `skipped` and `seconds`
            are sums over.
        updates: The steps since the run began that have changed the weights.
        best_loss: The best value so far of the monitored number, which need not be a loss.
        history: The record of each finished epoch.
        is_last_epoch: Whether a callback has ended the run with this epoch. Until the epoch is
            closed, only rank 0 knows.
    """

    epoch: int = 1
    step: int = 0
    data_pass: int = 1
    pass_step: int = 0
    instalments: int = 1
    epoch_step: int = 0
    terms: dict[str, Sums] = field(default_factory=dict)
    rows: int = 0
    skipped: int = 0
    seconds: float = 0.0
    updates: int = 0
    best_epoch: int = 0
    best_loss: float = math.inf
    history: list[Record] = field(default_factory=list)
    is_last_epoch: bool = False

    @property
    def epochs_begun(self) -> int:
        return self.epoch if self.epoch_step else self.epoch - 1

    @property
    def reached(self) -> StepIndex:
        """The last step that was taken, and its epoch."""
        return StepIndex(self.epochs_begun, self.step)

    def state_dict(self) -> str:
        """Return the counters as JSON, which loads far faster than pickled numbers."""
        return json.dumps(vars(self))

    def load_state_dict(self, saved: str) -> None:
        values = json.loads(saved)
        values["terms"] = {name: Sums(*sums) for name, sums in values["terms"].items()}
        vars(self).update(values)

    def close_pass(self) -> None:
        self.data_pass += 1
        self.pass_step = 0

    def close_epoch(self, record: Record, best: float | None) -> None:
        """Add an epoch's record. `best` is its monitored value if that is the best so far."""
        if best is not None:
            self.best_epoch, self.best_loss = self.epoch, best
        self.history.append(record)
        self.epoch += 1
        self.epoch_step = self.rows = self.skipped = 0
        self.terms, self.seconds = {}, 0.0

    def columns(self) -> History:
        """Return the history as one list for each number, without timings."""
        names = dict.fromkeys(name for record in self.history for name in record)
        return {
            name: [record.get(name, math.nan) for record in self.history]
            for name in names or ("epoch", "train_loss", "valid_loss", "lr")
            if name not in TIMINGS
        }
