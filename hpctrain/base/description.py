"""The description of an output's arrays, which is the same for every format that can hold it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Variable(NamedTuple):
    """The description of one array of an output.

    Attributes:
        dimensions: The name of each axis. Plain HDF5 has none.
        values: The values of a coordinate. Other variables are filled piece by piece.
        piece: The shape of one row of such a piece, if it is smaller than a whole row.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    dimensions: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = {}
    values: np.ndarray | None = None
    piece: tuple[int, ...] | None = None

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OUT"


class OutputArray(NamedTuple):
    """One array that the model fills, or the ids.

    Attributes:
        bare: The array's shape and type.
        target: The number of the target that it predicts, if that is known.
        is_deviation: Whether it holds the spread of an ensemble.
    """

    name: str
    bare: Variable
    target: int | None = None
    is_deviation: bool = False


class OutputDescription:
    """Describes bare arrays, as plain HDF5 holds them. A subclass adds what CF asks for."""

    @property
    def attributes(self) -> Mapping[str, str]:
        """The attributes of the whole output."""
        return {}

    def names_for(self, names: Sequence[str]) -> list[str]:
        """Return the names under which targets or named outputs are written."""
        return list(names)

    def variables(self, arrays: Sequence[OutputArray]) -> dict[str, Variable]:
        """Return the arrays' variables, after those coordinates that no earlier call gave."""
        return {array.name: array.bare for array in arrays}
