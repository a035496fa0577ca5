"""One part of the command, in a process of its own. It yields lines, each with its verdict."""

import os
import platform
import tempfile
import traceback
from pathlib import Path

import torch

from hpctrain.base.version import __version__
from tests.gpu import checks, races


def run(part, device, tiny):
    """Print the part's lines, and return whether all is well."""
    verdicts = []
    for verdict, line in _lines(part, device, tiny):
        verdicts.append(verdict)
        if verdict != "ok" or os.environ.get("RANK", "0") == "0":
            print(f"{verdict:8}{part:13}{line}", flush=True)
    return {"FAILED", "MISSED"}.isdisjoint(verdicts)


def find_gpus():
    """The type of the GPUs that torch sees, and how many there are."""
    for name in ("cuda", "xpu"):
        if (module := torch.get_device_module(name)).is_available():
            return name, module.device_count()
    return None, 0


def describe(device):
    module = torch.get_device_module(device)
    hardware = "the CPU" if device == "cpu" else module.get_device_name(0)
    return (
        f"hpctrain {__version__}, torch {torch.__version__}, Python {platform.python_version()}\n"
        f"{module.device_count()} x {hardware} ({device}), {len(os.sched_getaffinity(0))} cores, "
        f"{platform.platform()}"
    )


def _lines(part, device, tiny):
    if part in ("one-rank", "two-ranks"):
        for check in checks.ON_ONE_RANK if part == "one-rank" else checks.ON_TWO_RANKS:
            yield _verdict(check, device), check.__name__.replace("_", " ")
        return
    with tempfile.TemporaryDirectory() as folder:
        for line, is_met in races.race(part, tiny).run(device, Path(folder)):
            yield "ran" if tiny else "ok" if is_met else "MISSED", line


def _verdict(check, device):
    try:
        with tempfile.TemporaryDirectory() as folder:
            check(device, Path(folder))
    except Exception:
        traceback.print_exc()
        return "FAILED"
    return "ok"
