"""What an ensemble of four on the CRPS costs over a plain loop with four times the rows."""

import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from hpctrain import DistributedTrainer
from tests.benchmarks.measure import Ratio, interleave
from tests.ranks import on_ranks
from tests.support import write_h5

MEMBERS, BATCH, STEPS, GRID, REPEATS = 4, 8, 48, (4, 32, 32), 9


class Net(nn.Sequential):
    def __init__(self):
        widths = GRID[0] + 1, 32, 32, 32
        pairs = pairwise(widths)
        hidden = [part for pair in pairs for part in (nn.Conv2d(*pair, 3, padding=1), nn.GELU())]
        super().__init__(*hidden, nn.Conv2d(32, GRID[0], 3, padding=1))

    def forward(self, x):
        return super().forward(torch.cat([x, torch.randn_like(x[:, :1])], 1))


def race(path: Path) -> dict:
    torch.set_num_threads(1)
    x, y = torch.randn(2, STEPS, MEMBERS * BATCH, *GRID)

    def plain() -> tuple[float, int]:
        """With its data in memory, and the squared error, which costs less than the CRPS."""
        net = Net()
        optimizer, started = torch.optim.Adam(net.parameters()), time.perf_counter()
        for inputs, targets in zip(x, y, strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(net(inputs), targets).backward()
            optimizer.step()
        return time.perf_counter() - started, 0

    def ours(**settings: object) -> tuple[float, int]:
        settings |= {"batch_size": BATCH, "epochs": 1, "threads": 1, "print_loss": False}
        trainer, read = DistributedTrainer(Net(), **settings), psutil.Process().io_counters
        before, started = read().read_chars, time.perf_counter()
        trainer.fit(path)
        return time.perf_counter() - started, read().read_chars - before

    runs = {"plain": plain, "four": lambda: ours(members=MEMBERS, loss="crps"), "one": ours}
    return interleave(runs, REPEATS, warm_up=True)


def run(folder: Path) -> list[Ratio]:
    x, y = np.random.default_rng(0).standard_normal((2, STEPS * BATCH, *GRID), dtype=np.float32)
    found = on_ranks(1, race, write_h5(folder / "fields.h5", x=x, y=y), timeout=900)[0]
    seconds = {name: [one[0] for one in figures] for name, figures in found.items()}
    read = {name: [round(one[1] / 1e6, 1) for one in figures] for name, figures in found.items()}
    return [
        Ratio(
            "members 4 against a plain loop", seconds["four"], seconds["plain"], "s", at_most=1.1
        ),
        Ratio("members 4 against 1, data read", read["four"], read["one"], "MB", at_most=1),
    ]
