"""An operator, a U-Net and a transformer on two ranks of one node, beside the other trainers."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from tests.benchmarks.field_trainers import BATCH, RANKS, STEPS, field_models
from tests.benchmarks.measure import Ratio
from tests.support import ROOT, finish, start, write_h5

MODELS = ("operator", "unet", "transformer")
BUCKET_MEGABYTES = (0.5, 1, 2, 4, 25)
REPEATS = 5
OURS, OURS_ON_MPI, LIMIT = ("hpctrain", {}), ("hpctrain", {"backend": "mpi"}), ("limit", {})
SLICED = ("hpctrain", {"slices": RANKS})
# Trainers that start MPI need processes of their own, since each tunes it differently.
_FAMILIES = (("hpctrain",), ("ddp", "zero", "limit"), ("horovod",), ("own_loop",))


class Race:
    """Contenders are pairs of a trainer and its options. `python` starts the ranks."""

    def __init__(self, folder: Path, python: list) -> None:
        self._folder, self._python, self._speeds = folder, python, defaultdict(list)
        shape = (STEPS * BATCH, *field_models()["SHAPE"])
        x = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        write_h5(folder / "fields.h5", x=x, y=np.tanh(x + np.roll(x, 1, -1)))

    def run(self, contenders: dict[str, list], repeats: int) -> None:
        """In turns, forwards and backwards. `contenders` are by the name of the model."""
        entries = [(name, *one) for name, some in contenders.items() for one in some]
        for repeat in range(repeats):
            for family in _FAMILIES[:: -1 if repeat % 2 else 1]:
                if together := [entry for entry in entries if entry[1] in family]:
                    for entry, speed in zip(together, self._launch(together), strict=True):
                        self._speeds[json.dumps(entry)].append(speed)

    def speeds(self, name: str, contender: tuple) -> list[float]:
        return self._speeds[json.dumps((name, *contender))]

    def fastest(self, name: str, contenders: list) -> tuple:
        return max(contenders, key=lambda one: median(self.speeds(name, one)))

    def peers(self, **options: object) -> dict[str, list]:
        """For each model, with the bucket size that is best for it in a trial."""
        trial = [("ddp", {"megabytes": size, **options}) for size in BUCKET_MEGABYTES]
        self.run(dict.fromkeys(MODELS, trial), 1)
        best = {name: self.fastest(name, trial)[1] for name in MODELS}
        self._speeds.clear()  # or the winner would keep its luck
        return {n: [("ddp", best[n]), ("zero", best[n]), ("horovod", options)] for n in MODELS}

    def show(self) -> None:
        for entry, speeds in sorted(self._speeds.items()):
            print(f"  {entry:75}{median(speeds):5.0f} rows/s", [round(s) for s in speeds])

    def ratios(
        self, title: str, ours: tuple, peers: dict, each: float | None, mean: float | None
    ) -> list[Ratio]:
        """Against each model's fastest peer, and their geometric mean."""
        found = []
        for name in MODELS:
            peer = self.fastest(name, peers[name])
            speeds = self.speeds(name, ours), self.speeds(name, peer)
            found.append(Ratio(f"{title}: {name}, {peer[0]}", *speeds, "rows/s", at_least=each))
        overall = [geometric_mean(ratio.value for ratio in found)]
        return [*found, Ratio(f"{title}: geometric mean", overall, [1], "", at_least=mean)]

    def _launch(self, entries: list) -> list[float]:
        words = ["-m", "tests.benchmarks.field_trainers", self._folder, json.dumps(entries)]
        finish(start(*self._python, *words, cwd=ROOT), timeout=900)
        return json.loads((self._folder / "speeds.json").read_text())


def run(folder: Path) -> list[Ratio]:
    race = Race(folder, ["mpirun", "-n", RANKS, "--bind-to", "none", sys.executable])
    peers = race.peers()
    race.run({name: [OURS, SLICED, OURS_ON_MPI, LIMIT, *peers[name]] for name in MODELS}, REPEATS)
    race.show()
    return [
        *race.ratios("One node", OURS, peers, each=1, mean=1.15),
        *race.ratios("One node", OURS, {name: [LIMIT] for name in MODELS}, None, mean=0.92),
        *race.ratios("One node, slices", SLICED, {name: [OURS] for name in MODELS}, 0.9, None),
    ]
