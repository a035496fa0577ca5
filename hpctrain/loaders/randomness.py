"""Global random state as a function of the seed and the place in the run.

Nothing random then depends on what was drawn before, so a resumed run repeats exactly.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seed_place(seed: int, purpose: str, *place: int) -> None:
    digest = hashlib.blake2b(f"{seed} {purpose} {place}".encode(), digest_size=7).digest()
    seed_all(int.from_bytes(digest))


@contextmanager
def borrowing_generators() -> Iterator[None]:
    """Leave the host program's random state as it was."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
