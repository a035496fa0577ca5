"""How far a run has come."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]  # one epoch's numbers
History = dict[str, list[float]]  # each number over the epochs
TIMINGS = ("seconds", "rows_per_second")


@dataclass
class Progress:
    """The fields from `epoch_step` to `seconds` are sums over the epoch under way."""

    epoch: int = 1
    step: int = 0
    epoch_step: int = 0
    loss: float = 0.0
    weight: float = 0.0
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

    def state_dict(self) -> str:
        """As JSON, which loads far faster than pickled numbers."""
        return json.dumps(vars(self))

    def load_state_dict(self, saved: str) -> None:
        values = json.loads(saved)
        vars(self).update({"updates": values["step"], **values})  # version 1 did not count them

    def close_epoch(self, record: Record, watched_loss: float) -> None:
        if watched_loss < self.best_loss:
            self.best_epoch, self.best_loss = self.epoch, watched_loss
        self.history.append(record)
        self.epoch += 1
        self.epoch_step = self.rows = self.skipped = 0
        self.loss = self.weight = self.seconds = 0.0

    def columns(self) -> History:
        """The history as one list for each number, without timings."""
        names = self.history[0] if self.history else ("epoch", "train_loss", "valid_loss", "lr")
        return {n: [record[n] for record in self.history] for n in names if n not in TIMINGS}
