"""What an objective costs over a built-in loss, with a user's module on two ranks."""

import time
from functools import partial
from pathlib import Path

from hpctrain import Compare, DistributedTrainer
from tests.benchmarks.measure import Ratio, interleave
from tests.benchmarks.workloads import RANKS, WORKLOADS
from tests.ranks import on_ranks

REPEATS = 41  # of short runs, so that a slow spell of the machine meets all contenders


def one_term(model, batch):
    return Compare(model(batch["x"]), batch["y"])


def two_terms(model, batch):
    """Of uneven sizes, over the same elements as one."""
    (first, rest), (y, others) = (v.split([2, 6], 1) for v in (model(batch["x"]), batch["y"]))
    return {"first": Compare(first, y), "rest": Compare(rest, others)}


CONTENDERS = {"small": [None, one_term], "medium": [None, one_term, two_terms]}
TARGETS = {one_term: 1.05, two_terms: 1.10}


def race(folder: Path) -> dict:
    def seconds(name: str, objective) -> float:
        work = WORKLOADS[name]
        settings = {"batch_size": work.batch, "epochs": 1, "print_loss": False}
        trainer = DistributedTrainer(work.model(), objective=objective, **settings)
        started = time.perf_counter()
        trainer.fit(folder / f"{name}.h5")
        return time.perf_counter() - started

    runs = {(n, one): partial(seconds, n, one) for n, some in CONTENDERS.items() for one in some}
    return interleave(runs, REPEATS, warm_up=True)


def run(folder: Path) -> list[Ratio]:
    for name in CONTENDERS:
        WORKLOADS[name].write(folder / f"{name}.h5")
    found = on_ranks(RANKS, race, folder, timeout=900)[0]
    return [
        Ratio(
            f"{name}: {objective.__name__.replace('_', ' ')} against the built-in loss",
            found[name, objective],
            found[name, None],
            "s",
            at_most=TARGETS[objective],
        )
        for name, objective in found
        if objective
    ]
