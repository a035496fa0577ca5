"""One Kalman update of 32 rows on one thread, beside the two products that it cannot avoid.

They are H P and P - G'G, in float64. A dense P takes 4 m n^2 operations for them. The filter
stores half of P, which saves half of the second, so large filters can come out below 1.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from hpctrain.optim.gathered import Kalman
from tests.benchmarks.measure import Ratio, interleave, seconds

ROWS = 32
# Weights, and the updates in one timing.
UPDATES = {500: 100, 2_000: 12, 10_000: 2}


def milliseconds_each(update, jacobians):
    return 1000 * seconds(lambda: [update(rows) for rows in jacobians]) / len(jacobians)


def compare(size, updates):
    random = np.random.default_rng(0)
    kalman, parameters, errors = Kalman(), np.zeros(size), random.normal(size=ROWS)
    dense, product = torch.eye(size, dtype=torch.float64), torch.empty(ROWS, size).double()

    def products(rows):
        torch.mm(torch.from_numpy(rows), dense, out=product)
        dense.addmm_(product.T, product, alpha=-1e-9)

    jacobians = random.normal(size=(updates, ROWS, size))
    contenders = {"ours": lambda rows: kalman.step(parameters, rows, errors), "peer": products}
    timings = {name: partial(milliseconds_each, f, jacobians) for name, f in contenders.items()}
    times = interleave(timings, repeats=5, warm_up=True)
    name = f"Kalman update of {size:,} weights, against its dense matrix products"
    return Ratio(name, times["ours"], times["peer"], "ms")


def run(folder: Path) -> list[Ratio]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [compare(size, updates) for size, updates in UPDATES.items()]
    finally:
        torch.set_num_threads(threads)
