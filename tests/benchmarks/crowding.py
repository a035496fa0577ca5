"""Whether the tuned settings stay safe: two ranks, and twice as many ranks as cores.

It uses the MPI on PATH, so run it once in an environment for each MPI.
"""

import os
from functools import partial
from pathlib import Path

from tests.benchmarks.measure import Ratio, interleave
from tests.benchmarks.training import launch, write_data


def run(folder: Path) -> list[Ratio]:
    write_data(folder)

    def speed(ranks: int, trainer: str, option: object) -> float:
        return launch(folder, [(trainer, "small", option)], ranks)[0]["speed"]

    ratios = []
    for ranks in (2, 2 * len(os.sched_getaffinity(0))):
        entries = {name: ("hpctrain", {"backend": name}) for name in ("horovod", "mpi")}
        entries["stock"] = ("horovod", 0)
        found = interleave({name: partial(speed, ranks, *entry) for name, entry in entries.items()})
        for backend in ("horovod", "mpi"):
            name = f"small on {ranks} ranks, {backend} backend: against stock Horovod"
            ratios.append(Ratio(name, found[backend], found["stock"], "rows/s", at_least=1))
    return ratios
