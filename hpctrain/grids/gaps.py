"""Where a model on a grid can say nothing: after an empty frame, and where it was never trained."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpctrain.grids.placement import Grids, Placement
from hpctrain.models.field_layout import Fields

# A component that is empty in a larger share of the training frames is so by nature, as sunlight
# is at night, and the model learns what that means.
_RARELY = 0.25
_SAMPLES_PER_SIDE = 4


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

    At the points of training, those are the places that no loss has shaped. At other points, they
    are the places that are missing in the inputs. No branch depends on a batch, so an export
    behaves in the same way.

    Args:
        sides: The sides of the targets' grid in training, or zeros if they varied.
        unknown: For each input and then each target, the places of a frame that had no value or
            no weight in all of training, with axes of length 1 for rows and frames. None stands
            for no such place.
        needed: For each input, the components without which there is no prediction, in the shape
            of a frame whose sides on the grid are 1.
        other_sides: The same as `sides` for each further grid.
        trained_points: For each grid, if coordinates tell, each point's index along each axis of
            that grid in training, as [axes, *grid]. It is -1 where training had no such point.
    """

    def __init__(
        self,
        origins: Sequence[Any],
        sides: Sequence[int] = (),
        unknown: Sequence[Tensor | None] = (),
        needed: Sequence[Tensor] = (),
        other_sides: Sequence[Sequence[int]] = (),
        trained_points: Sequence[Tensor | None] = (),
    ) -> None:
        super().__init__()
        self.origins, self.grids = Origins(*origins), [list(one) for one in (sides, *other_sides)]
        self._fields, self._needing = len(unknown), len(needed)
        for number, points in enumerate(trained_points):
            self.register_buffer(f"points_{number}", points, persistent=False)
        for index, components in enumerate(needed):
            self.register_buffer(f"needed_{index}", components)
        for place, mask in enumerate(unknown):
            self.register_buffer(f"unknown_{place}", mask)

    def describe(self) -> dict[str, Any]:
        unknown = map(self._unknown, range(self._fields))
        return {
            "origins": tuple(self.origins),
            "sides": self.grids[0],
            "other_sides": self.grids[1:],
            "unknown": [None if mask is None else mask.cpu() for mask in unknown],
            "needed": [self._needed(index).cpu() for index in range(self._needing)],
        }

    def marked(
        self, outputs: Fields, inputs: Fields, placed: Sequence[Placement], grids: Grids
    ) -> Fields:
        """Return the outputs with NaN where they mean nothing. `placed` has inputs and targets."""
        gaps, unknown, is_same = self._compared_to_training(inputs, placed, grids)
        lacking = self._lacking(inputs, placed, unknown, is_same)
        marked = []
        for target, values in enumerate(outputs):
            place, per_row = len(inputs) + target, (-1, *[1] * (values.ndim - 1))
            is_trained = _as_field(is_same, placed[place])
            missing = ~is_trained & self._by_inputs(target, gaps, placed, grids[0])
            missing = missing | lacking.reshape(per_row)
            if (unshaped := unknown[place]) is not None:
                missing = missing | (is_trained & unshaped)
            if (empty := self.origins.empty_rows(inputs, target)) is not None:
                missing = missing | empty.reshape(per_row)
            marked.append(values.masked_fill(missing, torch.nan))
        return tuple(marked)

    def lacking_rows(self, inputs: Fields, placed: Sequence[Placement], grids: Grids) -> Tensor:
        """Return for each row whether a needed component of an input has an empty frame."""
        _, unknown, is_same = self._compared_to_training(inputs, placed, grids)
        return self._lacking(inputs, placed, unknown, is_same)

    def may_lack(self, inputs: Fields, placed: Sequence[Placement]) -> bool:
        """Return False if a few points show that `lacking_rows` would find none. This is quick."""
        for index, (values, field) in enumerate(zip(inputs[: self._needing], placed, strict=False)):
            steps = [slice(None)] * values.ndim
            for axis in _axes_on_grid(values, field):
                steps[axis] = slice(None, None, max(1, values.shape[axis] // _SAMPLES_PER_SIDE))
            missing = values[tuple(steps)].isnan()
            if missing.any() and (all_over_grid(missing, field).cpu() & self._needed(index)).any():
                return True
        return False

    def _lacking(
        self,
        inputs: Fields,
        placed: Sequence[Placement],
        unknown: list[Tensor | None],
        is_same: list[Tensor],
    ) -> Tensor:
        lacking = torch.zeros(1, dtype=torch.bool, device=inputs[0].device)
        for index, (values, field) in enumerate(zip(inputs[: self._needing], placed, strict=False)):
            empty = all_over_grid(values.isnan(), field) & self._needed(index)
            if (land := unknown[index]) is not None:  # A patch or a region may be all land.
                empty = empty & ~all_over_grid(land | ~_as_field(is_same, field), field)
            lacking = lacking | empty.unsqueeze(-1).flatten(1).any(1)
        return lacking

    def _compared_to_training(
        self, inputs: Fields, placed: Sequence[Placement], grids: Grids
    ) -> tuple[list[Tensor], list[Tensor | None], list[Tensor]]:
        """Return the gaps of the inputs, the masks of training, and where those masks hold.

        The last is [rows, *grid] for each grid, where any side may be 1. No mask holds for another
        coast.
        """
        points = [[torch.arange(side, device=inputs[0].device) for side in one] for one in grids]
        gaps = [self._gaps_in(values, index) for index, values in enumerate(inputs)]
        unknown = [self._unknown_on(points[f.grid_number], n, f) for n, f in enumerate(placed)]
        is_known = self._known_points(points, placed[: len(inputs)])
        is_same, per_row = is_known, (-1, *[1] * len(grids[0]))
        for now, then, field in zip(gaps, unknown, placed, strict=False):
            if then is not None:
                moved = (now ^ then) & _as_field(is_known, field)
                has_moved = (moved & then).flatten(1).any(1) & (moved & now).flatten(1).any(1)
                is_same = [one & ~has_moved.reshape(per_row) for one in is_same]
        return gaps, unknown, is_same

    def _known_points(
        self, points: list[list[Tensor]], inputs: Sequence[Placement]
    ) -> list[Tensor]:
        """Return [1, *grid] for each grid: whether training had a point, by coordinates or size."""
        known, is_whole = [], []
        for number, (along, sides) in enumerate(zip(points, self.grids, strict=True)):
            sizes = (at[-1:] == side - 1 for at, side in zip(along, sides, strict=True))
            has_size = reduce(torch.logical_and, sizes).reshape([1] * (1 + len(sides)))
            trained = self._trained_points(number)
            known.append(has_size if trained is None else (trained >= 0).all(0, keepdim=True))
            is_whole.append(has_size if trained is None else has_size & known[-1].all())
        if all(one.grid_number for one in inputs):  # Only the other grids show where targets lie.
            known[0] = reduce(torch.logical_and, is_whole)
        return known

    def _trained_points(self, grid_number: int) -> Tensor | None:
        return getattr(self, f"points_{grid_number}", None)

    def _needed(self, index: int) -> Tensor:
        return self.get_buffer(f"needed_{index}")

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
        spanned, sides = field.spanned, self.grids[field.grid_number]
        if (trained := self._trained_points(field.grid_number)) is not None and spanned:
            along = trained[spanned][:, *_first_of_lacking_axes(field)].clamp(min=0)
            last = list(range(mask.ndim - len(spanned), mask.ndim))
            return mask.movedim(field.grid_axes, last)[..., *along].movedim(last, field.grid_axes)
        for number, axis in zip(spanned, field.grid_axes, strict=True):
            mask = mask.index_select(axis, points[number].clamp(max=sides[number] - 1))
        return mask

    def _by_inputs(
        self, target: int, gaps: list[Tensor], placed: Sequence[Placement], grid: Sequence[int]
    ) -> Tensor:
        """Return the places of a target that the gaps of the inputs show to be missing."""
        own, field = self.origins.fed[target], placed[len(gaps) + target]
        if own is not None:
            return gaps[own]
        on_grid = {
            index: placed[index].to_channels(one).all(1, keepdim=True)
            for index, one in enumerate(gaps)
            if placed[index].grid_number == field.grid_number
        }
        main = [on_grid[index] for index in self.origins.main if index in on_grid]
        missing = (
            reduce(torch.logical_and, main) if main else gaps[0].new_zeros([1] * (2 + len(grid)))
        )
        if self._unknown(len(gaps) + target) is not None:  # Inputs that had land show it now.
            for index, one in on_grid.items():
                if self._unknown(index) is not None:
                    missing = missing | one
        return field.from_channels(missing.expand(-1, field.channels, *grid))


def all_over_grid(mask: Tensor, field: Placement) -> Tensor:
    """Return whether a field's mask holds at all points, with the sides of the grid kept as 1."""
    for axis in _axes_on_grid(mask, field):
        mask = mask.all(axis, keepdim=True)
    return mask


def _axes_on_grid(values: Tensor, field: Placement) -> list[int]:
    """Return the axes that run along the grid, whether or not there is one for frames."""
    return [values.ndim - len(field.shape) + axis for axis in field.grid if axis is not None]


def _first_of_lacking_axes(field: Placement) -> list[int | slice]:
    return [0 if axis is None else slice(None) for axis in field.grid]


def _as_field(on_grids: Sequence[Tensor], field: Placement) -> Tensor:
    """Return the [rows, *grid] of the field's grid with the axes of its batch, to broadcast."""
    values = on_grids[field.grid_number][:, *_first_of_lacking_axes(field)]
    for _ in field.channel_shape:
        values = values.unsqueeze(1)
    last = range(values.ndim - len(field.grid_axes), values.ndim)
    order = dict(zip(field.grid_axes, last, strict=True))
    others = iter(range(values.ndim))
    return values.permute([order[n] if n in order else next(others) for n in range(values.ndim)])


class EmptyFrames(NamedTuple):
    """The number of frames in which each component of an input has no value, and that of all."""

    empty: Tensor
    frames: int

    @classmethod
    def of(cls, values: Tensor, field: Placement) -> "EmptyFrames":
        empty = all_over_grid(values.isnan(), field).flatten(0, -1 - len(field.shape))
        return cls(empty.sum(0).cpu(), len(empty))

    def joined(self, other: "EmptyFrames") -> "EmptyFrames":
        return EmptyFrames(self.empty + other.empty, self.frames + other.frames)

    def are_rare(self) -> Tensor:
        """Return for each component whether an empty frame is a gap, and not its nature."""
        return self.empty <= _RARELY * self.frames


class KnownPlaces(NamedTuple):
    """The places of a field that have had a value with weight, or None if its shape has varied."""

    mask: Tensor | None

    def joined(self, other: "KnownPlaces") -> "KnownPlaces":
        if self.mask is None or other.mask is None or self.mask.shape != other.mask.shape:
            return KnownPlaces(None)
        return KnownPlaces(self.mask | other.mask)
