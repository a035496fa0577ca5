"""Runs functions and programs on the simulated GPU of shared/tools/simulated_device.py.

The simulation cannot be undone, so it always gets processes of its own. Run as a program, this
module is one of them: `python -m tests.simulation NAME GPUS MODULE ...`.
"""

import importlib.util
import os
import pickle
import re
import runpy
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tests import support

NAMES = ("cuda", "xpu")
_FILE = "tools/simulated_device.py"
FILE = support.SHARED / _FILE


def on_device(function, *arguments, name="cuda", ranks=None, gpus=1, env=None, timeout=180):
    """The result of a test module's function, or with `ranks` each rank's. Return CPU values."""
    support.shared(_FILE)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        words = [*support.forked_module_on(ranks), __name__, name, gpus, "tests.ranks", folder]
        support.finish(support.start(*words, env=env, cwd=support.ROOT), timeout=timeout)
        results = [pickle.loads(Path(folder, str(r)).read_bytes()) for r in range(ranks or 1)]
    return results if ranks else results[0]


def python(*words, name="cuda", gpus=1, env=None, **options):
    """`support.python`, for a script or `-m MODULE`. Give the result to `printed_counts`."""
    variables = {"SIMULATED_NAME": name, "SIMULATED_GPUS": str(gpus), "SIMULATED_COUNTS": "1"}
    return support.python(support.shared(_FILE), *words, env=variables | (env or {}), **options)


def hpctrain(*words, **options):
    return python("-m", "hpctrain", *words, **options)


def simulator():
    """The simulation's module, with its `NAME` and `patience`, or None outside a simulation."""
    return sys.modules.get("simulated_device")


class Counts(Counter):
    """Amounts by (kind, calling line). The kinds are wait, to device, to host and unpickled."""

    def of(self, kind, within=""):
        """The sum for one kind, over the lines whose path has `within` in it."""
        return sum(n for (found, line), n in self.items() if found == kind and within in line)


def counts():
    """The counts so far, for a function that runs on the device."""
    return Counts(simulator().counts)


@contextmanager
def counting():
    """Gives counts that hold, after the block, what happened in it."""
    before, during = counts(), Counts()
    yield during
    during.update(counts() - before)


def printed_counts(finished):
    """The counts of a whole program, summed over its ranks."""
    found, line = Counts(), r"^(wait|to device|to host|unpickled) +([\d,]+)  (.+)$"
    for kind, amount, place in re.findall(line, finished.stderr, re.MULTILINE):
        found[kind, place] += int(amount.replace(",", ""))
    return found


def load(name, gpus=1):
    """Give this process the simulated device, for good."""
    os.environ.update(SIMULATED_NAME=name, SIMULATED_GPUS=str(gpus))
    spec = importlib.util.spec_from_file_location("simulated_device", support.shared(_FILE))
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


if __name__ == "__main__":
    load(*sys.argv[1:3])
    sys.argv = sys.argv[3:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
