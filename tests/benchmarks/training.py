"""Whole shuffled trainings from HDF5 on two ranks, beside the other trainers and the limit."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import pytest

from tests.benchmarks.measure import Ratio
from tests.benchmarks.workloads import RANKS, WORKLOADS
from tests.support import ROOT, finish, start

PEERS = ("ddp", "horovod", "lightning", "accelerate")
# Trainers that start MPI need processes of their own, since each tunes it differently. The runs of
# hpctrain are short enough for one slow second to spoil, so they come between all the others.
TURNS = (
    ["hpctrain"], ["horovod"], ["hpctrain"], ["ddp", "limit"], ["hpctrain"],
    ["lightning", "accelerate", "limit"],
)  # fmt: skip
WORKER_COUNTS = (0, 1, 2)
REPEATS = 3
AGAINST_HDF5 = {"small": 7, "medium": 1.8, "wide": 1, "convolutional": 2}
AGAINST_MEMORY = {"small": 3.5, "wide": 1, "convolutional, 10 epochs": 1}
AGAINST_LIMIT = {"small": 0.75, "medium": 0.75}
VARIANTS = {"your own module": {"own_module": True}, "mpi backend": {"backend": "mpi"}}


def write_data(folder: Path) -> None:
    for name, work in WORKLOADS.items():
        work.write(folder / f"{name}.h5")
    WORKLOADS["small"]._replace(rows=1024).write(folder / "warm-up.h5")


def launch(folder: Path, entries: list, ranks: int = RANKS) -> list[dict]:
    """One result for each (trainer, workload, option). Each trainer binds its own ranks."""
    mpirun = ["mpirun", "-n", ranks, "--bind-to", "none", sys.executable]
    words = ["-m", "tests.benchmarks.trainers", folder, json.dumps(entries)]
    try:
        finish(start(*mpirun, *words, cwd=ROOT), timeout=240)
    except pytest.fail.Exception:
        if any(trainer == "hpctrain" for trainer, *_ in entries):
            raise
        print("  A peer has hung, as forked DataLoader workers may, and runs again.")
        finish(start(*mpirun, *words, cwd=ROOT), timeout=900)
    return json.loads((folder / "results.json").read_text())


def _race(folder: Path, entries: list, results: dict) -> None:
    for trainers in TURNS:
        if together := [entry for entry in entries if entry[0] in trainers]:
            for entry, result in zip(together, launch(folder, together), strict=True):
                results[json.dumps(entry)].append(result)


def run(folder: Path) -> list[Ratio]:
    write_data(folder)
    trial, results = defaultdict(list), defaultdict(list)
    pairs = [(peer, name) for name in WORKLOADS for peer in PEERS]
    short = [pair for pair in pairs if WORKLOADS[pair[1]].epochs == 2]  # the others take minutes
    _race(folder, [(*pair, workers) for pair in short for workers in WORKER_COUNTS], trial)

    def figures(entry: tuple, kind: str = "speed", among: dict = results) -> list[float]:
        return [result[kind] for result in among[json.dumps(entry)]]

    reading = [
        max(((*p, n) for n in WORKER_COUNTS), key=lambda e: figures(e, among=trial)) for p in short
    ]
    holding = [(*pair, None) for pair in pairs]
    others = [(trainer, name, None) for name in WORKLOADS for trainer in ("hpctrain", "limit")]
    variants = [("hpctrain", "small", options) for options in VARIANTS.values()]
    for _ in range(REPEATS):
        _race(folder, [*reading, *holding, *others, *variants], results)

    for entry in (*others, *reading, *holding):
        where = (
            "" if entry in others else "in memory" if entry[2] is None else f"{entry[2]} workers"
        )
        speed, loss = median(figures(entry)), median(figures(entry, "loss"))
        print(f"  {entry[1]:26}{entry[0]:11}{where:10}{speed:9,.0f} rows/s, loss {loss:.3f}")

    ratios = []
    for name in WORKLOADS:
        ours = ("hpctrain", name, None)
        from_file, from_memory = (
            max((e for e in some if e[1] == name), key=lambda e: median(figures(e)), default=None)
            for some in (reading, holding)
        )
        for what, peer, targets in (
            ("{} reading HDF5", from_file, AGAINST_HDF5),
            ("{} in memory", from_memory, AGAINST_MEMORY),
            ("the limit", ("limit", name, None), AGAINST_LIMIT),
        ):
            if peer:
                title, speeds = f"{name}: against {what.format(*peer)}", map(figures, (ours, peer))
                ratios.append(Ratio(title, *speeds, "rows/s", at_least=targets.get(name)))
        losses = figures(ours, "loss"), figures(from_file or from_memory, "loss")
        ratios.append(Ratio(f"{name}: final loss", *losses, "mse", at_most=1.25))
        for label, entry in zip(VARIANTS, variants, strict=True) if name == "small" else ():
            what = f"small, {label}: against {from_file[0]} reading HDF5"
            ratios.append(Ratio(what, figures(entry), figures(from_file), "rows/s"))
            what = f"small, {label}: against {from_memory[0]} in memory"
            ratios.append(Ratio(what, figures(entry), figures(from_memory), "rows/s"))
    return ratios
