"""Holds a trainer back behind the simulation in $SHARDS, and has it requeued once."""

import os
import signal
import time
from itertools import count
from pathlib import Path

_updates = count(1)


def keep_pace(_model):
    """Each update waits for one more round of two shards, until there are $ROUNDS."""
    update, shards = next(_updates), Path(os.environ["SHARDS"])
    while len(list(shards.glob("shard-*"))) < 2 * min(update + 1, int(os.environ["ROUNDS"])):
        time.sleep(0.05)
    if update == 4 and "SLURM_RESTART_COUNT" not in os.environ:
        os.kill(os.getpid(), signal.SIGUSR1)
