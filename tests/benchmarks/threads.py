"""The default threads against one thread, on idle cores and with one core kept busy.

Each contender is a process that lives through the section, since OpenMP reads its variables once.
All processes are held to the same two cores.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

from tests.benchmarks.measure import Ratio, interleave, seconds
from tests.support import ROOT, hpctrain, shared

CORES = sorted(os.sched_getaffinity(0))[:2]
JOBS = ("hdnnp", "convolutions")
CONTENDERS = {
    "default": {},
    "one thread": {"OMP_NUM_THREADS": "1"},
    "spinning threads": {"GOMP_SPINCOUNT": "300000"},  # what OpenMP does when left alone
}


@contextmanager
def process(*words, variables=None):
    ours = ("OMP_", "GOMP_", "MKL_", "OPENBLAS_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    with subprocess.Popen(
        [sys.executable, *words],
        env=env | (variables or {}),
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=partial(os.sched_setaffinity, 0, CORES),
    ) as started:
        try:
            yield started
        finally:
            started.kill()


def ask(contender, job):
    print(job, file=contender.stdin, flush=True)
    return float(contender.stdout.readline())


def run(folder: Path) -> list[Ratio]:
    structures = shared("data/atoms/carbon_chain/input.data")
    hpctrain("pack", structures, "--units", "atomic", "--out", folder / "shards")
    ratios = []
    with ExitStack() as stack:
        contenders = {
            name: stack.enter_context(process("-m", __name__, str(folder), variables=variables))
            for name, variables in CONTENDERS.items()
        }
        for contender in contenders.values():
            contender.stdout.readline()  # It has warmed up.

        def compare(cores, bounds):
            for job in JOBS:
                names = ["default", *bounds]
                found = interleave({name: partial(ask, contenders[name], job) for name in names})
                for peer, bound in bounds.items():
                    name = f"{job}, {cores}: default threads against {peer}"
                    ratios.append(Ratio(name, found["default"], found[peer], "s", at_most=bound))

        compare("idle cores", {"one thread": None, "spinning threads": 1.05})
        with process("-c", "while True: pass"):
            compare("one of two cores busy", {"one thread": 1.25})
    return ratios


def serve(folder):
    """Time each job whose name comes in."""
    import torch
    from torch import nn

    from hpctrain import DistributedTrainer

    input_nn = shared("data/atoms/carbon_chain/input.nn")
    fields = torch.randn(96, 2, 32, 32)

    def fit(job):
        if job == "hdnnp":
            settings = {"model_args": {"input_nn": input_nn}, "optimizer": "kalman"}
            trainer = DistributedTrainer("hdnnp", **settings, valid_fraction=0.7, epochs=1)
            return trainer.fit(f"{folder}/shards")
        layer = partial(nn.Conv2d, kernel_size=3, padding=1)
        model = nn.Sequential(layer(2, 24), nn.GELU(), layer(24, 24), nn.GELU(), layer(24, 2))
        return DistributedTrainer(model, batch_size=8, epochs=3).fit((fields, fields))

    def timed(job):
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            return seconds(partial(fit, job))

    print(sum(timed(job) for job in JOBS), flush=True)
    for line in sys.stdin:
        print(timed(line.strip()), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
