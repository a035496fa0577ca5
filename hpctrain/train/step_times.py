"""Where the time of a rank's steps goes."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class StepTimes:
    """The seconds that this rank has spent on each part of its steps.

    With a GPU, reading and exchanging count only while it has nothing left to compute.
    """

    reading: float = 0.0
    computing: float = 0.0
    exchanging: float = 0.0


class GpuClock:
    """Finds out, without a wait, how long the GPU still computed after the host had gone on.

    The host queues the passes, reads the next batch, and waits for the exchange. Two events tell
    how much of that time came after the GPU's last pass.
    """

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._unread: deque[tuple[Any, Any, float, float]] = deque()

    def passes_are_queued(self) -> None:
        self._computed = self._event()

    def exchange_has_ended(self, reading: float, exchanging: float) -> None:
        """Note the host's seconds since `passes_are_queued`."""
        self._unread.append((self._computed, self._event(), reading, exchanging))

    def forget_latest(self) -> None:
        """Leave out an exchange whose seconds are not counted."""
        self._unread.pop()

    def correct(self, times: StepTimes) -> None:
        """Count those of the host's seconds as computing in which the GPU was computing."""
        while self._unread and self._unread[0][1].query():
            computed, exchanged, reading, exchanging = self._unread.popleft()
            hidden = max(0.0, reading + exchanging - computed.elapsed_time(exchanged) / 1000)
            times.computing += hidden
            times.reading -= min(hidden, reading)
            times.exchanging -= max(0.0, hidden - reading)

    def _event(self) -> Any:
        event = self._module.Event(enable_timing=True)
        event.record()
        return event
