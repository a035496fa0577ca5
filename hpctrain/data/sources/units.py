"""Compares and converts units as files spell them, with pint."""

import re
from functools import cache, lru_cache
from typing import Any

import numpy as np

# Words of the CF conventions and of common files that pint lacks, or takes for something else.
_ALIASES = {
    r"deg(ree)?s?[_ ]?(k|kelvin)": "kelvin",
    r"deg(ree)?s?[_ ]?(c|celsius)": "degC",
    r"deg(ree)?s?[_ ]?(f|fahrenheit)": "degF",
    r"deg(ree)?s?[_ ]?(e|east|n|north)": "degree",
    r"(?-i:mb)": "mbar",
    r"ang|å": "angstrom",
    r"none|unitless": "1",
}
_NO_UNIT = ("-", "~", "(0 - 1)", "0-1")
_BARE_POWER = re.compile(r"(?<![\w.])([^\W\d]+)([-+]?\d+)")  # as in m2 s-1
_DOT_PRODUCT = re.compile(r"\.(?=[^\W\d])")  # as in m.s-1
_WHOLE_NUMBER = re.compile(r"(?<![\w.])(?<![\d.][eE][-+])\d+(?![\w.])")
_WORD = re.compile(r"(?<![\w.])[^\W\d]+")


def are_same_unit(first: str, second: str) -> bool:
    """Return whether two texts spell one unit. An unknown unit equals only its own text."""
    if first.split() == second.split():
        return True
    ours, theirs = _quantity(first), _quantity(second)
    if ours is None or theirs is None:
        return False
    ratios = {_ratio_of(first), _ratio_of(second)} - {None}
    probe = np.array([0.0, 1.0])
    found = in_units(probe, first, second)
    return len(ratios) < 2 and found is not None and np.allclose(found, probe, 1e-9, 1e-9)


def in_units(values: np.ndarray, own: str, wanted: str) -> np.ndarray | None:
    """Return the values in the `wanted` units, or None if they cannot be converted."""
    if own == wanted or not (own and wanted):
        return values
    ours, theirs = _quantity(own), _quantity(wanted)
    if ours is None or theirs is None or ours.dimensionality != theirs.dimensionality:
        return None
    scaled = _registry().Quantity(values.astype(float) * ours.magnitude, ours.units)
    try:
        return scaled.to(theirs.units).magnitude / theirs.magnitude
    except TypeError:  # a temperature against a difference of temperatures
        return None


@lru_cache(maxsize=256)
def _quantity(text: str) -> Any:
    """Return one of the unit as pint's quantity, or None if the text is not understood."""
    registry = _registry()
    try:
        return registry.Quantity(registry.parse_expression(_for_pint(text)))
    except Exception:  # pint's parser raises errors of many kinds
        return None


def _ratio_of(text: str) -> str | None:
    """Return what a ratio is one of, since kg/kg and mol/mol are different numbers."""
    words = _WORD.findall(_for_pint(text))
    if len(words) < 2 or not _quantity(text).dimensionless:
        return None
    return str(_quantity(words[0]).dimensionality)


def _for_pint(text: str) -> str:
    """Rewrite the notation of UDUNITS, which CF uses, in pint's."""
    if text.strip() in _NO_UNIT:
        return "1"
    for pattern, name in _ALIASES.items():
        text = re.sub(rf"\b({pattern})\b", name, text, flags=re.IGNORECASE)
    text = _BARE_POWER.sub(r"\1**\2", _DOT_PRODUCT.sub(" ", text))
    text = _WORD.sub(lambda word: word[0] if _is_symbol(word[0]) else word[0].lower(), text)
    return _WHOLE_NUMBER.sub(r"\g<0>.0", text)  # Powers of integers could take for ever.


def _is_symbol(word: str) -> bool:
    """Return whether the word's letter case counts, as it does not in `Metres` or `KELVIN`."""
    return len(word) < 4 or word in _registry()


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()
