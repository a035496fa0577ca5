"""Where a field on a grid lies among the channels of one tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Placement(NamedTuple):
    """Where one field lies among the channels. The order of the attributes is stored.

    Attributes:
        steps: The number of frames in a row, or 0 if a row has no axis for frames.
        shape: The shape of one frame in training.
        grid: For each axis of the grid, the axis of a frame that runs along it. None means that
            the field lacks that axis, and is repeated along it.
        grid_number: Which of the model's grids that is. The targets lie on number 0.
    """

    name: str
    steps: int
    shape: tuple[int, ...]
    grid: tuple[int | None, ...]
    grid_number: int = 0

    @property
    def spanned(self) -> list[int]:
        """The numbers of the grid's axes that the field has."""
        return [number for number, axis in enumerate(self.grid) if axis is not None]

    @property
    def grid_axes(self) -> list[int]:
        """The axes of a batch that run along the grid."""
        return [1 + bool(self.steps) + axis for axis in self.grid if axis is not None]

    @property
    def pattern(self) -> list[int | str]:
        """The shape of a row, with a word for each side of the grid, which may have any length."""
        sides: list[int | str] = [
            f"side {self.grid.index(axis)} of {self.grid_number}" if axis in self.grid else side
            for axis, side in enumerate(self.shape)
        ]
        return [self.steps, *sides] if self.steps else sides

    @property
    def channel_shape(self) -> list[int]:
        return [side for side in self.pattern if not isinstance(side, str)]

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    def to_channels(self, values: Tensor) -> Tensor:
        """Return [rows, channels, *grid], of length 1 along the axes that the field lacks."""
        others = len(self.channel_shape)
        values = values.permute(self._order)
        values = values.flatten(1, others) if others else values.unsqueeze(1)
        for place, axis in enumerate(self.grid):
            if axis is None:
                values = values.unsqueeze(2 + place)
        return values

    def from_channels(self, values: Tensor) -> Tensor:
        values = values.reshape(values.shape[0], *self.channel_shape, *values.shape[2:])
        return values.permute(sorted(range(values.ndim), key=self._order.__getitem__))

    @property
    def _order(self) -> list[int]:
        others = (axis for axis in range(1 + len(self.pattern)) if axis not in self.grid_axes)
        return [*others, *self.grid_axes]


Grids = list[list[int]]  # the sides of each grid, by its number


def trained_grids(placed: Sequence[Placement]) -> Grids:
    """Return the sides that the grids of these fields had in training."""
    grids = [[0] * len(placed[0].grid) for _ in range(1 + max(one.grid_number for one in placed))]
    for one in placed:
        for number, axis in enumerate(one.grid):
            if axis is not None:
                grids[one.grid_number][number] = one.shape[axis]
    return grids


def resized(grids: Grids, placed: Sequence[Placement], batches: Sequence[Tensor]) -> Grids:
    """Return the grids with the sides that these batches have."""
    grids = [list(sides) for sides in grids]
    for one, values in zip(placed, batches, strict=True):
        for number, axis in zip(one.spanned, one.grid_axes, strict=True):
            grids[one.grid_number][number] = values.shape[axis]
    return grids
