"""What this rank would like the job to do. The wishes add up in each step's exchange."""

import math
from time import monotonic
from typing import NamedTuple

from hpctrain.cluster import signals


class Requests(NamedTuple):
    end: float = 0  # save and stop
    requeue: float = 0  # save, stop, and queue the job again
    save: float = 0


_NOTHING = Requests()


class InterruptPolicy:
    """`deadline` is on the clock of `time.monotonic`."""

    def __init__(self, deadline: float = math.inf, save_every: float = math.inf) -> None:
        self._deadline, self._save_every = deadline, save_every
        self.note_save()

    def note_save(self) -> None:
        self._next_save = monotonic() + self._save_every
        self._quiet_until = min(self._next_save, self._deadline)

    def requests(self) -> Requests:
        now = monotonic()
        if now < self._quiet_until and not signals.received:
            return _NOTHING
        warned = signals.any_of(signals.WARNINGS) or now >= self._deadline
        return Requests(signals.any_of(signals.ENDINGS), warned, now >= self._next_save)
