"""What files say that a field's numbers mean, and whether two files say the same."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hpctrain.base.errors import InputError, listing

_POWER = re.compile(r"(/?)\s*([^\W\d]+)(?:\^|\*\*)?([-+]?\d+)?[\s.*]*")
_SPELLINGS = {
    "m": "metre metres meter meters",
    "s": "sec second seconds",
    "kg": "kilogram kilograms",
    "K": "kelvin degk deg_k",
    "Pa": "pascal pascals",
    "hPa": "hectopascal mbar millibar millibars",
    "degC": "celsius degc deg_c degree_c degrees_c degree_celsius degrees_celsius",
    "angstrom": "angstrom angstroms ang å",
    "bohr": "bohr bohrs",
    "hartree": "hartree hartrees",
    "%": "percent",
    "1": "- dimensionless none unitless",
}
_SYMBOLS = {word: symbol for symbol, words in _SPELLINGS.items() for word in words.split()}
# Units that consist of these are understood, so that a difference is no matter of spelling.
# `ms` is not, since `ms-1` mostly stands for metres per second.
_STANDARD = re.compile(r"(?!ms)[GMkhcmn]?(m|s|g|K|Pa|eV)|deg[CF]|%|angstrom|bohr|hartree")
_SEVERAL_DIVISORS = re.compile(r"/\s*[^\s;]+[\s.*]+[^\W\d]")  # as in kg/m2 s


class FieldMetadata(NamedTuple):
    """What a file says that a field means. An empty part is unknown, and agrees with anything.

    Attributes:
        columns: The name of each place along a row's last axis.
        parts: The names of arrays of unknown widths that were joined to make a row.
        categories: What the codes 0, 1, 2, ... stand for.
        units: As the file spells them.
        axes: The name of each axis of a frame.
        directions: For each of those, + if its coordinates rise and - if they fall.
    """

    columns: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    units: str = ""
    axes: tuple[str, ...] = ()
    directions: tuple[str, ...] = ()


UNKNOWN = FieldMetadata()


class Agreement:
    """One field's meaning, which the first file decides and each further file must match.

    Attributes:
        contrast: The latest difference that no reordering removes.
        doubt: A warning of a difference that may lie only in the naming. Any other is refused.
    """

    def __init__(self, meaning: FieldMetadata = UNKNOWN, origin: str = "") -> None:
        self.meaning = meaning
        self.contrast: str | None = None
        self.doubt: str | None = None
        self._origins = dict.fromkeys(FieldMetadata._fields, origin)

    def match(self, theirs: FieldMetadata, origin: str) -> tuple[int, ...] | None:
        """Compare another file's meaning, and return where its columns are if their order differs.

        `origin` names the field and the file, for messages.
        """
        news = {k: v for k, v in theirs._asdict().items() if v and not getattr(self.meaning, k)}
        if theirs.categories[:-1][: len(self.meaning.categories)] == self.meaning.categories:
            news["categories"] = theirs.categories  # More of them leave the codes as they are.
        self.meaning = ours = self.meaning._replace(**news)
        self._origins |= dict.fromkeys(news, origin)
        if theirs.units:
            self._compare_units(theirs.units, origin)
        if theirs.categories != ours.categories[: len(theirs.categories)]:
            raise InputError(f"{self._contrast('categories', theirs, origin)} Make them the same.")
        if theirs.parts != ours.parts and sorted(theirs.parts) == sorted(ours.parts):
            raise InputError(f"{self._contrast('parts', theirs, origin)} Pack both in one order.")
        return self._places(theirs, origin) if theirs.columns not in ((), ours.columns) else None

    def _compare_units(self, units: str, origin: str) -> None:
        theirs, ours = _powers(units), _powers(self.meaning.units)
        are_ratios = theirs and ours and not any((theirs | ours).values())
        if theirs == ours if are_ratios else _remaining(theirs) == _remaining(ours):
            return
        contrast = self.contrast = (
            f"{origin} is in {units!r}, but {self._origins['units']} is in {self.meaning.units!r}."
        )
        is_clear = theirs and ours and not _SEVERAL_DIVISORS.search(f"{units};{self.meaning.units}")
        if is_clear and all(_STANDARD.fullmatch(symbol) for symbol in (*theirs, *ours)):
            raise InputError(f"{contrast} Convert one, or correct its attribute `units`.")
        self.doubt = f"{contrast} Unless these are the same, convert one: hpctrain does not."

    def _places(self, theirs: FieldMetadata, origin: str) -> tuple[int, ...] | None:
        ours = self.meaning
        for spell in (str, str.casefold):  # As in `pack`, letter case counts only if it must.
            wanted, given = (list(map(spell, side.columns)) for side in (ours, theirs))
            if wanted == given:
                return None
            places = {name: place for place, name in enumerate(given)}
            if len(places) == len(given) and sorted(given) == sorted(wanted):
                return tuple(places[name] for name in wanted)
        contrast = self._contrast("columns", theirs, origin)
        if len(given) != len(wanted) or not set(given).isdisjoint(wanted):
            raise InputError(f"{contrast} Give both the same columns, named alike.")
        # Such as y_train and y_test.
        self.doubt = f"{contrast} They are taken as the same, in this order."
        return None

    def _contrast(self, what: str, theirs: FieldMetadata, origin: str) -> str:
        given, wanted = getattr(theirs, what), getattr(self.meaning, what)
        self.contrast = (
            f"{origin} has the {what} {_telling(given, wanted)}, but {self._origins[what]} has "
            f"{_telling(wanted, given)}."
        )
        return self.contrast


def _telling(names: Sequence[str], others: Sequence[str]) -> str:
    """List the names with those first that `others` lacks, since the list may be cut short."""
    known = set(others)
    return listing(sorted(names, key=known.__contains__))


def _powers(units: str) -> dict[str, int]:
    """Return the power of each symbol, equal for `m/s` and `m s-1`. No unit is converted."""
    units = " ".join(units.split())
    powers: Counter[str] = Counter()
    is_product = not _POWER.sub("", units)
    for divides, name, power in _POWER.findall(units) if is_product else [("", units, "")]:
        powers[_SYMBOLS.get(name.lower(), name)] += int(power or 1) * (-1 if divides else 1)
    return {symbol: power for symbol, power in powers.items() if symbol != "1"}


def _remaining(powers: dict[str, int]) -> dict[str, int]:
    return {symbol: power for symbol, power in powers.items() if power}
