"""What compile does to the speed of an operator, a U-Net and a transformer on one rank."""

import time
from pathlib import Path

import numpy as np
import torch

from hpctrain import DistributedTrainer
from tests.benchmarks.field_trainers import BATCH, field_models
from tests.benchmarks.measure import Ratio
from tests.ranks import on_ranks
from tests.support import write_h5

STEPS, WARM_UP = 24, 4


def step_seconds(name: str, path: Path, **settings: object) -> np.ndarray:
    """Of each step but the first. So with compile, the first of these compiles."""
    torch.manual_seed(0)
    ends = []
    settings |= {"batch_size": BATCH, "epochs": 1, "threads": 1, "print_loss": False}
    settings["after_update"] = lambda model: ends.append(time.perf_counter())
    DistributedTrainer(field_models()["MODELS"][name](), **settings).fit(path)
    assert len(ends) == STEPS
    return np.diff(ends)


def race(name: str, path: Path) -> tuple[list[float], list[float], float]:
    """Eager runs come before and after, since each compiled one would compile again."""
    before, compiled, after = (step_seconds(name, path, compile=on) for on in (False, True, False))
    eager = np.concatenate([before[WARM_UP:], after[WARM_UP:]])
    return list(BATCH / compiled[WARM_UP:]), list(BATCH / eager), compiled[0]


def run(folder: Path) -> list[Ratio]:
    shape = (STEPS * BATCH, *field_models()["SHAPE"])
    x = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    path, ratios = write_h5(folder / "fields.h5", x=x, y=np.tanh(x + np.roll(x, 1, -1))), []
    for name in field_models()["MODELS"]:
        ((compiled, eager, seconds),) = on_ranks(1, race, name, path, timeout=900)
        print(f"  {name} compiles in {seconds:.0f} s, or less where torch has cached its code")
        ratios.append(Ratio(f"{name}, compiled against eager", compiled, eager, "rows/s"))
    return ratios
