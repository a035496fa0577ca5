"""Models for the command line, some of which misbehave at a chosen moment."""

import os
import signal
import sys
import time

from torch import nn

from hpctrain.distributed.startup import join


def net(width=8, dropout=0.0):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 2))


def eventful(**options):
    """The net, with events from $EVENTS such as `1:train:3:TERM`: rank, phase, call and deed.

    The phases are build, train and valid, and each counts its calls in this process from 1.
    """
    events = [event.split(":") for event in os.environ.get("EVENTS", "").split()]
    calls = {"build": 0, "train": 0, "valid": 0}

    def happen(phase):
        calls[phase] += 1
        for rank, *when, deed in events:
            if rank in ("*", str(join().rank)) and when in (
                [phase, str(calls[phase])],
                [phase, "*"],
            ):
                _do(deed)

    happen("build")
    model = net(**options)
    model.register_forward_pre_hook(lambda m, _: happen("train" if m.training else "valid"))
    return model


def _do(deed):
    if deed == "raise":
        raise ValueError("the model broke")
    if deed == "exit":
        sys.exit(1)
    if deed == "steal":
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    elif deed == "linger":  # until the job has been requeued
        time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 0.25)
    elif deed == "dawdle":
        time.sleep(0.02)
    else:
        os.kill(os.getpid(), signal.Signals[f"SIG{deed}"])


class Zeros(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 1, 1)

    def forward(self, x):
        return 0 * super().forward(x)
