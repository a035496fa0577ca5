"""Runs test files side by side, in pytest-xdist's workers.

A waiting rank yields its core. Beside another worker's busy process it would lose a whole time
slice at each message, and run 20 times slower. Linux's autogroups share the cores among sessions
before they share them among processes, so each worker gets a session of its own.
"""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


def count(is_quick):
    """How many workers to start. With 0, the tests run one after another."""
    cores = len(os.sched_getaffinity(0))
    if is_quick:
        return min(cores, 4)
    if _has_autogroups():
        return min(cores + 1, 4)  # one more, since SLURM's tests mostly wait
    return min(cores // 4, 4)


def _has_autogroups():
    """Whether autogroups are on, and no control group for CPUs takes their place."""
    switch = Path("/proc/sys/kernel/sched_autogroup_enabled")
    if not switch.exists() or switch.read_text().strip() != "1":
        return False
    groups, top = Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup")
    if version_1 := re.search(r"\bcpu\b.*:(/.*)", groups):
        # A container sees its own group as the root, but only the real root has this file.
        return version_1[1] == "/" and (top / "cpu" / "release_agent").exists()
    outermost = re.search(r"^0::/([^/\n]*)", groups, re.MULTILINE)
    return bool(outermost) and not (top / outermost[1] / "cpu.weight").exists()


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        os.setsid()
    elif config.getoption("numprocesses", None):
        # Idle threads would spin on cores that other workers need. torch keeps its thread count.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    config.pluginmanager.register(_PassOnCtrlC())


class _PassOnCtrlC:
    """The terminal does not reach the workers' sessions, and they have clusters to stop."""

    def pytest_keyboard_interrupt(self, excinfo):
        if excinfo.type is KeyboardInterrupt:  # and not the subclass that -x raises
            for worker in psutil.Process().children():
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGINT)
