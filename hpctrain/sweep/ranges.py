"""Ranges, and seeded samples of them that no library's version or machine can change."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpctrain.base.errors import InputError, near_choices

SAMPLERS = ("random", "sobol")
_KINDS = ("linear", "log", "integer", "log_integer", "choice")
_BITS = 30
_DIGITS = 6


@dataclass(frozen=True)
class Range:
    """The interval or the choices that a setting's samples are drawn from."""

    kind: str
    items: list[Any]  # the two ends, or the choices

    @classmethod
    def of(cls, key: str, given: Mapping[str, object]) -> "Range":
        """Parse a mapping such as `{log: [0.0001, 0.01]}`, which the file gives for `key`."""
        if len(given) != 1 or (kind := next(iter(given))) not in _KINDS:
            raise InputError(
                f"The range of {key} must be one of {', '.join(_KINDS)} with a list, as in "
                "{log: [0.0001, 0.01]}. To sweep one of a mapping's keys, write model_args.KEY."
            )
        items = given[kind]
        if kind == "choice":
            if not (isinstance(items, list) and items):
                raise InputError(f"The choice of {key} must be a list of at least one value.")
            return cls(kind, items)
        types, what = ((int,), "whole numbers") if "integer" in kind else ((int, float), "numbers")
        ends: list[Any] = items if isinstance(items, list) else []
        if len(ends) != 2 or not all(type(end) in types and abs(end) < 1e300 for end in ends):
            raise InputError(
                f"The {kind} range of {key} must be two {what}, [lowest, highest], not {items!r}."
            )
        if ends[0] >= ends[1]:
            raise InputError(f"The range of {key} must rise, and {ends} does not.")
        if kind.startswith("log") and ends[0] <= 0:
            raise InputError(f"The {kind} range of {key} must start above 0, not at {ends[0]}.")
        return cls(kind, ends)

    def at(self, share: float) -> object:
        """Return the value at `share` of the range, from 0 up to but not including 1."""
        if self.kind == "choice":
            return self.items[int(share * len(self.items))]
        low, high = self.items
        if self.kind == "integer":
            return low + int(share * (high + 1 - low))
        if self.kind == "log_integer":
            return min(int(low * ((high + 1) / low) ** share), high)
        if self.kind == "log":
            value = math.exp((1 - share) * math.log(low) + share * math.log(high))
            scale = min(value, high - low)
        else:
            value, scale = low + share * (high - low), high - low
        # Rounding makes a value easy to type, and hides the last bit of a machine's exp.
        rounded = round(value, _DIGITS - 1 - math.floor(math.log10(scale)))
        return float(min(max(rounded, low), high))


def draw(
    ranges: Mapping[str, Range], samples: int, sampler: str, seed: int
) -> dict[str, list[object]]:
    """Draw samples of each range. Drawing more samples never changes the earlier ones."""
    if sampler not in SAMPLERS:
        raise InputError(f"sampler cannot be {sampler!r}. {near_choices(sampler, SAMPLERS)}")
    if sampler == "random":
        points = [[_bits(seed, key, sample) for sample in range(samples)] for key in ranges]
    else:
        points = _sobol(list(ranges), samples, seed)
    return {
        key: [span.at(point / 2**_BITS) for point in column]
        for (key, span), column in zip(ranges.items(), points, strict=True)
    }


def _sobol(keys: list[str], samples: int, seed: int) -> list[list[int]]:
    """Return Sobol points with a seeded digital shift, which keeps their even spread.

    SciPy's own scrambling would vary with its version.
    """
    from scipy.stats import qmc

    if len(keys) > qmc.Sobol.MAXDIM:
        raise InputError(f"sobol takes up to {qmc.Sobol.MAXDIM:,} ranges. Set sampler to random.")
    plain = qmc.Sobol(len(keys), scramble=False, bits=_BITS).random_base2(
        (samples - 1).bit_length()
    )
    columns = (plain[:samples] * 2**_BITS).astype("int64").T
    return [(c ^ _bits(seed, key, "shift")).tolist() for key, c in zip(keys, columns, strict=True)]


def _bits(*place: object) -> int:
    digest = hashlib.sha256("/".join(map(str, place)).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> (32 - _BITS)
