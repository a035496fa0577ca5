"""Independent random streams from one seed."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """The numbers are part of the order that checkpoints rely on."""

    SPLIT = 1
    ROWS = 2
    BLOCKS = 3
    WINDOW = 4
    ROTATION = 5


def generator(seed: int, purpose: Purpose, *place: int) -> np.random.RandomState:
    # numpy freezes the algorithms of RandomState and not those of Generator,
    # and a run must resume in the same order after numpy is upgraded.
    sequence = np.random.SeedSequence(seed, spawn_key=(purpose, *place))
    return np.random.RandomState(np.random.PCG64(sequence))
