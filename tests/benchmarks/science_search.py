"""Finds Adam's best setting for each science job, and the shortest runs that reach its error.

    python -m tests.benchmarks.science_search [JOB...]

It prints the lines of `FOUND` in time_to_error.py. Errors do not depend on the machine's load, so
the timed benchmark need not repeat the search. Run it again after a change to `soap`.
"""

import contextlib
import io
import sys
from collections.abc import Callable
from functools import cache
from itertools import product
from statistics import median

import torch

from tests.benchmarks.science_runs import JOBS, OWN_JOBS, SEEDS, Run, longer, measure, task_of

RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.06, 0.1, 0.2)
BETAS = (0.5, 0.8, 0.95, 0.999)  # Above 0.999, these runs are too short for beta2 to matter.


@cache
def error_of(run: Run) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        return measure(run)[1]


def best_adam(job: str) -> tuple[float, float]:
    """Return a rate and a beta2 that no neighbour beats. The grid widens from four settings."""

    def error(place: tuple[int, int]) -> float:
        return error_of(Run(job, "adam", task_of(job).epochs, 0, RATES[place[0]], BETAS[place[1]]))

    best, last = min(product((3, 4), (2, 3)), key=error), None
    while best != last:
        rate, beta = last = best
        near = [best, (rate - 1, beta), (rate + 1, beta), (rate, beta - 1), (rate, beta + 1)]
        best = min(
            (p for p in near if 0 <= p[0] < len(RATES) and 0 <= p[1] < len(BETAS)), key=error
        )
    return RATES[best[0]], BETAS[best[1]]


def fewest_epochs(reaches: Callable[[int], bool], most: int) -> int:
    """Double a run until it reaches, and bisect to a tenth. Return `most` if none is shorter."""
    short, enough = 0, 1
    while enough < most and not reaches(enough):
        short, enough = enough, min(2 * enough, most)
    while enough > max(longer(short), 1):
        middle = (short + enough) // 2
        short, enough = (short, middle) if reaches(middle) else (middle, enough)
    return enough


def search(job: str) -> tuple[float, ...]:
    setting, epochs = best_adam(job), task_of(job).epochs
    goal = median(error_of(Run(job, "adam", epochs, seed, *setting)) for seed in SEEDS)

    def shortest(contender: str) -> int:
        def reaches(length: int) -> bool:
            return median(error_of(Run(job, contender, length, seed)) for seed in SEEDS) <= goal

        return fewest_epochs(reaches, epochs)

    return *setting, *map(shortest, ["soap", "ddp_soap"] if job in JOBS else ["soap"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or (*JOBS, *OWN_JOBS):
        print(f'    "{name}": Found{search(name)},', flush=True)
