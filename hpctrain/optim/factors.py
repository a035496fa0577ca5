"""Factors on the learning rate, for `LambdaLR`: a linear warm-up, then a decay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from hpctrain.errors import InputError, near_choices


class WarmedUp(ABC):
    def __init__(self, warmup: int = 0) -> None:
        self.warmup = max(warmup, 0)

    def __call__(self, step: int) -> float:
        return (step + 1) / self.warmup if step < self.warmup else self._decay(step - self.warmup)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in vars(self).items())})"

    @abstractmethod
    def _decay(self, steps: int) -> float: ...


class LinearInverse(WarmedUp):
    """After `warmup` steps, falls as 1 / steps ** `power`. The power is kept within 0.5 and 1."""

    def __init__(self, warmup: int = 0, power: float = 0.5) -> None:
        super().__init__(warmup)
        self.power = min(max(power, 0.5), 1.0)

    def _decay(self, steps: int) -> float:
        return max(steps, 1) ** -self.power


class LinearExponential(WarmedUp):
    """After `warmup` steps, falls by `gamma` on each step. Gamma is kept within 0 and 1."""

    def __init__(self, warmup: int = 0, gamma: float = 0.95) -> None:
        super().__init__(warmup)
        self.gamma = min(max(gamma, 0.0), 1.0)

    def _decay(self, steps: int) -> float:
        return self.gamma**steps


class LinearCosine(WarmedUp):
    """After `warmup` steps, follows half a cosine for `cooldown` steps, and stays just above 0."""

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

# For each named schedule, its keys with their type, lowest and highest value.
_KEYS: dict[str, dict[str, tuple[type, float, float]]] = {
    "inverse": {"power": (float, 0.5, 1)},
    "exponential": {"gamma": (float, 0, 1)},
    "cosine": {"cooldown": (int, 1, math.inf)},
    "plateau": {
        "factor": (float, 0, 0.999999),
        "patience": (int, 0, math.inf),
        "threshold": (float, 0, math.inf),
        "cooldown": (int, 0, math.inf),
        "min_lr": (float, 0, math.inf),
    },
}


def parse_schedule(text: str) -> tuple[str, dict[str, Any]]:
    """The name and the options in words such as `cosine cooldown=50`."""
    name, *words = text.lower().replace("=", " ").split() or [""]
    if name not in _KEYS:
        raise InputError(f"There is no schedule {name!r}. {near_choices(name, _KEYS)}")
    options = {}
    for key, value in zip(words[::2], [*words[1::2], ""], strict=False):
        if key not in _KEYS[name]:
            hint = "Set it as a setting of its own." if key == "warmup" else ""
            hint = hint or near_choices(key, _KEYS[name])
            raise InputError(f"The schedule {name} has no key {key!r}. {hint}")
        kind, lowest, highest = _KEYS[name][key]
        try:
            options[key] = kind(value)
        except ValueError:
            options[key] = math.nan
        if not lowest <= options[key] <= highest:
            what = "a whole number" if kind is int else "a number"
            limits = f"from {lowest} to {highest}" if highest < math.inf else f"of {lowest} or more"
            raise InputError(
                f"{key} of the schedule {name} must be {what} {limits}, not {value!r}."
            )
    return name, options
