"""The one comparison of the shapes that were found with the shapes that are expected."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# A number is a fixed size. A word is a free size, which must be the same wherever that word
# occurs. None in place of the whole pattern allows any shape.
Pattern = Sequence[int | str] | None


class Misfit(NamedTuple):
    """A shape that does not fit its pattern.

    Attributes:
        position: Which of the shapes it is.
        expected: The pattern, with the free sizes that are known filled in and "any" for the rest.
        found: The shape.
    """

    position: int
    expected: list[int | str]
    found: list[int]


def first_misfit(patterns: Iterable[Pattern], shapes: Iterable[Sequence[int]]) -> Misfit | None:
    """Return the first shape that does not fit its pattern. The caller compares their numbers."""
    free: dict[str, int] = {}
    for position, (pattern, shape) in enumerate(zip(patterns, shapes, strict=False)):
        if pattern is None:
            continue
        expected: list[int | str]
        if len(pattern) == len(shape):
            pairs = zip(pattern, shape, strict=True)
            expected = [free.setdefault(p, size) if isinstance(p, str) else p for p, size in pairs]
        else:
            expected = ["any" if isinstance(size, str) else size for size in pattern]
        if expected != list(shape):
            return Misfit(position, expected, list(shape))
    return None


def row_shapes(members: Iterable[object]) -> list[list[int]]:
    """Return the shape of one row of each member of a batch. It is empty for what is no array."""
    return [list(getattr(values, "shape", ())[1:]) for values in members]
