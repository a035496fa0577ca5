"""Warns the job of its own time limit, as `--signal` would, as early as its pace demands."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from hpctrain.cluster import signals

_SECONDS_TO_LEAVE = 15.0  # for the summary and SLURM's commands
_SPREAD_SHARE, _LONGEST_SPREAD = 1 / 30, 600
_SLOW_DISK = 50e6  # bytes a second
_TICK_SECONDS = 0.25


class Pace:
    """The time that the job takes to notice a warning, and then to save.

    Attributes:
        save_seconds: What the slowest save has taken, or else a guess.
    """

    def __init__(self) -> None:
        self.save_seconds = 0.0
        self._has_saved = False
        self._longest_gap, self._last_look = 0.0, float("inf")

    def look(self, now: float) -> None:
        """Record that the job looks for signals now, to learn the longest gap between two looks."""
        if now - self._last_look > self._longest_gap:
            self._longest_gap = now - self._last_look
        self._last_look = now

    def expect_save(self, size: int) -> None:
        self.save_seconds = size / _SLOW_DISK

    def note_save(self, seconds: float) -> None:
        self.save_seconds = max(seconds, self.save_seconds if self._has_saved else 0.0)
        self._has_saved = True

    def seconds_needed(self) -> float:
        """Return the time needed to stop. The last save may have to wait for an earlier one."""
        return _SECONDS_TO_LEAVE + 2 * self._longest_gap + 3 * self.save_seconds


def head_start(seconds_left: float) -> float:
    """Return how many seconds early this job stops, so that jobs that began together end apart.

    A site may allow a user two calls a second, which is what one requeue takes. Jobs and array
    tasks that start together have consecutive ids, so each gets a second of its own.
    """
    job = os.environ.get("SLURM_JOB_ID", "")
    spread = min(int(seconds_left * _SPREAD_SHARE), _LONGEST_SPREAD)
    return int(job) % spread if job.isdecimal() and spread > 0 else 0


@contextmanager
def warning_before(seconds_left: float | None, pace: Pace) -> Iterator[None]:
    """Record a USR1 inside, once there is just enough time left to stop. None means no limit."""
    if seconds_left is None:
        yield
        return
    end, left = monotonic() + seconds_left - head_start(seconds_left), threading.Event()

    def watch() -> None:
        while monotonic() < end - pace.seconds_needed():
            if left.wait(_TICK_SECONDS):
                return
        signals.received.setdefault(signal.SIGUSR1, monotonic())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        left.set()
