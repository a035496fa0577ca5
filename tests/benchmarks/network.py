"""The field models on two hosts with a link of 1 Gbit/s, beside the other trainers."""

from pathlib import Path

from tests.benchmarks.fields import MODELS, OURS, SLICED, Race
from tests.benchmarks.measure import Ratio
from tests.hosts import cluster

REPEATS = 3
COMPRESSED = ("hpctrain", {"compression": "float16"})
OTHERS = [SLICED, ("own_loop", {})]


def run(folder: Path) -> list[Ratio]:
    with cluster() as hosts:
        hosts.control("rate", "1gbit")
        race = Race(folder, hosts.python())
        peers, halving = race.peers(), race.peers(half=True)
        race.run({n: [OURS, COMPRESSED, *OTHERS, *peers[n], *halving[n]] for n in MODELS}, REPEATS)
    race.show()
    return [
        *race.ratios("Two hosts", OURS, peers, each=1, mean=1.1),
        *race.ratios("Two hosts, half precision", COMPRESSED, halving, each=1, mean=None),
        *race.ratios("Two hosts, slices", SLICED, {name: [OURS] for name in MODELS}, 0.8, None),
    ]
