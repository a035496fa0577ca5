"""Where a model on a grid can say nothing: after an empty frame, and where it was never trained."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpctrain.grids.placement import Placement
from hpctrain.models.field_layout import Fields


class Origins(NamedTuple):
    """The inputs from which each target is predicted. The attributes are stored.

    Attributes:
        fed: For each target, the input that is the same field at earlier times, or None.
        main: The inputs that stand in for a target without one.
        framed: The fields, counted through inputs and then targets, whose rows have frames.
    """

    fed: Sequence[int | None]
    main: Sequence[int]
    framed: Sequence[int]

    def of(self, target: int) -> Sequence[int]:
        own = self.fed[target]
        return self.main if own is None else [own]

    def empty_rows(self, inputs: Fields, target: int) -> Tensor | None:
        """Return for each row whether in some frame the target's origins have no value at all."""
        empty = [self._by_frame(inputs, index).isnan().all(2) for index in self.of(target)]
        return reduce(torch.logical_and, empty).any(1) if empty else None

    def unusable_rows(self, inputs: Fields) -> list[Tensor | None]:
        """Return `empty_rows` of each target, or None where there are none."""
        found: list[Tensor | None] = []
        for target in range(len(self.fed)):
            # One value of each frame mostly shows that none is empty.
            firsts = (self._by_frame(inputs, index)[:, :, 0] for index in self.of(target))
            empty = None
            if all(values.isnan().any() for values in firsts):
                empty = self.empty_rows(inputs, target)
            found.append(empty if empty is not None and empty.any() else None)
        return found

    def _by_frame(self, inputs: Fields, index: int) -> Tensor:
        values = inputs[index]
        return values.flatten(2) if index in self.framed else values.flatten(1).unsqueeze(1)


class Gaps(nn.Module):
    """Marks the outputs that mean nothing as missing.

    On the grid of training, those are the places that no loss has shaped. On another grid, they
    are the places that are missing in the inputs. No branch depends on a batch, so an export
    behaves in the same way.

    Args:
        sides: The sides of the grid in training, or zeros if they varied.
        unknown: For each input and then each target, the places of a frame that had no value or
            no weight in all of training, with axes of length 1 for rows and frames. None stands
            for no such place.
        is_elsewhere: Whether coordinates have shown that the data lies on another grid.
    """

    def __init__(
        self,
        origins: Sequence[Any],
        sides: Sequence[int] = (),
        unknown: Sequence[Tensor | None] = (),
        is_elsewhere: bool = False,
    ) -> None:
        super().__init__()
        self.origins, self.sides, self._fields = Origins(*origins), list(sides), len(unknown)
        self._is_elsewhere = is_elsewhere
        for place, mask in enumerate(unknown):
            self.register_buffer(f"unknown_{place}", mask)

    def describe(self) -> dict[str, Any]:
        unknown = map(self._unknown, range(self._fields))
        return {
            "origins": tuple(self.origins),
            "sides": self.sides,
            "unknown": [None if mask is None else mask.cpu() for mask in unknown],
        }

    def marked(
        self, outputs: Fields, inputs: Fields, placed: Sequence[Placement], grid: Sequence[int]
    ) -> Fields:
        """Return the outputs with NaN where they mean nothing. `placed` has inputs and targets."""
        points = [torch.arange(side, device=outputs[0].device) for side in grid]
        gaps = [self._gaps_in(values, index) for index, values in enumerate(inputs)]
        unknown = [self._unknown_on(points, place, one) for place, one in enumerate(placed)]
        is_same = self._is_grid_of_training(points, gaps, unknown)
        marked = []
        for target, values in enumerate(outputs):
            place, per_row = len(inputs) + target, (-1, *[1] * (values.ndim - 1))
            missing = ~is_same.reshape(per_row) & self._by_inputs(target, gaps, placed, grid)
            if (unshaped := unknown[place]) is not None:
                missing = missing | (is_same.reshape(per_row) & unshaped)
            if (empty := self.origins.empty_rows(inputs, target)) is not None:
                missing = missing | empty.reshape(per_row)
            marked.append(values.masked_fill(missing, torch.nan))
        return tuple(marked)

    def _unknown(self, place: int) -> Tensor | None:
        return getattr(self, f"unknown_{place}", None)

    def _gaps_in(self, values: Tensor, index: int) -> Tensor:
        """Return the places of an input that are missing in all its frames."""
        missing = values.isnan()
        return missing.all(1, keepdim=True) if index in self.origins.framed else missing

    def _unknown_on(self, points: list[Tensor], place: int, field: Placement) -> Tensor | None:
        """Return a field's stored mask, cut or extended to the present grid so that shapes fit."""
        if (mask := self._unknown(place)) is None:
            return None
        spanned = [number for number, axis in enumerate(field.grid) if axis is not None]
        for number, axis in zip(spanned, field.grid_axes, strict=True):
            mask = mask.index_select(axis, points[number].clamp(max=self.sides[number] - 1))
        return mask

    def _is_grid_of_training(
        self, points: list[Tensor], gaps: list[Tensor], unknown: list[Tensor | None]
    ) -> Tensor:
        """Return for each row whether it has the size of training, and no other coast."""
        sizes = (along[-1:] == side - 1 for along, side in zip(points, self.sides, strict=True))
        is_same = reduce(torch.logical_and, sizes)
        if self._is_elsewhere:
            return torch.zeros_like(is_same)
        for now, then in zip(gaps, unknown, strict=False):
            if then is not None:
                has_moved = (then & ~now).flatten(1).any(1) & (now & ~then).flatten(1).any(1)
                is_same = is_same & ~has_moved
        return is_same

    def _by_inputs(
        self, target: int, gaps: list[Tensor], placed: Sequence[Placement], grid: Sequence[int]
    ) -> Tensor:
        """Return the places of a target that the gaps of the inputs show to be missing."""
        own, field = self.origins.fed[target], placed[len(gaps) + target]
        if own is not None:
            return gaps[own]
        on_grid = [placed[n].to_channels(one).all(1, keepdim=True) for n, one in enumerate(gaps)]
        main = [on_grid[index] for index in self.origins.main]
        missing = reduce(torch.logical_and, main) if main else torch.zeros_like(on_grid[0])
        if self._unknown(len(gaps) + target) is not None:  # Inputs that had land show it now.
            for index, one in enumerate(on_grid):
                if self._unknown(index) is not None:
                    missing = missing | one
        return field.from_channels(missing.expand(-1, field.channels, *grid))


class KnownPlaces(NamedTuple):
    """The places of a field that have had a value with weight, or None if its shape has varied."""

    mask: Tensor | None

    def joined(self, other: "KnownPlaces") -> "KnownPlaces":
        if self.mask is None or other.mask is None or self.mask.shape != other.mask.shape:
            return KnownPlaces(None)
        return KnownPlaces(self.mask | other.mask)
