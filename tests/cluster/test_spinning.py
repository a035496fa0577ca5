"""Threads that share a core with another process stop spinning, and give the same bits."""

import json
import os
from pathlib import Path

import pytest

from hpctrain.cluster import spinning
from tests.support import python

pytestmark = pytest.mark.skipif(
    len(os.sched_getaffinity(0)) < 2
    or not (Path("/proc/self/schedstat").exists() and spinning._gnu_openmp()),
    reason="it needs two cores, Linux's scheduler statistics and GNU OpenMP",
)

# A thread that spins uses the CPU through a pause, and one that sleeps does not.
PROGRAM = """
import json, os, subprocess, sys, threading, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
for name in [name for name in os.environ if name.startswith(("OMP_", "GOMP_", "MKL_"))]:
    del os.environ[name]
import torch
from hpctrain import DistributedTrainer
from hpctrain.cluster import spinning

spinning._REST_SECONDS = 600
values = torch.rand(1 << 17, 2, generator=torch.Generator().manual_seed(0))

def cpu_in_pauses():
    used = 0
    for _ in range(10):
        values.sum()
        started = time.process_time()
        time.sleep(0.02)
        used += time.process_time() - started
    return used

def names():
    return {thread.name for thread in threading.enumerate()}

def fit(**more):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    DistributedTrainer(
        model, batch_size=1 << 16, epochs=2, threads=2, print_loss=False, backend="mpi", **more
    ).fit((values, values))
    return model.weight.tolist()

def crowd(*_):
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        deadline = time.monotonic() + 30
        while "hpctrain-spare-team" not in names() and time.monotonic() < deadline:
            values.sum()
    finally:
        for one in busy:
            one.kill()
            one.wait()
    found["crowded"] = cpu_in_pauses()

found = {}
found["weights"] = [fit(epoch_callbacks=crowd)]
found["afterwards"], found["left"] = cpu_in_pauses(), sorted(names())
os.environ["GOMP_SPINCOUNT"] = "300000"
found["weights"].append(fit(epoch_callbacks=lambda *_: found.update(overruled=sorted(names()))))
print(json.dumps(found))
"""


def test_threads_sleep_on_busy_cores_and_only_during_the_job(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    found = json.loads(python(tmp_path / "program.py").stdout.splitlines()[-1])
    assert found["crowded"] < found["afterwards"] / 2
    assert found["left"] == found["overruled"] == ["MainThread"]
    assert found["weights"][0] == found["weights"][1]
