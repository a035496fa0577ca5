"""The time that soap takes to tuned Adam's final error, on one rank.

Each contender makes the shortest whole run whose median error over the seeds is at most Adam's.
"""

import json
import math
import sys
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from tests.benchmarks.measure import Ratio
from tests.benchmarks.science_runs import JOBS, OWN_JOBS, SEEDS, Run, longer, shorter, task_of
from tests.support import ROOT, finish, start

Entry = tuple[str, str]  # a job and a contender


class Found(NamedTuple):
    """Adam's best setting, and the epochs that the two SOAPs need. See science_search.py."""

    lr: float
    beta2: float
    soap: int
    ddp_soap: int | None = None


FOUND = {
    "surrogate": Found(0.01, 0.8, 7, 8),
    "physics_informed": Found(0.01, 0.95, 19, 49),
    "forecast": Found(0.01, 0.8, 1, 4),
    "operator": Found(0.01, 0.95, 22, 29),
    "potential": Found(0.03, 0.95, 38, 66),
    "power_plant": Found(0.06, 0.8, 16),
    "particles": Found(0.03, 0.95, 7),
}
PEERS = {"ddp_adam": "DDP with Adam", "ddp_soap": "DDP with pytorch-optimizer's SOAP"}


class Race:
    """`python` starts the ranks. The jobs in `others` run without the peers."""

    def __init__(self, folder: Path, python: list, others: tuple[str, ...] = ()) -> None:
        self._file, self._python, self._jobs = folder / "results.json", python, (*JOBS, *others)
        self._epochs = {
            (job, contender): getattr(FOUND[job], contender, task_of(job).epochs)
            for job in self._jobs
            for contender in ("adam", "soap", *(PEERS if job in JOBS else ()))
        }
        self._results: dict[Entry, list[list[float]]] = {}

    def run(self) -> None:
        """Errors depend on the ranks and the CPU, so the known lengths are only the first try."""
        self._race(list(self._epochs))
        soaps = [entry for entry in self._epochs if "soap" in entry[1]]
        long_enough = [entry for entry in soaps if self._reaches(*entry)]
        self._lengthen(soaps)
        self._shorten(long_enough)
        for (job, contender), epochs in self._epochs.items():
            seconds, error = median(self._seconds(job, contender)), self._error(job, contender)
            remark = "" if self._reaches(job, contender) else ", which does not reach Adam's"
            print(f"  {job:18}{contender:9}{epochs:4} epochs{seconds:6.1f} s, {error:.3g}{remark}")

    def ratios(self, title: str, each: float | None, of_peers: float | None) -> list[Ratio]:
        """How many times sooner soap is. A peer that falls short keeps the time of its last run."""

        def sooner(job: str, other: str, name: str, bound: float | None) -> Ratio:
            ours = self._seconds(job, "soap") if self._reaches(job, "soap") else [math.inf]
            return Ratio(
                f"{title}: {job}, {name}", self._seconds(job, other), ours, "s", at_least=bound
            )

        def with_mean(other: str, name: str, bound: float | None, mean: float | None) -> list:
            found = [sooner(job, other, name, bound) for job in JOBS]
            values = [ratio.value for ratio in found]
            overall = [geometric_mean(values) if all(values) else 0.0]
            return [
                *found,
                Ratio(f"{title}: geometric mean, {name}", overall, [1], "", at_least=mean),
            ]

        found = with_mean("adam", "our Adam", each, 2.5)
        for peer, name in PEERS.items():
            found += with_mean(peer, name, of_peers, None)
        return found + [sooner(job, "adam", "our Adam", None) for job in self._jobs[len(JOBS) :]]

    def _lengthen(self, entries: list[Entry]) -> None:
        """By a tenth at a time, until a run reaches Adam's error or has Adam's epochs."""
        while entries := [
            (job, contender)
            for job, contender in entries
            if not self._reaches(job, contender)
            and self._epochs[job, contender] < task_of(job).epochs
        ]:
            for entry in entries:
                self._epochs[entry] = min(longer(self._epochs[entry]), task_of(entry[0]).epochs)
            self._race(entries)

    def _shorten(self, entries: list[Entry]) -> None:
        """By a tenth at a time, and keep the last run that reaches Adam's error."""
        while entries := [entry for entry in entries if self._epochs[entry] > 1]:
            before = {entry: (self._epochs[entry], self._results[entry]) for entry in entries}
            self._epochs |= {entry: shorter(self._epochs[entry]) for entry in entries}
            self._race(entries)
            for entry in [entry for entry in entries if not self._reaches(*entry)]:
                self._epochs[entry], self._results[entry] = before[entry]
                entries.remove(entry)

    def _race(self, entries: list[Entry]) -> None:
        """In turns, forwards and backwards."""
        self._results |= {entry: [] for entry in entries}
        for seed in SEEDS:
            turn = -1 if seed % 2 else 1
            for are_peers in (False, True)[::turn]:  # Our ranks would borrow the peers' group.
                if some := [entry for entry in entries[::turn] if (entry[1] in PEERS) == are_peers]:
                    runs = [Run(*one, self._epochs[one], seed, *FOUND[one[0]][:2]) for one in some]
                    for entry, result in zip(some, self._launch(runs), strict=True):
                        self._results[entry].append(result)

    def _launch(self, runs: list[Run]) -> list[list[float]]:
        words = ["-m", "tests.benchmarks.science_runs", self._file, json.dumps(runs)]
        finish(start(*self._python, *words, cwd=ROOT), timeout=900)
        return json.loads(self._file.read_text())

    def _seconds(self, job: str, contender: str) -> list[float]:
        return [seconds for seconds, _ in self._results[job, contender]]

    def _error(self, job: str, contender: str) -> float:
        return median(error for _, error in self._results[job, contender])

    def _reaches(self, job: str, contender: str) -> bool:
        """DDP's Adam is the same algorithm, so only its seeds' luck could miss."""
        return contender == "ddp_adam" or self._error(job, contender) <= self._error(job, "adam")


def run(folder: Path) -> list[Ratio]:
    race = Race(folder, [sys.executable], OWN_JOBS)
    race.run()
    return race.ratios("Time to error, one rank", each=1, of_peers=None)
