"""The one checker of what users type: numbers, truths, paths and `key=value` words.

Optimizer lines, schedules, settings and sweeps all read their values here, so that a spelling which
works in one works in all. Values may come as text or as Python values.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path

from hpctrain.base.errors import InputError, did_you_mean, file_errors
from hpctrain.base.log import logger
from hpctrain.base.units import format_size

Value = bool | int | float | str
Rule = Callable[[str, object], Value]
"""Takes a key's name and what was given for it, and returns the checked value."""
Alias = Callable[[object], dict[str, object]]
"""Turns the value of a key's other spelling into canonical keys and their values."""

REGRESSION_LOSSES = ("mse", "mae", "huber")
CLASSIFICATION_LOSSES = ("cross_entropy", "bce")
LOSSES = (*REGRESSION_LOSSES, *CLASSIFICATION_LOSSES)
DEFAULT_EPOCHS = 100
MAX_FILE_BYTES = 16 << 20
_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 4095  # Linux's

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([ed][+-]?\d+)?", re.ASCII)
_TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "f", "no", "off", "0"], False),
}


def checked_path(text: str) -> str:
    """The path or pattern with its `~` expanded, unless no file could ever have it."""
    if not text or re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):  # no bytes spell these
        raise InputError(f"{text!r} cannot be the name of a file or folder.")
    path = os.path.expanduser(text)  # noqa: PTH111 (pathlib would also tidy a pattern)
    if path.startswith("~") and not os.path.lexists(path.partition("/")[0]):
        raise InputError(f"{text} starts in the home of a user whom this machine does not know.")
    encoded = os.fsencode(path)
    if len(encoded) > _MAX_PATH_BYTES or max(map(len, encoded.split(b"/"))) > _MAX_NAME_BYTES:
        raise InputError(f"{text[:60]}... is too long for the name of a file or folder.")
    if not path.startswith("/"):
        working_directory()
    return path if not path.startswith("~") else f"./{path}"


def working_directory() -> Path:
    """Where relative paths start. It may have been removed under a shell that is still in it."""
    with file_errors("Cannot find the working directory", "Change to a folder that exists."):
        return Path.cwd()


def read_options_file(path: Path, content: str) -> bytes:
    """The bytes of a file that people write by hand. `content` says what it is, for messages."""
    with file_errors(f"Cannot read {content} {path}"), path.open("rb") as file:
        found = file.read(MAX_FILE_BYTES + 1)
    if len(found) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}. Is it that file?")
    return found


def warn_of_repeats(pairs: Iterable[tuple[str, object]], place: str = "") -> None:
    """One warning for each name that comes with different values, of which the last wins."""
    by_name: dict[str, list[str]] = {}
    for name, value in pairs:
        by_name.setdefault(name, []).append(repr(value))
    for name, values in by_name.items():
        if lost := [value for value in dict.fromkeys(values) if value != values[-1]]:
            logger.warning(
                f"{name} is given more than once{place}. Only the last counts: {values[-1]}, "
                f"and not {' or '.join(lost)}."
            )


def as_list(given: object) -> list[object]:
    """One value may stand for a list of one, and None for an empty one."""
    if isinstance(given, list | tuple):
        return list(given)
    return [] if given is None else [given]


def merged_value(old: object, new: object) -> object:
    """`new` wins, but two mappings such as model_args are merged."""
    return {**old, **new} if isinstance(old, Mapping) and isinstance(new, Mapping) else new


def as_float(given: object) -> float:
    """A real number, or one written as in C or Fortran (`1d-6`). Anything else gives NaN."""
    if isinstance(given, str) and _NUMBER.fullmatch(text := given.strip().lower()):
        return float(text.replace("d", "e"))
    if isinstance(given, Real) and not isinstance(given, bool):
        with suppress(OverflowError):
            return float(given)
    return math.nan


@dataclass(frozen=True)
class Number:
    """The rule for a finite number within bounds."""

    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf

    def __call__(self, key: str, given: object) -> float:
        number = as_float(given)
        if self.at_least <= number <= self.at_most and self.above < number < self.below:
            return number
        bounds = " and ".join(
            f"{name.replace('_', ' ')} {bound:g}"
            for name, bound in vars(self).items()
            if math.isfinite(bound)
        )
        wanted = f"a finite number that is {bounds}" if bounds else "a finite number"
        raise InputError(f"{key} must be {wanted}, not {given!r}.")


def whole_number(key: str, given: object, at_least: float = -math.inf) -> int:
    """The rule for a whole number, which may be written like `1e3`."""
    number = given if type(given) is int else as_float(given)  # a float would round a large int
    if number % 1 == 0 and number >= at_least:
        return int(number)
    bound = f" of at least {at_least}" if math.isfinite(at_least) else ""
    raise InputError(f"{key} must be a whole number{bound}, not {given!r}.")


def truth(key: str, given: object) -> bool:
    """The rule for true or false, also as Fortran writes them: `.true.`."""
    if (text := str(given).lower().strip(".")) not in _TRUTH:
        raise InputError(f"{key} must be true or false, not {given!r}.")
    return _TRUTH[text]


def one_of(*choices: str) -> Rule:
    """The rule for one of these words, in any letter case."""

    def read(key: str, given: object) -> str:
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
    """The keys that one kind of optimizer or schedule takes."""

    rules: Mapping[str, Rule]
    aliases: Mapping[str, Alias] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.rules, *self.aliases]

    def read(self, owner: str, pairs: Iterable[tuple[str, object]]) -> dict[str, Value]:
        """The checked values under their canonical keys."""
        values: dict[str, Value] = {}
        spelled: dict[str, str] = {}
        for name, given in pairs:
            if name not in self.names:
                hint = f"{did_you_mean(name, self.names)} The choices are: {', '.join(self.names)}."
                raise InputError(f"{owner} has no key {name!r}. {hint.lstrip()}")
            canonical = self.aliases[name](given) if name in self.aliases else {name: given}
            for key, value in canonical.items():
                if key in values:
                    how = "" if spelled[key] == name else f", as {spelled[key]} and as {name}"
                    raise InputError(f"{key} is given twice{how}. Keep one.")
                values[key], spelled[key] = self.rules[key](key, value), name
        return values


POSITIVE = Number(above=0)
NOT_NEGATIVE = Number(at_least=0)
