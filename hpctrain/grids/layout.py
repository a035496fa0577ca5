"""How fields become what a model takes, and its output fields again: channels and residuals."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError


class Placement(NamedTuple):
    """One field among the channels.

    Attributes:
        steps: Of a row, or 0 if it has no axis for them.
        shape: Of one step, in training.
        grid: For each axis of the grid, that axis of a step, or None if it is spread over that.
    """

    name: str
    steps: int
    shape: tuple[int, ...]
    grid: tuple[int | None, ...]

    @property
    def grid_axes(self) -> list[int]:
        """Those of a batch."""
        return [1 + bool(self.steps) + axis for axis in self.grid if axis is not None]

    @property
    def row_shape(self) -> list[int | None]:
        """With None for the sides of the grid, which may have any length."""
        sides = (None if axis in self.grid else side for axis, side in enumerate(self.shape))
        return [*[self.steps] * bool(self.steps), *sides]

    @property
    def channel_shape(self) -> list[int]:
        return [side for side in self.row_shape if side is not None]

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    def to_channels(self, values: Tensor) -> Tensor:
        """With a length of 1 along the axes of the grid that the field lacks."""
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
        others = (axis for axis in range(1 + len(self.row_shape)) if axis not in self.grid_axes)
        return [*others, *self.grid_axes]


class Layout(nn.Module):
    """Without placements, fields reach the model as they are.

    Attributes:
        bases: For each target, the input to whose last step the model's output is added, or None.
        is_pointwise: Whether the model takes each grid point as a row.
        with_gaps: The inputs that had missing values in training.
    """

    def __init__(
        self,
        inputs: Sequence[Sequence[Any]] = (),
        targets: Sequence[Sequence[Any]] = (),
        bases: Sequence[int | None] = (),
        is_pointwise: bool = False,
        means: Sequence[Tensor] = (),
        with_gaps: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.inputs = [Placement(*placement) for placement in inputs]
        self.targets = [Placement(*placement) for placement in targets]
        self.bases, self.is_pointwise, self.with_gaps = list(bases), is_pointwise, list(with_gaps)
        for number, mean in enumerate(means):
            self.register_buffer(f"mean_{number}", mean)

    def describe(self) -> dict[str, Any]:
        """The arguments that make it again, as plain values and tensors."""
        return {
            "inputs": list(map(tuple, self.inputs)),
            "targets": list(map(tuple, self.targets)),
            "bases": self.bases,
            "is_pointwise": self.is_pointwise,
            "means": [mean.cpu() for mean in self.buffers()],
            "with_gaps": self.with_gaps,
        }

    @property
    def grid(self) -> list[int]:
        """Its sides in training."""
        first = self.targets[0]
        return [first.shape[axis] for axis in first.grid if axis is not None]

    def filled(self, values: Tensor, index: int) -> Tensor:
        """That input, with its mean wherever it is missing."""
        mean = getattr(self, f"mean_{index}", None)
        if mean is None or not values.is_floating_point():
            return values
        return torch.where(values.isnan(), mean.to(values.dtype), values)

    def joined(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """[rows, channels, *grid], or for a pointwise model [points, channels]."""
        grid = self._grid_of(inputs)
        parts = (one.to_channels(v).to(dtype) for one, v in zip(self.inputs, inputs, strict=True))
        joined = torch.cat([part.expand(-1, -1, *grid) for part in parts], 1)
        return joined.movedim(1, -1).flatten(0, -2) if self.is_pointwise else joined

    def parted(self, output: object, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The model's output for these inputs, as one tensor for each target."""
        grid, channels = self._grid_of(inputs), [target.channels for target in self.targets]
        if self.is_pointwise and isinstance(output, Tensor):
            output = output.reshape(-1, *grid, sum(channels)).movedim(-1, 1)
        if not isinstance(output, Tensor) or list(output.shape[1:]) != [sum(channels), *grid]:
            found = (
                ["rows", *output.shape[1:]]
                if isinstance(output, Tensor)
                else [type(output).__name__]
            )
            raise InputError(
                "With grid_axes, the model must give one tensor of "
                f"{_shape(['rows', sum(channels), *grid])}, and it gives {_shape(found)}. The "
                f"channels are {channels_in_words(self.targets)}."
            )
        parts = zip(self.targets, output.split(channels, 1), strict=True)
        return tuple(target.from_channels(values) for target, values in parts)

    def _grid_of(self, inputs: Sequence[Tensor]) -> list[int]:
        sides = self.grid
        for one, values in zip(self.inputs, inputs, strict=True):
            places = [place for place, axis in enumerate(one.grid) if axis is not None]
            for place, axis in zip(places, one.grid_axes, strict=True):
                sides[place] = values.shape[axis]
        return sides


def require_placeable(verb: str, placements: Sequence[Placement], members: Sequence[Any]) -> None:
    """The fields must be as in training, apart from the size of the grid that they share."""
    if len(members) != len(placements):
        raise InputError(
            f"The model {verb} {len(placements)} field(s), and the data has {len(members)}."
        )
    sides: dict[int, int] = {}
    for one, values in zip(placements, members, strict=True):
        wanted, found = one.row_shape, list(getattr(values, "shape", ())[1:])
        for place, axis in enumerate(one.grid):
            if axis is not None and len(found) == len(wanted):
                at = bool(one.steps) + axis
                wanted[at] = sides.setdefault(place, found[at])
        if found != wanted:
            shape = _shape(["any" if side is None else side for side in wanted])
            raise InputError(
                f"The model {verb} rows of {one.name!r} of shape {shape}, and the data has {found}."
            )


def channels_in_words(placements: Sequence[Placement]) -> str:
    return ", ".join(f"{placement.channels} of {placement.name}" for placement in placements)


def _shape(sides: Sequence[object]) -> str:
    return f"[{', '.join(map(str, sides))}]"
