"""A model whose fate a test decides, with a file FATE-WIDTH in the working directory."""

import atexit
import os
import signal
import time
from pathlib import Path

import torch

from hpctrain.cluster import signals


class Fated(torch.nn.Sequential):
    def __init__(self, width=3, label=""):
        super().__init__(torch.nn.Linear(2, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))
        self.width, self.steps = width, 0
        if self.is_fated("refuse"):
            raise ValueError(f"=no width {width} today")

    def is_fated(self, fate):
        return Path(f"{fate}-{self.width}").exists()

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps % 6 == 0:  # A resumed model goes on counting.
            self.meet_fate()
        return super().forward(x)

    def meet_fate(self):
        if self.is_fated("raise"):
            raise ValueError(f"width {self.width} broke down")
        if self.is_fated("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        self.wait("hold", "held")
        atexit.register(self.wait, "linger", "lingering")

    def wait(self, fate, sign):
        """Until the test removes the file, or a signal comes."""
        deadline = time.monotonic() + 300
        while self.is_fated(fate) and not signals.received and time.monotonic() < deadline:
            Path(f"{sign}-{self.width}").touch()
            time.sleep(0.1)
