"""`pytest --device NAME`: the tests of one process, and the main ones on ranks, on a simulated GPU.

`device=auto` takes that GPU, so a test needs no change. One that starts a program is skipped,
unless it is marked `main_on_ranks`. Then the ranks that it forks have a GPU each, and
begin in this module: `python -m tests.simulated_suite MODULE ...`.
"""

import inspect
import runpy
import sys
import threading
import zlib
from functools import partial

import pytest
import torch

from tests import simulation, support
from tests.quick import LeaveOutSlowTests

# Their subject is not what happens on a device, or they start the simulation themselves.
LEFT_OUT = (
    "cluster", "data", "devices", "distributed", "horovod_install", "inspection", "pack", "report",
    "settings", "sweep", "test_atomic.py", "test_forks.py", "test_main_job.py", "test_package.py",
    "manual",
)  # fmt: skip


def name_for(file):
    """The device that a test file gets with --half. Adding a file moves no other."""
    return simulation.NAMES[zlib.crc32(file.name.encode()) % len(simulation.NAMES)]


class OnSimulatedDevice(LeaveOutSlowTests):
    def __init__(self, name, is_half):
        super().__init__()
        self._name, self._is_half = name, is_half
        simulation.load(name)
        support.simulated_name = name
        _give_the_device_one_thread()
        _let_tests_look_at_results(simulation.simulator())

    def pytest_ignore_collect(self, collection_path):
        if any(collection_path == support.ROOT / "tests" / name for name in LEFT_OUT):
            return True
        if self._is_half and collection_path.match("test_*.py"):
            return name_for(collection_path) != self._name or None
        return None

    def pytest_runtest_setup(self, item):
        if marker := item.get_closest_marker("cpu_only"):
            pytest.skip(*marker.args)
        self.allows_programs = bool(item.get_closest_marker("main_on_ranks"))
        if not self.allows_programs:
            super().pytest_runtest_setup(item)


def _give_the_device_one_thread():
    """The thread of the backward pass keeps the thread count that torch had when it first ran.

    The simulation's kernels round by that count, which would depend on the tests that came before.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    weight = torch.ones(1, device=simulation.simulator().DEVICE, requires_grad=True)
    weight.register_hook(lambda _: torch.get_num_threads() and None)  # Asking fixes the count.
    weight.sum().backward()
    torch.set_num_threads(threads)


def _let_tests_look_at_results(simulator):
    """A test may compare a trained model with the CPU's tensors, or call it on them.

    While hpctrain is at work, the device stays as strict as a real one, also with a test's code.
    """
    require_one_device, numpy = simulator._require_one_device, torch.Tensor.numpy

    def require_of_hpctrain(*arguments):
        try:
            require_one_device(*arguments)
        except RuntimeError:
            if _hpctrain_is_at_work():
                raise

    def to_numpy(tensor, **options):
        return numpy(tensor if tensor.is_cpu or _hpctrain_is_at_work() else tensor.cpu(), **options)

    simulator._require_one_device, torch.Tensor.numpy = require_of_hpctrain, to_numpy
    torch.testing.assert_close = partial(torch.testing.assert_close, check_device=False)


def _hpctrain_is_at_work():
    """Whether the test has called anything of hpctrain's but a module's `forward`."""
    frame, outermost = inspect.currentframe(), "forward"
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("hpctrain."):
            outermost = frame.f_code.co_name
    return outermost != "forward" or threading.current_thread() is not threading.main_thread()


if __name__ == "__main__":
    _give_the_device_one_thread()
    _let_tests_look_at_results(simulation.simulator())
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
