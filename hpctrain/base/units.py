"""Parses and formats sizes and times as people write them."""

import math
import re

from hpctrain.base.errors import InputError

_NUMBER = r"\d+\.?\d*|\.\d+"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME_PART = rf"({_NUMBER})\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?)\s*"


def parse_size(size: int | str) -> int:
    """Return the bytes in `4096`, `256MiB` or `2 GB`. A bare K, M, G or T is binary."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(ib?|b)?|b)?", str(size).strip().lower())
    if match:
        number, prefix, suffix = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        count = float(number) * (1000 if suffix == "b" else 1024) ** power
        if 1 <= count < math.inf:
            return int(count)
    raise InputError(f"{size!r} is not a size above zero. Write it like 256MiB or 2GB.")


def parse_duration(duration: str) -> float:
    """Return the seconds in `90s`, `1h30m`, or SLURM's `h:m:s` and `days-h:m:s`."""
    text = duration.strip().lower()
    seconds = 0.0
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        days, hours, minutes, rest = (float(part or 0) for part in clock.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    elif re.fullmatch(f"(?:{_TIME_PART})+", text):
        seconds = sum(float(n) * _SECONDS[unit[0]] for n, unit in re.findall(_TIME_PART, text))
    if not seconds:
        raise InputError(f"{duration!r} is not a time. Write it like 90s, 10m, 1h30m or 01:30:00.")
    return seconds


def format_size(count: float) -> str:
    """Write a size with three digits and a binary unit, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB"


def format_duration(seconds: float) -> str:
    """Write a time as SLURM's `hours:minutes:seconds`."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest:02}"
