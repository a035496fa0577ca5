"""What a section reports, and how it takes figures that are fair on a noisy machine."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import cycle, islice
from statistics import median
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Ratio:
    """The median of `ours` over that of `peer`. Without a bound it is only for information."""

    name: str
    ours: Sequence[float]
    peer: Sequence[float]
    unit: str
    _: KW_ONLY
    at_least: float | None = None
    at_most: float | None = None

    @property
    def value(self) -> float:
        return median(self.ours) / median(self.peer)

    @property
    def target(self) -> float | None:
        return self.at_most if self.at_least is None else self.at_least

    @property
    def is_missed(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)


def interleave(
    contenders: Mapping[str, Callable[[], T]], repeats: int = 3, warm_up: bool = False
) -> dict[str, list[T]]:
    """Each contender's figures. They take turns, forwards and backwards, to share any slowness."""
    orders = islice(cycle([[*contenders], [*contenders][::-1]]), warm_up + repeats)
    turns = [{name: contenders[name]() for name in order} for order in orders]
    return {name: [turn[name] for turn in turns[warm_up:]] for name in contenders}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
