"""The models and data on which the trainers race."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import torch
from torch import nn

RANKS = 2
IMAGE = (3, 32, 32)


class Workload(NamedTuple):
    widths: tuple[int, ...]  # of a perceptron; none for the convolutional net
    batch: int  # of all ranks
    rows: int
    epochs: int = 2

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        if not self.widths:
            return nn.Sequential(
                nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(),
                nn.Flatten(), nn.Linear(32 * 8 * 8, 1),
            )  # fmt: skip
        layers = [part for pair in pairwise(self.widths) for part in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])

    def write(self, path: Path) -> None:
        """Standardized already, so that the peers need no scaling."""
        random, shape = np.random.default_rng(0), self.widths[:1] or IMAGE
        x = random.standard_normal((self.rows, *shape), dtype=np.float32)
        features = x if self.widths else x.mean(axis=(2, 3)) * 32
        mixing = random.standard_normal((features.shape[1], self.widths[-1] if self.widths else 1))
        y = np.tanh(features @ mixing / np.sqrt(len(mixing)))
        y += 0.2 * random.standard_normal(y.shape)
        with h5py.File(path, "w") as file:
            layout = {} if self.widths else {"compression": "gzip", "chunks": (64, *IMAGE)}
            file.create_dataset("x", data=x, **layout)
            file["y"] = ((y - y.mean(0)) / y.std(0)).astype(np.float32)


WORKLOADS = {
    "small": Workload((16, 64, 64, 64, 1), 128, 32768),
    "medium": Workload((64, 512, 512, 512, 8), 256, 12288),
    "wide": Workload((256, 2048, 2048, 2048, 8), 256, 2048),
    "convolutional": Workload((), 128, 2048),
    "convolutional, 10 epochs": Workload((), 128, 2048, epochs=10),
}


def read(path: Path, rows: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    with h5py.File(path) as file:
        return torch.from_numpy(file["x"][:rows]), torch.from_numpy(file["y"][:rows])


def loss_of(model: nn.Module, path: Path) -> float:
    x, y = read(path, 1024)
    with torch.no_grad():
        return nn.functional.mse_loss(model(x), y).item()
