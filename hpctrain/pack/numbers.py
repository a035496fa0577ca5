"""Numbers as people, spreadsheets and Fortran write them."""

import math
import re
from collections.abc import Iterable

EITHER_MARK_ADVICE = "may have a decimal or a thousands mark. Give --decimal . or --decimal ,"
_MISSING = frozenset(["", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "none", "null"])
_BOOLEANS = {"true": 1.0, "false": 0.0}
_GAPS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
# Wider than what is read, so that a column of 12% or $5 is refused and not taken for text.
_NUMBER_LIKE = re.compile(
    rf"[-+\N{{MINUS SIGN}}(]?[$€£]?\s?-?(?:(?:\d+|[1-9]\d{{0,2}}(?:[.,{_GAPS}]\d{{3}})+)"
    rf"(?:\.\d*|,\d+)?|[.,]\d+)(?:[ed][-+]?\d+)?\s?[%$€£)-]?|[-+]?\d*\.\d+[-+]\d{{3}}"
    r"|[-+]?inf(?:inity)?|true|false",
    re.IGNORECASE,
)
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_EXPONENT_WITHOUT_LETTER = re.compile(r"([-+]?\d*\.\d+)([-+]\d{3})")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}{_GAPS}])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    return _NUMBER_LIKE.fullmatch(cell.strip()) is not None


def is_text(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


def fits_either_mark(cell: str) -> bool:
    """Whether this is 1,234 or 1.234: about one, or about a thousand."""
    return _EITHER_MARK.fullmatch(cell.strip()) is not None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that most of these numbers prove, if any does."""
    votes = {".": 0, ",": 0}
    for cell in cells:
        last = max(votes, key=cell.rfind)
        if cell.count(last) == 1 and not fits_either_mark(cell):
            votes[last] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def read_number(cell: str, mark: str, mark_is_certain: bool) -> float:
    """The cell's value, NaN if it is missing, or a ValueError that says what is wrong."""
    other = "," if mark == "." else "."
    if other not in cell:
        try:
            return float(cell.replace(mark, "."))
        except ValueError:
            pass
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _MISSING:
        return math.nan
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if (grouped := _GROUPED[mark].fullmatch(text)) and (
        mark_is_certain or not fits_either_mark(text)
    ):
        text = text.replace(grouped[1], "")
    if other in text and is_number(text):
        if mark_is_certain or not fits_either_mark(text):
            raise ValueError(
                f"does not have the decimal mark {mark!r}. Correct it, or give --decimal {other}"
            )
        raise ValueError(EITHER_MARK_ADVICE)
    text = text.replace(mark, ".").replace("d", "e")
    try:
        return float(_EXPONENT_WITHOUT_LETTER.sub(r"\1e\2", text))
    except ValueError:
        raise ValueError("is not a plain number. Correct it, or leave its column out.") from None
