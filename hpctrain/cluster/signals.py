"""Records the signals that arrive. The loop reads them, and the ranks agree on what to do."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from hpctrain.base import log
from hpctrain.base.errors import Interrupted

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # save, then requeue
ENDINGS = (signal.SIGTERM, signal.SIGINT)  # save, and never requeue
HANDLED = (*WARNINGS, *ENDINGS)

# A short pass is worth finishing after a signal, because then there is something to save.
_SHORT_PASS_SECONDS = 2.0

# When each signal first came.
received: dict[int, float] = {}
# Warnings that came too late for one job of this program, and so are for the next.
_unanswered: dict[int, float] = {}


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


@contextmanager
def deferring() -> Iterator[None]:
    """Listen during a job. If it ends without answering a signal, that signal is not lost."""
    if is_listening():
        try:
            yield
        except Interrupted:  # The job has answered the signals.
            received.clear()
            raise
        return
    with listening():
        received.update(_unanswered)
        _unanswered.clear()
        yield
        late = dict(received)
    for number, when in late.items():
        if number in ENDINGS:
            signal.raise_signal(number)
        else:
            _unanswered[number] = when


def is_listening() -> bool:
    return signal.getsignal(signal.SIGTERM) is _note


def write_out(text: str) -> None:
    """Print at once. Ctrl-C also ends the `tee` of a pipeline, which must not stop the save."""
    try:
        log.write_now(sys.stdout, text)
    except BrokenPipeError:
        if not received:
            raise
        discard_output()


def discard_output() -> None:
    """Drop all further output, since even Python's last flush would fail on a closed pipe."""
    log.discard(sys.stdout)


def ignore(_worker: int = 0) -> None:
    """Ignore the signals in a loader process, which must live until its rank has saved."""
    for number in HANDLED:
        signal.signal(number, signal.SIG_IGN)


def any_of(numbers: tuple[int, ...]) -> bool:
    return any(number in received for number in numbers)


def should_stop_first_pass() -> bool:
    """Return whether a signal has waited so long that a pass before training must end."""
    return bool(received) and time.monotonic() - min(received.values()) >= _SHORT_PASS_SECONDS


def _note(number: int, _: FrameType | None) -> None:
    first = received.setdefault(number, time.monotonic())
    if number == signal.SIGINT and time.monotonic() - first > 2:
        raise KeyboardInterrupt  # a second Ctrl-C, from someone who will not wait for the save
