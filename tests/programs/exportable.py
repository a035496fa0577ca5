"""Models for the tests of predict and export, named there as file.py:name."""

import os
import signal
from pathlib import Path

import torch
from torch import Tensor, nn


class Pair(nn.Module):
    """Fields and kinds in, two outputs, and layers that differ in training mode."""

    def __init__(self, width=4):
        super().__init__()
        self.field = nn.Sequential(nn.Conv1d(2, width, 3), nn.BatchNorm1d(width), nn.Dropout(0.5))
        self.kind, self.head = nn.Embedding(3, width), nn.Linear(width, 3)

    def forward(self, *inputs):  # which torch.jit.script refuses
        values = self.head(self.field(inputs[0]).mean(2).tanh() + self.kind(inputs[1]))
        return values[:, :2], values[:, 2]


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x):
        return self.layer(x)


class Branching(Line):
    def forward(self, x):
        return self.layer(x) if bool(x.sum() < 100) else -self.layer(x)


class UncompiledBranching(Line):
    def forward(self, *inputs):
        return Branching.forward(self, *inputs)


class Clipped(Line):
    """Branches on a mask's count, which reaches Python as a shape."""

    def forward(self, *inputs):
        large = inputs[0][inputs[0] > 100]
        return self.layer(inputs[0]) * (0.5 if large.shape[0] else 1.0)


class Flagged(Line):
    """Branches on a value that has gone through a view of a tensor made from nothing."""

    def forward(self, *inputs):
        flags = torch.zeros(2)
        flags[:1].add_(inputs[0].max())
        return self.layer(inputs[0]) * (0.5 if flags.sum().item() > 100 else 1.0)


class Careful(Line):
    """Reads only shapes and weights in Python."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.tensor(2.0))

    def forward(self, *inputs):
        (x,) = inputs
        if x.shape[1] != 3 or x.size(0) < 1 or not self.gain.to(x) > 0:
            raise ValueError("unfit")
        return self.layer(x) * float(self.gain * 2)


class OtherForManyRows(Line):
    def forward(self, *inputs):
        return self.layer(inputs[0]) * (0.5 if inputs[0].shape[0] > 500 else 1.0)


class FixedBatch(Line):
    def forward(self, *inputs):
        return torch.stack([self.layer(row) for row in inputs[0]])


class ThroughNumpy(Line):
    def forward(self, x):
        return self.layer(torch.from_numpy(x.numpy() ** 2))


class NeedsLargeInputs(Line):
    def forward(self, x):
        return self.layer((x - 5).log())


class Pooled(Line):
    def forward(self, x):
        return self.layer(x).sum(0)


class Growing(Line):
    def forward(self, x):
        return self.layer(x).repeat(1, len(x))


class RefusesNan(Line):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("a row is NaN")
        return self.layer(x)


class TerminatedByNan(Line):
    def forward(self, x):
        if x.isnan().any():
            os.kill(os.getpid(), signal.SIGTERM)
        return self.layer(x)


class WritesNotes(Line):
    def forward(self, x):
        Path("notes").write_text("mine")
        return self.layer(x)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        slope = torch.autograd.grad([self.energy(x).sum()], [x], create_graph=self.training)[0]
        assert slope is not None
        return -slope
