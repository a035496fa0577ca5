"""Flags for files that hold fields on a coarse grid and on a fine one."""

import math
import shlex
from collections.abc import Sequence

from hpctrain.inspection.arrays import Described

# Staggered grids differ by one point, and two resolutions by at least this factor.
_LEAST_RATIO = 1.5


def downscaling_notes(arrays: Sequence[Described]) -> list[str]:
    """Return a note with the flags that map the coarsest grid to the finest, if there are two."""
    timed = [array for array in arrays if array.outer and array.grid]
    if not timed:
        return []
    fine = max(timed, key=lambda array: math.prod(array.sides))
    timed = [a for a in timed if a.outer == fine.outer and _from_end(a) == _from_end(fine)]
    coarse = min(timed, key=lambda array: math.prod(array.sides))
    pairs = zip(coarse.sides, fine.sides, strict=True)
    if fine.outer != (None, 0) or any(n < max(_LEAST_RATIO * m, m + 2) for m, n in pairs):
        return []
    inputs, targets = ([a for a in timed if a.sides == one.sides] for one in (coarse, fine))
    flags = [
        *("--inputs", *(array.path for array in inputs)),
        *("--targets", *(array.path for array in targets)),
        *("--grid_axes", *map(str, _from_end(fine))),
    ]
    return [
        f"The fields lie on two grids. To downscale, give fit {shlex.join(flags)}, and a --model "
        f"that maps {_channels(inputs)} to {_channels(targets)}."
    ]


def _from_end(array: Described) -> list[int]:
    return [number - len(array.frame_axes) for number in array.grid]


def _channels(arrays: Sequence[Described]) -> str:
    sides = arrays[0].sides
    count = sum(math.prod(array.shape[1:]) for array in arrays) // math.prod(sides)
    return f"{count} channel(s) on a grid of {' x '.join(map(str, sides))}"
