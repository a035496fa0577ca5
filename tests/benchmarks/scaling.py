"""The model of scaling against two hosts at several rates, and a rank's share of Adam's state."""

from pathlib import Path
from statistics import median

import torch

from hpctrain import DistributedTrainer
from tests.benchmarks.field_trainers import BATCH, RANKS, field_models
from tests.benchmarks.fields import LIMIT, OURS, Race
from tests.benchmarks.measure import Ratio
from tests.hosts import cluster
from tests.ranks import on_ranks

MODEL = "transformer"
MEGABITS = (250, 500, 1000, 2500, 10000)
PAYLOAD = 1448 / 1514  # of an Ethernet frame


def step_seconds(alone: float, size: int, ranks: int, bandwidth: float) -> float:
    """Each half of the bytes hides behind one pass, and the forward one is a third of a step."""
    half = size * (ranks - 1) / (ranks * bandwidth)
    return max(alone / 3, half) + max(2 * alone / 3, half)


def state_bytes(optimizer) -> int:
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values())


def held_and_whole() -> tuple[int, int]:
    model, held = field_models()["MODELS"][MODEL](), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_post_hook(lambda *_: held.append(state_bytes(optimizer)))
    x = torch.randn(BATCH, *field_models()["SHAPE"])
    DistributedTrainer(model, optimizer=optimizer, epochs=2, shard_optimizer=True).fit((x, x))
    return held[-1], state_bytes(optimizer)


def run(folder: Path) -> list[Ratio]:
    size = sum(parameter.nbytes for parameter in field_models()["MODELS"][MODEL]().parameters())
    ratios = []
    with cluster() as hosts:
        for megabits in MEGABITS:
            hosts.control("rate", f"{megabits}mbit")
            race = Race(folder, hosts.python())
            race.run({MODEL: [OURS, LIMIT]}, 1)
            alone = BATCH / median(race.speeds(MODEL, LIMIT))
            modelled = BATCH / step_seconds(alone, size, RANKS, PAYLOAD * megabits * 1e6 / 8)
            name = f"Two hosts at {megabits:,} Mbit/s against the model"
            ratios.append(Ratio(name, race.speeds(MODEL, OURS), [modelled], "rows/s"))
    held, whole = max(on_ranks(4, held_and_whole))
    return [*ratios, Ratio("State on one of 4 ranks", [held], [whole], "bytes", at_most=0.3)]
