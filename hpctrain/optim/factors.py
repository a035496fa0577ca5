"""Factors on the learning rate, for `LambdaLR`: a linear warm-up, then a decay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from hpctrain.base.checker import NOT_NEGATIVE, Keys, number, or_words, whole_number
from hpctrain.base.errors import InputError, near_choices


class WarmedUp(ABC):
    """A factor that rises linearly for `warmup` steps, and then follows `_decay`."""

    def __init__(self, warmup: int = 0) -> None:
        self.warmup = max(warmup, 0)

    def __call__(self, step: int) -> float:
        return (step + 1) / self.warmup if step < self.warmup else self._decay(step - self.warmup)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in vars(self).items())})"

    @abstractmethod
    def _decay(self, steps: int) -> float: ...


class LinearInverse(WarmedUp):
    """Falls as 1 / steps ** `power` after `warmup` steps. The power is kept within 0.5 and 1."""

    def __init__(self, warmup: int = 0, power: float = 0.5) -> None:
        super().__init__(warmup)
        self.power = min(max(power, 0.5), 1.0)

    def _decay(self, steps: int) -> float:
        return max(steps, 1) ** -self.power


class LinearExponential(WarmedUp):
    """Falls by `gamma` on each step after `warmup` steps. Gamma is kept within 0 and 1."""

    def __init__(self, warmup: int = 0, gamma: float = 0.95) -> None:
        super().__init__(warmup)
        self.gamma = min(max(gamma, 0.0), 1.0)

    def _decay(self, steps: int) -> float:
        return self.gamma**steps


class LinearCosine(WarmedUp):
    """Follows half a cosine for `cooldown` steps after `warmup`, and then stays just above 0."""

    def __init__(self, warmup: int = 0, cooldown: int = 100) -> None:
        super().__init__(warmup)
        self.cooldown = max(cooldown, 1)

    def _decay(self, steps: int) -> float:
        return (1 + math.cos(math.pi * min(steps, self.cooldown - 1) / self.cooldown)) / 2


FACTORS: dict[str, Callable[..., WarmedUp]] = {
    "inverse": LinearInverse,
    "exponential": LinearExponential,
    "cosine": LinearCosine,
}


_UP_TO_INFINITY = or_words(NOT_NEGATIVE, inf=math.inf, infinity=math.inf)
_KEYS = {
    "inverse": Keys({"power": number(at_least=0.5, at_most=1)}),
    "exponential": Keys({"gamma": number(at_least=0, at_most=1)}),
    "cosine": Keys({"cooldown": or_words(whole_number(at_least=1), all="all")}),
    "plateau": Keys(
        {"factor": number(at_least=0, below=1)}
        | dict.fromkeys(["patience", "cooldown"], whole_number(at_least=0))
        | dict.fromkeys(["threshold", "min_lr"], _UP_TO_INFINITY)
    ),
}


def split_schedule(text: str) -> tuple[str, list[tuple[str, str]]]:
    """Split `cosine cooldown=50` or `cosine cooldown 1_000` into a name and key-value pairs."""
    name, *words = text.lower().replace("=", " ").split() or [""]
    values = [word.replace("_", "") for word in words[1::2]]
    return name, list(zip_longest(words[::2], values, fillvalue=""))


def parse_schedule(text: str) -> tuple[str, dict[str, Any]]:
    """Return the schedule's name and its checked options. A repeated key has its last value."""
    name, pairs = split_schedule(text)
    if name not in _KEYS:
        raise InputError(f"There is no schedule {name!r}. {near_choices(name, _KEYS)}")
    given = dict(pairs)
    if "warmup" in given:
        raise InputError(
            f"The schedule {name} has no key 'warmup'. Set it as a setting of its own."
        )
    return name, _KEYS[name].read(f"The schedule {name}", given.items())
