"""`pytest --quick`, for everyday work. Each new process costs seconds, mostly to import torch."""

import inspect
import sys

import pytest


class LeaveOutSlowTests:
    """Skip each test that is marked slow, or that starts a program: ranks, SLURM or a browser."""

    def __init__(self):
        self._was_stopped = self.allows_programs = False
        sys.addaudithook(self._stop_our_programs)

    def pytest_runtest_setup(self, item):
        if item.get_closest_marker("slow"):
            pytest.skip("slow")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        self._was_stopped = False
        try:
            return (yield)
        finally:
            if self._was_stopped:  # a command catches all errors, and so the skip too
                pytest.skip("starts a program")

    def _stop_our_programs(self, event, _):
        if event != "subprocess.Popen" or self.allows_programs:
            return
        caller = inspect.currentframe().f_back
        while caller.f_globals["__name__"] == "subprocess":
            caller = caller.f_back
        # Libraries also start programs, to look for fonts or a compiler.
        if caller.f_globals["__name__"].startswith(("tests.", "hpctrain.")):
            self._was_stopped = True
            pytest.skip("starts a program")
