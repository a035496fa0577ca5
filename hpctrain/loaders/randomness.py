"""Global random state as a function of the seed and the place in the run.

Nothing random then depends on what was drawn before, so a resumed run repeats exactly.
"""

import hashlib
import pickle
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


def generator_states() -> object:
    """Something that stays equal until a number is drawn from a global generator."""
    of_torch = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        of_torch.append(torch.cuda.get_rng_state())
    return (
        [s.numpy().tobytes() for s in of_torch],
        pickle.dumps(np.random.get_state()),
        random.getstate(),
    )


@contextmanager
def borrowing_generators() -> Iterator[None]:
    """Leave the random state as it was."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    of_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
        if of_gpu is not None:
            torch.cuda.set_rng_state(of_gpu)
