"""One structure as a file gives it."""

from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError

MOST_ATOMS = 10_000_000


class ParsedStructure(NamedTuple):
    """One structure's fields, which are arrays, numbers or text.

    `place` says where the structure starts in its file, for messages.
    """

    place: str
    per_atom: dict[str, np.ndarray]
    whole: dict[str, object]


def place_in(path: object, number: int, line: int | None = None) -> str:
    return f"{path}, structure {number}" + (f", line {line}" if line else "")


def require_sound(frame: ParsedStructure) -> None:
    """Refuse a structure without atoms, with NaN in its geometry, or with a flat cell."""
    if not len(frame.per_atom["numbers"]):
        raise InputError(f"{frame.place}: it has no atoms.")
    cell, pbc = np.asarray(frame.whole["cell"]), np.asarray(frame.whole["pbc"])
    for name, values in (("positions", frame.per_atom["positions"]), ("cell", cell)):
        if not np.isfinite(values).all():
            raise InputError(f"{frame.place}: there is NaN or infinity in its {name}.")
    if pbc.any() and np.linalg.matrix_rank(cell[pbc]) < pbc.sum():
        raise InputError(f"{frame.place}: it is periodic, and its cell is flat or missing.")
