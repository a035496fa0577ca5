"""The description of an output's arrays, which is the same for every format that can hold it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

# What an array holds of an output: its value or an ensemble's mean, the spread, or every member.
Kind = Literal["prediction", "deviation", "members"]
_LONGEST_NAME = 200  # in bytes, with room for an ending within netCDF's 256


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
        kind: What it holds of the output. Members lie along the axis that follows the rows.
        label: The name that the model gave the output, if any.
    """

    name: str
    bare: Variable
    target: int | None = None
    kind: Kind = "prediction"
    label: str = ""


class OutputDescription:
    """Describes bare arrays, as plain HDF5 holds them. A subclass adds what CF asks for."""

    @property
    def attributes(self) -> Mapping[str, str]:
        """The attributes of the whole output."""
        return {}

    def names_for(self, names: Sequence[str]) -> list[str]:
        """Return the names under which targets or named outputs are written."""
        printable = ("".join(c if c.isprintable() else "_" for c in name) for name in names)
        return [name.encode()[:_LONGEST_NAME].decode(errors="ignore") for name in printable]

    def variables(self, arrays: Sequence[OutputArray]) -> dict[str, Variable]:
        """Return the arrays' variables, after those coordinates that no earlier call gave."""
        return {array.name: array.bare for array in arrays}
