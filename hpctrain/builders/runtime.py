"""Sets up a rank's threads, device and watchdog for the length of a job."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from hpctrain.base.units import parse_duration
from hpctrain.builders import subjects
from hpctrain.cluster.arithmetic import arithmetic
from hpctrain.cluster.spinning import yielding_busy_cores
from hpctrain.cluster.time_limit import Pace
from hpctrain.distributed.backends import Backend
from hpctrain.distributed.cores import count_threads
from hpctrain.distributed.failure import failing_together
from hpctrain.distributed.foreign_collectives import keep_horovod_visible
from hpctrain.distributed.group import Group
from hpctrain.distributed.select_backend import start_backend
from hpctrain.distributed.select_device import take_device
from hpctrain.loaders.randomness import borrowing_generators
from hpctrain.settings.definitions import Settings


@dataclass(frozen=True)
class Runtime:
    """The ranks, device and threads of a job. `working` ranks take rows, and the others idle."""

    group: Group
    device: torch.device
    threads: int
    working: int
    pace: Pace
    _backend_name: str
    _at_the_end: ExitStack

    def until_the_end(self, context: AbstractContextManager[None]) -> None:
        """Enter a context, and leave it when the job ends."""
        self._at_the_end.enter_context(context)

    def backend(self, name: str | None = None) -> Backend:
        """Start the backend, which is closed when the job ends. Collective."""
        backend = start_backend(name or self._backend_name, self.group, self.device)
        self._at_the_end.callback(backend.close)
        keep_horovod_visible()
        return backend


def device_setting(settings: Settings) -> str:
    """Return the setting `device`, or cpu for `auto` where a GPU would gain nothing."""
    is_cpu = settings.device == "auto" and subjects.computes_on_cpu(settings)
    return "cpu" if is_cpu else settings.device


@contextmanager
def running(settings: Settings, group: Group) -> Iterator[Runtime]:
    """Yield a job's `Runtime`. Inside, a failure of one rank ends all.

    Afterwards the host program has its own thread count and random state back.
    """
    threads_before = torch.get_num_threads()
    group.phase, group.stall_timeout = "start-up", parse_duration(settings.stall_timeout)
    group.stall_folder = Path(settings.out or "")
    try:
        with ExitStack() as at_the_end, failing_together(group):
            # A rank's share of the cores, and with it the rounding, would depend on the ranks.
            asked = settings.threads or (1 if settings.slices else None)
            threads = count_threads(group, asked, threads_before)
            torch.set_num_threads(threads)
            if (
                group.size == 1
            ):  # Among ranks, a thread that polls for messages always lacks a core.
                at_the_end.enter_context(yielding_busy_cores(threads))
            device = take_device(device_setting(settings), group)
            at_the_end.enter_context(borrowing_generators())  # which now include the device's
            at_the_end.enter_context(arithmetic(settings.precision, device.torch_device))
            if settings.slices:
                at_the_end.enter_context(device.deterministic())
            working = min(filter(None, (settings.parallel_processes, settings.slices, group.size)))
            yield Runtime(
                group, device.torch_device, threads, working, Pace(), settings.backend, at_the_end
            )
    finally:
        group.phase, group.stall_timeout = "the caller's own code", None
        group.last_words = group.come_back = None
        torch.set_num_threads(threads_before)
