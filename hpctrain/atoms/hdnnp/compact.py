"""n2p2's compact symmetry functions, types 20 to 25.

They have a window where the others have a Gaussian, a cutoff function or a power of the cosine.
Types 20, 21 and 22 are radial, narrow and wide. Types 23 to 25 are the same over all elements,
with each neighbour weighted by its atomic number.
"""

import math
from typing import NamedTuple

import numpy as np

from hpctrain.atoms.hdnnp.cutoffs import faded
from hpctrain.base.errors import listing
from hpctrain.base.keyword_file import Line

# How many elements of neighbours each type's line names.
NAMED_NEIGHBOURS = {20: 1, 21: 2, 22: 2, 23: 0, 24: 0, 25: 0}
COMPACT_RADIAL, COMPACT_NARROW = (20, 23), (21, 24)

_CUTOFF_TYPES = {"e": 4, "p1": 5, "p2": 6, "p3": 7, "p4": 8}  # of a window's flanks
_SUBTYPES = [*_CUTOFF_TYPES, "p1a", "p2a", "p3a", "p4a"]  # An "a" narrows the radial window's peak.


class CompactFunction(NamedTuple):
    """A compact function. Its fields come in the order by which n2p2 sorts them."""

    kind: int
    subtype: str
    neighbours: tuple[int, ...]
    cutoff: float
    start: float  # of the radial window, which ends at the cutoff
    angles: tuple[float, ...]  # the ends of the angular window, in degrees

    @property
    def parameters(self) -> tuple[object, ...]:
        """The words of its line in input.nn that follow the elements."""
        return self.start, self.cutoff, *self.angles, self.subtype

    def of_distance(self, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the radial factor and its slope."""
        return _window(self.subtype, self.start, self.cutoff, r)

    def of_cosine(self, cosine: np.ndarray) -> np.ndarray:
        """Return the angular factor, stacked on its slope by the cosine.

        n2p2 skips an angle whose cosine rounds to 1 or -1, and so may jump there. This does not.
        """
        left, right = map(math.radians, self.angles)
        angle = np.arccos(cosine)
        value, slope = _window(self.subtype.removesuffix("a"), left, right, angle)
        return np.stack([value, -slope / np.maximum(np.sin(angle), 1e-9)])


def compact_function(line: Line, kind: int, neighbours: tuple[int, ...]) -> CompactFunction:
    """Read the parameters, which follow the centre's element, the type and the neighbours."""
    first, count = 2 + len(neighbours), 2 if kind in COMPACT_RADIAL else 4
    if len(line.words) != first + count + 1:
        angular = "" if kind in COMPACT_RADIAL else ", the left and the right angle,"
        raise line.refusal(f"Type {kind} takes rl, rc{angular} and a subtype.")
    start, cutoff, *angles = (line.number(first + index) for index in range(count))
    if line.words[-1] not in _SUBTYPES:
        raise line.refusal(f"The subtypes are {listing(_SUBTYPES, len(_SUBTYPES))}.")
    if cutoff <= max(start, 0):
        raise line.refusal("It needs rc above rl and above 0.")
    if angles and not _is_smooth(*angles):
        raise line.refusal(
            "The angles must rise by up to 360 degrees, and lie from 0 to 180 or be centred on one "
            "of those."
        )
    return CompactFunction(kind, line.words[-1], neighbours, cutoff, start, tuple(angles))


def _is_smooth(left: float, right: float) -> bool:
    """Return whether an angular window has no slope where three atoms lie in a line."""
    is_centred = (left >= 0 or left + right == 0) and (right <= 180 or left + right == 360)
    return is_centred and 0 < right - left <= 360


def _window(
    subtype: str, left: float, right: float, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a function that is 1 midway between two ends and 0 outside them, and its slope."""
    half = (right - left) / 2
    offset = (x - (left + right) / 2) / half
    away = np.abs(offset)
    is_inside, rate = away < 1, np.sign(offset) / half
    if subtype.endswith("a"):
        away, rate = away * (2 - away), rate * 2 * (1 - away)
    value, slope = faded(_CUTOFF_TYPES[subtype.removesuffix("a")], 0, 1, away)
    return value * is_inside, slope * rate * is_inside
