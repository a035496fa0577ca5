"""Global random state as a function of the seed and the place in the run.

Nothing random then depends on what was drawn before, so a resumed run repeats exactly.
"""

import hashlib
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from hpctrain.cluster.device import devices_in_use


def seed_all(seed: int) -> None:
    """Seed the global generators of torch, numpy and Python."""
    for device in devices_in_use():
        device.seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seed_place(seed: int, purpose: str, *place: int) -> None:
    """Seed the global generators for one purpose at one place in the run."""
    digest = hashlib.blake2b(f"{seed} {purpose} {place}".encode(), digest_size=7).digest()
    seed_all(int.from_bytes(digest))


def generator_states() -> object:
    """Return a value that stays equal until a number is drawn from a global generator."""
    return (
        [device.generator_state().numpy().tobytes() for device in devices_in_use()],
        pickle.dumps(np.random.get_state()),
        random.getstate(),
    )


def note_generators() -> Callable[[], None]:
    """Return a function that puts the global generators back to their present state."""
    of_devices = [(device, device.generator_state()) for device in devices_in_use()]
    of_numpy, of_python = np.random.get_state(), random.getstate()

    def put_back() -> None:
        for device, state in of_devices:
            device.set_generator_state(state)
        np.random.set_state(of_numpy)
        random.setstate(of_python)

    return put_back


@contextmanager
def borrowing_generators() -> Iterator[None]:
    """Restore the state of the global generators when the block ends."""
    put_back = note_generators()
    try:
        yield
    finally:
        put_back()
