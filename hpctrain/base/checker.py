"""The one checker of the values that users type, built on pydantic.

Settings, optimizer lines, schedules and sweep files all read their numbers, booleans and choices
with these types, so a spelling that works in one works in all. Values may be text or Python values.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)
from pydantic_core import ErrorDetails

from hpctrain.base.errors import InputError, did_you_mean
from hpctrain.base.options import as_float

Value = bool | int | float | str
Rule = Any
"""A type that pydantic can validate, usually an `Annotated` one."""
Alias = Callable[[object], dict[str, object]]
"""Turns the value of a key's other spelling into canonical keys and their values."""


def checked(name: str, rule: Rule, given: object) -> Any:
    """Return `given` as the rule's type, or raise an InputError that starts with `name`."""
    try:
        return _adapter(rule).validate_python(given)
    except ValidationError as invalid:
        raise InputError(explanation(name, invalid.errors()[0])) from None


@lru_cache(maxsize=256)
def _adapter(rule: Rule) -> TypeAdapter[Any]:
    return TypeAdapter(rule)


def explanation(name: object, error: ErrorDetails) -> str:
    """Word one of pydantic's errors as a sentence about the setting or key `name`."""
    cause = error.get("ctx", {}).get("error")
    if cause is not None:
        problem = str(cause)
    elif error["type"] == "invalid-json-value":
        return (
            f"{name} takes plain values, not {error['input']!r}. Bind that with functools.partial."
        )
    elif error["type"] in ("too_short", "string_too_short"):
        problem = "must not be empty."
    else:
        wanted = error["msg"].replace("Input should", "must").split(", ")[0]
        problem = f"{wanted}, not {error['input']!r}."
    return f"{name} {problem}" if problem.startswith(("must", "cannot")) else f"{name}: {problem}"


def must_be(wanted: str) -> WrapValidator:
    """Replace any complaint of the validators before it by one that says all that is wanted."""

    def check(given: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(given)
        except ValidationError:
            raise InputError(f"must be {wanted}, not {given!r}.") from None

    return WrapValidator(check)


def _read_exponent(given: object) -> object:
    """Read `1e3` and Fortran's `1d-6`. pydantic reads the rest, and keeps a large int's digits."""
    if isinstance(given, bool):
        raise InputError(f"must be a number, not {str(given).lower()}.")
    has_exponent = isinstance(given, str) and re.search("[eEdD]", given)
    return as_float(given) if has_exponent and not math.isnan(as_float(given)) else given


def _strip_dots(given: object) -> object:
    """Read Fortran's `.true.` and `.false.`."""
    return given.strip(".") if isinstance(given, str) else given


Integer = Annotated[int, BeforeValidator(_read_exponent)]
Real = Annotated[float, BeforeValidator(_read_exponent), Field(allow_inf_nan=False)]
Boolean = Annotated[bool, BeforeValidator(_strip_dots), must_be("true or false")]
OptionalBoolean = Annotated[bool | None, BeforeValidator(_strip_dots), must_be("true or false")]


def number(
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Rule:
    """Return the rule for a finite number within bounds."""
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    limits = " and ".join(
        f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None
    )
    wanted = f"a finite number that is {limits}" if limits else "a finite number"
    return Annotated[Real, Field(ge=at_least, gt=above, le=at_most, lt=below), must_be(wanted)]


def whole_number(at_least: int | None = None, below: int | None = None) -> Rule:
    """Return the rule for a whole number, which may be written like `1e3`."""
    wanted = "a whole number" if at_least is None else f"a whole number of at least {at_least}"
    wanted += "" if below is None else f", below {below}"
    return Annotated[Integer, Field(ge=at_least, lt=below), must_be(wanted)]


def choice(*words: str) -> Rule:
    """Return the rule for one of these words, in any letter case."""

    def choose(given: object) -> str:
        if (word := str(given).lower()) not in words:
            raise InputError(f"must be {' or '.join(words)}, not {given!r}.")
        return word

    return read_by(choose)


def or_words(rule: Rule, **meanings: Value) -> Rule:
    """Return a rule that also takes these words, each for the value that it means."""

    def check(given: object, validate: Callable[[object], object]) -> object:
        return meanings[given] if isinstance(given, str) and given in meanings else validate(given)

    return Annotated[rule, WrapValidator(check)]


def read_by(read: Callable[[object], Value]) -> Rule:
    """Return the rule that a function states. Its InputError continues the key's name."""
    return Annotated[Any, PlainValidator(read)]


POSITIVE = number(above=0)
NOT_NEGATIVE = number(at_least=0)
_BY_TYPE = {bool: Boolean, int: whole_number(), str: read_by(lambda given: str(given))}
_ANY_NUMBER = number()


def rule_like(default: object) -> Rule:
    """Return the rule for values of the type of `default`. None stands for an optional number."""
    return next((rule for kind, rule in _BY_TYPE.items() if isinstance(default, kind)), _ANY_NUMBER)


@dataclass(frozen=True)
class Keys:
    """The `key=value` words that one kind of optimizer or schedule takes."""

    rules: Mapping[str, Rule]
    aliases: Mapping[str, Alias] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.rules, *self.aliases]

    def read(self, owner: str, pairs: Iterable[tuple[str, object]]) -> dict[str, Value]:
        """Return the checked values under their canonical keys, in the order given."""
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
                values[key], spelled[key] = checked(key, self.rules[key], value), name
        return values
