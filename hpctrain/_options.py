"""Read and check hyperparameters, whether they come as text or as Python values."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from hpctrain.errors import InputError

Value = bool | int | float | str
Rule = Callable[[str, Any], Value]
"""Takes a key's name and what was given for it, and returns the checked value."""
Alias = Callable[[Any], dict[str, Any]]
"""Turns the value of a key's other spelling into canonical keys and their values."""

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([ed][+-]?\d+)?", re.ASCII)
_TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "f", "no", "off", "0"], False),
}


@dataclass(frozen=True)
class Number:
    """The rule for a finite number within bounds."""

    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf

    def __call__(self, key: str, given: Any) -> float:
        number = _as_float(given)
        if self.at_least <= number <= self.at_most and self.above < number < self.below:
            return number
        bounds = " and ".join(
            f"{name.replace('_', ' ')} {bound:g}"
            for name, bound in vars(self).items()
            if math.isfinite(bound)
        )
        wanted = f"a finite number that is {bounds}" if bounds else "a finite number"
        raise InputError(f"{key} must be {wanted}, not {given!r}.")


def _as_float(given: Any) -> float:
    if isinstance(given, str) and _NUMBER.fullmatch(text := given.strip().lower()):
        return float(text.replace("d", "e"))
    if isinstance(given, Real) and not isinstance(given, bool):
        with suppress(OverflowError):
            return float(given)
    return math.nan


def whole_number(key: str, given: Any) -> int:
    if not (number := _as_float(given)).is_integer():
        raise InputError(f"{key} must be a whole number, not {given!r}.")
    return int(number)


def truth(key: str, given: Any) -> bool:
    # The dots are Fortran's, as in `.true.`.
    if (text := str(given).lower().strip(".")) not in _TRUTH:
        raise InputError(f"{key} must be true or false, not {given!r}.")
    return _TRUTH[text]


def one_of(*choices: str) -> Rule:
    def read(key: str, given: Any) -> str:
        if (text := str(given).lower()) not in choices:
            raise InputError(f"{key} must be {' or '.join(choices)}, not {given!r}.")
        return text

    return read


def rule_like(default: object) -> Rule:
    """The rule for values of the same type as `default`. None stands for an optional number."""
    if isinstance(default, bool):
        return truth
    if isinstance(default, int):
        return whole_number
    if isinstance(default, str):
        return lambda key, given: str(given)
    return Number()


@dataclass(frozen=True)
class Keys:
    """The keys that one kind of optimizer takes."""

    rules: Mapping[str, Rule]
    aliases: Mapping[str, Alias] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.rules, *self.aliases]

    def read(self, owner: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Value]:
        """The checked values under their canonical keys."""
        values: dict[str, Value] = {}
        spelled: dict[str, str] = {}
        for name, given in pairs:
            if name not in self.names:
                choices = ", ".join(self.names)
                raise InputError(f"{owner} has no key {name!r}. The choices are: {choices}.")
            canonical = self.aliases[name](given) if name in self.aliases else {name: given}
            for key, value in canonical.items():
                if key in values:
                    how = "" if spelled[key] == name else f", as {spelled[key]} and as {name}"
                    raise InputError(f"{key} is given twice{how}. Keep one.")
                values[key], spelled[key] = self.rules[key](key, value), name
        return values


POSITIVE = Number(above=0)
NOT_NEGATIVE = Number(at_least=0)
