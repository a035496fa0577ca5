"""Rows of 20 to 200 elements, even in the logarithm: end to end against padded, on two ranks.

And the Kalman update shared by two ranks, against the same on rank 0 alone.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from hpctrain import DistributedTrainer
from hpctrain.data import ShardWriter
from hpctrain.optim import Kalman
from tests.benchmarks.measure import Ratio, interleave, seconds
from tests.ranks import on_ranks

ROWS, FILTERED_ROWS = 4096, 1024


class Concatenated(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(
            nn.Linear(16, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 1)
        )

    def forward(self, x, lengths):
        return x.new_zeros(len(lengths), 1).index_add(
            0, torch.repeat_interleave(lengths), self.each(x)
        )


class Padded(Concatenated):
    def forward(self, x, lengths):
        is_real = torch.arange(x.shape[1]) < lengths.view(-1, 1)
        return (self.each(x) * is_real[..., None]).sum(1)


def speeds(folder):
    def speed(rows, data, model, **settings):
        trainer = DistributedTrainer(model, epochs=2, print_loss=False, **settings)
        return 2 * rows / seconds(lambda: trainer.fit(data))

    ragged = partial(speed, ROWS, folder, inputs=["x", "x:lengths"])
    x = np.random.default_rng(0).normal(size=(FILTERED_ROWS, 8))
    filtered = partial(speed, FILTERED_ROWS, (x, np.sin(x).sum(1)), "mlp")
    contenders = {
        "concatenated": partial(ragged, Concatenated, concatenate="x"),
        "padded": partial(ragged, Padded, pad="x"),
    }
    for width in (20, 40):
        contenders[f"shared {width}"] = partial(filtered, hidden=[width] * 2, optimizer="kalman")
        contenders[f"alone {width}"] = partial(filtered, hidden=[width] * 2, optimizer=Kalman)
    return interleave(contenders, warm_up=True)


def run(folder: Path) -> list[Ratio]:
    random = np.random.default_rng(0)
    lengths = np.rint(20 * 10 ** random.random(ROWS)).astype(int)
    x = [random.standard_normal((length, 16), np.float32) for length in lengths]
    with ShardWriter(folder, ragged=["x"]) as writer:
        writer.append(x=x, y=[one.sum(keepdims=True)[0] for one in x])
    found = on_ranks(2, speeds, folder, timeout=600)[0]
    return [
        Ratio(
            "Concatenated against padded",
            found["concatenated"],
            found["padded"],
            "rows/s",
            at_least=2,
        ),
        Ratio("Shared Kalman update, 621 weights", found["shared 20"], found["alone 20"], "rows/s"),
        Ratio(
            "Shared Kalman update, 2,041 weights", found["shared 40"], found["alone 40"], "rows/s"
        ),
    ]
