"""What the trainer costs besides its steps: start-up, memory, watching, saving and resuming."""

import compileall
import json
import os
import shutil
import signal
import time
import timeit
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import torch

from hpctrain import DistributedTrainer, Interrupted
from hpctrain.cluster.time_limit import Pace
from hpctrain.distributed.group import Group
from hpctrain.runs.writer import RunWriter
from hpctrain.settings.run_spec import RunSpec
from hpctrain.train.policies import InterruptPolicy
from hpctrain.workflows.fitting import fit
from tests.benchmarks.measure import Ratio, interleave, seconds
from tests.benchmarks.training import launch, write_data
from tests.support import ROOT, finish, python_on, start, write_h5

BARE_START = "import torch, horovod.torch as hvd; hvd.init(); print('Epoch', flush=True)"
FROM_PYTHON = """
import sys, hpctrain
trainer = hpctrain.DistributedTrainer(hidden=[64] * 3, batch_size=128, epochs=20, out=sys.argv[2])
trainer.fit(sys.argv[1])
"""


def run(folder: Path) -> list[Ratio]:
    write_data(folder)
    compileall.compile_dir(ROOT / "hpctrain", quiet=1)  # as pip does when it installs
    command, api, step_seconds = _command_and_api(folder)
    with redirect_stdout(StringIO()):
        return [
            _start_up(folder),
            Ratio("Python API against the command", api, command, "rows/s", at_least=0.95),
            _watching(step_seconds),
            _memory(folder),
            _saving(folder),
            _resuming(folder),
        ]


def _fresh(folder: Path) -> Path:
    shutil.rmtree(folder / "run", ignore_errors=True)
    return folder / "run"


def _start_up(folder: Path) -> Ratio:
    def until_first_step(*words: object) -> float:
        _fresh(folder)
        started, job = time.perf_counter(), start(*python_on(2), *words)
        next(line for line in job.stdout if line.startswith("Epoch"))
        elapsed = time.perf_counter() - started
        finish(job)
        return elapsed

    one_step = ["--train", folder / "warm-up.h5", "--num_batches", 1, "--epochs", 1]
    ours = partial(until_first_step, "-m", "hpctrain.fit", *one_step, "--out", folder / "run")
    found = interleave({"ours": ours, "bare": partial(until_first_step, "-c", BARE_START)}, 9, True)
    return Ratio(
        "start-up against torch and Horovod", found["ours"], found["bare"], "s", at_most=1.3
    )


def _command_and_api(folder: Path) -> tuple[list[float], list[float], list[float]]:
    def speed(*words: object) -> float:
        finish(start(*python_on(2), *words, _fresh(folder)))
        return json.loads((folder / "run" / "summary.json").read_text())["rows_per_second"]

    data, small = folder / "small.h5", ["--hidden", 64, 64, 64, "--batch_size", 128, "--epochs", 20]
    command = partial(speed, "-m", "hpctrain.fit", "--train", data, *small, "--out")
    found = interleave({"command": command, "api": partial(speed, "-c", FROM_PYTHON, data)}, 15)
    return found["command"], found["api"], [128 / speed for speed in found["command"]]


def _watching(step_seconds: list[float]) -> Ratio:
    """All that a step does for signals, the time limit and the watchdog, timed on its own."""
    interrupts, group = InterruptPolicy(Pace(), time.monotonic() + 1e6, 1e6), Group()
    repeats = timeit.repeat(lambda: group.wait("", interrupts.requests), number=100_000)
    costs, steps = [10 * total for total in repeats], [1e6 * step for step in step_seconds]
    return Ratio("watching for signals and stalls against a step", costs, steps, "us", at_most=0.02)


def _memory(folder: Path) -> Ratio:
    def peak(*entry: object) -> float:
        return launch(folder, [entry])[0]["memory"]

    found = interleave(
        {"ours": partial(peak, "hpctrain", "wide", None), "ddp": partial(peak, "ddp", "wide", 0)}
    )
    return Ratio(
        "wide: peak memory of rank 0 against ddp", found["ours"], found["ddp"], "MiB", at_most=1
    )


def _saving(folder: Path) -> Ratio:
    wide = {"train": folder / "wide.h5", "hidden": [2048] * 3, "epochs": 1, "num_batches": 2}
    spec, job = fit(RunSpec.of(wide), Group())
    writer = RunWriter(spec.changed(out=str(_fresh(folder))).settings, {})

    def after_a_pause(save: Callable[[], None]) -> float:
        """So that neither meets the other's sync, or the memory that it has just freed."""
        time.sleep(3)
        return seconds(save)

    def plain() -> None:
        state = job.scaled.state_dict(), job.stepper.optimizers[0].state_dict()
        with (folder / f"{time.time_ns()}.pt").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    saves = {"ours": partial(writer.save, job, {}, wait=False), "plain": plain}
    found = interleave({n: partial(after_a_pause, save) for n, save in saves.items()}, 5, True)
    writer.end("finished", {})
    return Ratio(
        "a save against torch.save and a sync", found["ours"], found["plain"], "s", at_most=0.25
    )


def _resuming(folder: Path) -> Ratio:
    rows, batch = 1 << 21, 512
    path = write_h5(folder / "long.h5", x=np.ones((rows, 16), "f4"), y=np.ones((rows, 1), "f4"))

    def train(out: Path, steps: int) -> float:
        """The time to the first step, of a run that stops after about `steps`."""
        times = [time.perf_counter()]

        def count(*_: float) -> None:
            times.append(time.perf_counter())
            if len(times) == steps + 1:
                os.kill(os.getpid(), signal.SIGTERM)

        settings = {"batch_size": batch, "memory_budget": "16MiB", "out": out, "hidden": [8]}
        with suppress(Interrupted):
            DistributedTrainer(step_callbacks=count, **settings).fit(path)
        return times[1] - times[0]

    places = {"early": 10, "late": rows // batch - 100}
    for name, steps in places.items():
        train(folder / name, steps)
    found = interleave({name: partial(train, folder / name, 1) for name in places}, 21)
    return Ratio(
        "resuming late against early in an epoch", found["late"], found["early"], "s", at_most=1.1
    )
