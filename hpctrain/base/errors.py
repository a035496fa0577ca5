"""The errors that end a run early, and helpers for wording their messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and says what to do."""


class DataChanged(InputError):
    """A file changed while it was in use. No row of its new content has been given out."""


class RowCountError(InputError):
    """A field does not have one row for each row of the other fields."""


class TooLittleData(InputError):
    """The data is sound, but the settings need more of it. A run that follows its data waits."""


class RunError(RuntimeError):
    """A run cannot go on, for a reason that the message gives in full."""


class Interrupted(SystemExit):
    """A signal or `max_time` stopped the run, which can resume. Uncaught, it exits with 75."""

    def __init__(self) -> None:
        super().__init__(75)  # EX_TEMPFAIL

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Interrupted, ()


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Put `place` before the message of an InputError."""
    try:
        yield
    except InputError as error:
        kind = TooLittleData if isinstance(error, TooLittleData) else InputError
        raise kind(f"{place}: {error}") from None


@contextmanager
def file_errors(failure: str, advice: str = "") -> Iterator[None]:
    """Turn an OSError into an InputError that starts with words such as `Cannot read FILE`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{failure}: {error.strerror}. {advice}".rstrip()) from None


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join names with commas, cutting a long list short."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def plural(noun: str, count: int) -> str:
    """Return the noun in the singular or the plural, as `count` needs."""
    return noun if count == 1 else f"{noun}s"


def did_you_mean(wrong: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choices nearest to `wrong`, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(wrong.lower(), by_lower_case, n=3)
    return f"Did you mean {' or '.join(by_lower_case[name] for name in near)}?" if near else ""


def near_choices(wrong: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choices nearest to `wrong`, or else all of them."""
    names = list(dict.fromkeys(choices))
    return did_you_mean(wrong, names) or (f"The choices are: {listing(names)}." if names else "")


def require_at_least(lowest: int, **values: int | None) -> None:
    """Refuse any value that is neither None nor a whole number of at least `lowest`."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and value >= lowest):
            raise InputError(f"{name} must be a whole number of at least {lowest}, not {value!r}.")
