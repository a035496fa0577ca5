"""Kalman against Adam through the trainer, in equal wall time on one thread.

Friedman's first function without noise: 4,000 training rows, 2,000 test rows, a 5-20-20-1 tanh net
and batches of 32. The filter has its defaults and runs in float64. Adam runs in float32, which is
faster, and counts with the best of three rates and the best of its epochs.
"""

import io
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np

from hpctrain import DistributedTrainer
from tests.benchmarks.measure import Ratio

SECONDS = 8
SEEDS = (0, 1, 2)
RATES = (0.001, 0.003, 0.01)


class TimeIsUp(Exception):
    pass


def friedman(rows, random):
    x = random.uniform(size=(rows, 5))
    a, b, c, d, e = x.T
    return x, 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def errors_in_time(seed, **settings):
    """The test RMSE of each epoch that ends within SECONDS of calling `fit`."""
    random, errors = np.random.default_rng(seed), []
    train, test = friedman(4000, random), friedman(2000, random)

    def note(epoch, train_loss, test_loss, *_):
        if time.perf_counter() > deadline:
            raise TimeIsUp
        errors.append(np.sqrt(test_loss) * train[1].std(ddof=1))

    trainer = DistributedTrainer(
        hidden=[20, 20], activation="tanh", batch_size=32, epochs=10**6, seed=seed, threads=1,
        device="cpu", print_loss=False, epoch_callbacks=note, **settings,
    )  # fmt: skip
    deadline = time.perf_counter() + SECONDS
    with suppress(TimeIsUp), redirect_stdout(io.StringIO()):
        trainer.fit(train, test)
    return errors


def compare(seed):
    kalman = errors_in_time(seed, optimizer="kalman", dtype="float64")
    adam = min((errors_in_time(seed, lr=rate) for rate in RATES), key=min)
    print(f"Seed {seed}: {len(kalman)} epochs of Kalman, {len(adam)} of Adam", flush=True)
    return min(adam), kalman[-1]


def run(folder: Path) -> list[Ratio]:
    adam, kalman = zip(*map(compare, SEEDS), strict=True)
    name = f"Adam's test RMSE over Kalman's, after {SECONDS} s each"
    return [Ratio(name, adam, kalman, "RMSE", at_least=20)]
