"""Signals only leave a note here. The loop reads it, and the ranks agree on what to do."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # save, then requeue
ENDINGS = (signal.SIGTERM, signal.SIGINT)  # save, and never requeue
HANDLED = (*WARNINGS, *ENDINGS)

# When each signal first came.
received: dict[int, float] = {}


def listen() -> None:
    """Take the signals, again if a library has taken one meanwhile."""
    if threading.current_thread() is threading.main_thread():
        for number in HANDLED:
            signal.signal(number, _note)


@contextmanager
def listening() -> Iterator[None]:
    """Take the signals for a while, and give them back to the host program."""
    before = {number: signal.getsignal(number) for number in HANDLED}
    listen()
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if before[signal.SIGTERM] is not _note:
            received.clear()


def ignore(_worker: int = 0) -> None:
    """For loader processes, which must outlive a signal until their rank has saved."""
    for number in HANDLED:
        signal.signal(number, signal.SIG_IGN)


def any_of(numbers: tuple[int, ...]) -> bool:
    return any(number in received for number in numbers)


def pending_for(seconds: float) -> bool:
    return bool(received) and time.monotonic() - min(received.values()) >= seconds


def _note(number: int, _: FrameType | None) -> None:
    first = received.setdefault(number, time.monotonic())
    if number == signal.SIGINT and time.monotonic() - first > 2:
        raise KeyboardInterrupt  # a second Ctrl-C, from someone who will not wait for the save
