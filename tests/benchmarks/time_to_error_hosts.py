"""The time that soap takes to tuned Adam's final error, on two hosts with a link of 1 Gbit/s."""

from pathlib import Path

from tests.benchmarks.measure import Ratio
from tests.benchmarks.time_to_error import Race
from tests.hosts import cluster


def run(folder: Path) -> list[Ratio]:
    with cluster() as hosts:
        hosts.control("rate", "1gbit")
        race = Race(folder, hosts.python())
        race.run()
    return race.ratios("Time to error, two hosts", each=None, of_peers=1)
