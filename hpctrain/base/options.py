"""Helpers for what users type: paths, lists, numbers and hand-written files.

This module needs no pydantic, so the reader and a sweep's status can import it and start quickly.
"""

import math
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path

from hpctrain.base.errors import InputError, file_errors
from hpctrain.base.log import logger
from hpctrain.base.units import format_size

REGRESSION_LOSSES = ("mse", "mae", "huber", "crps")
CLASSIFICATION_LOSSES = ("cross_entropy", "bce")
LOSSES = (*REGRESSION_LOSSES, *CLASSIFICATION_LOSSES)
DEFAULT_EPOCHS = 100
MAX_FILE_BYTES = 16 << 20
_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 4095  # Linux's

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([ed][+-]?\d+)?", re.ASCII)


def checked_path(text: str) -> str:
    """Expand the `~` of a path or pattern, and refuse a name that no file could have."""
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
    """Return the working directory, or refuse if it was removed while a shell was in it."""
    with file_errors("Cannot find the working directory", "Change to a folder that exists."):
        return Path.cwd()


def read_options_file(path: Path, content: str) -> bytes:
    """Read a small file that people write by hand. `content` says what it is, for messages."""
    with file_errors(f"Cannot read {content} {path}"), path.open("rb") as file:
        found = file.read(MAX_FILE_BYTES + 1)
    if len(found) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}. Is it that file?")
    return found


def warn_of_repeats(pairs: Iterable[tuple[str, object]], place: str = "") -> None:
    """Warn of each name that is given with different values, of which the last wins."""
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
    """Return a list of what was given. A single value gives a list of one, and None no items."""
    if isinstance(given, list | tuple):
        return list(given)
    return [] if given is None else [given]


def merged_value(old: object, new: object) -> object:
    """Return `new`, or the two merged if both are mappings, as model_args are."""
    return {**old, **new} if isinstance(old, Mapping) and isinstance(new, Mapping) else new


def as_float(given: object) -> float:
    """Read a real number, also as C or Fortran writes it (`1d-6`). Anything else gives NaN."""
    if isinstance(given, str) and _NUMBER.fullmatch(text := given.strip().lower()):
        return float(text.replace("d", "e"))
    if isinstance(given, Real) and not isinstance(given, bool):
        with suppress(OverflowError):
            return float(given)
    return math.nan
