"""Where a grid lies among a field's axes, and the patch of it that a row is cropped to."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.order import Purpose, generator
from hpctrain.data.sources.axes import key_of
from hpctrain.data.sources.clocks import CLOCK_AXIS
from hpctrain.data.sources.storage import Box

# For each axis of the grid, that axis of a field's frame, or None if the field does not follow it.
GridAxes = tuple[int | None, ...]


class FrameShape(NamedTuple):
    """The shape of one frame of a field, and the names of its axes where a file gives them."""

    shape: tuple[int, ...]
    names: tuple[str, ...] = ()
    is_constant: bool = False


class Grid(NamedTuple):
    """The grid that some fields share, and the axes of each field that lie along it."""

    shape: tuple[int, ...]
    axes: dict[str, GridAxes]

    @classmethod
    def of(
        cls, frames: Mapping[str, FrameShape], grid_axes: Sequence[int], targets: Container[str]
    ) -> "Grid":
        """Find the grid in each field's frame.

        Targets must span the whole grid. Constants need not, nor do inputs with too few axes.
        """
        axes = {
            name: _given(name, frame, grid_axes)
            for name, frame in frames.items()
            if name in targets or _has_grid_axes(frame, grid_axes)
        }
        sides = {name: tuple(frames[name].shape[a] for a in found) for name, found in axes.items()}
        first = max(sides, key=lambda name: np.prod(sides[name]))
        shape, names = sides[first], _names_at(frames[first], axes[first])
        placed: dict[str, GridAxes] = {}
        for name, frame in frames.items():
            if name not in axes:
                if frame.names == (CLOCK_AXIS,):
                    placed[name] = (None,) * len(shape)
                else:
                    placed[name] = _found(name, frame, shape, names, grid_axes)
                continue
            theirs = _names_at(frame, axes[name])
            if all(names) and theirs != names and sorted(theirs) == sorted(names):  # Transposed.
                axes[name] = tuple(axes[name][theirs.index(one)] for one in names)
                theirs, sides[name] = names, tuple(frame.shape[axis] for axis in axes[name])
            if any(
                n not in (m if name in targets else 1, m)
                for n, m in zip(sides[name], shape, strict=True)
            ):
                raise InputError(
                    f"With these grid_axes, {first!r} has the grid {_words(shape, names)} and "
                    f"{name!r} has {_words(sides[name], theirs)}. They must agree. Negative "
                    "grid_axes count from each field's end, and a slice cuts a field to size."
                )
            placed[name] = tuple(
                axis if frame.shape[axis] == side else None
                for axis, side in zip(axes[name], shape, strict=True)
            )
        return cls(shape, placed)


def grids_of(
    frames: Mapping[str, FrameShape], grid_axes: Sequence[int], targets: Sequence[str]
) -> list[Grid]:
    """Return the grid of the targets, and then those of the inputs that do not lie on it.

    Only a field that varies makes a grid. Each other field joins the grid of which it follows
    most axes, and among equals that of the earliest input.
    """
    leaders = [targets[0]]  # a field that spans each grid
    numbers = dict.fromkeys(targets, 0)

    def followed(name: str, leader: str) -> int:
        """Count the axes that a field has of the leader's grid, or give -1 if it does not fit."""
        with suppress(InputError):
            grid = Grid.of({leader: frames[leader], name: frames[name]}, grid_axes, [leader])
            return sum(axis is not None for axis in grid.axes[name])
        return -1

    sizes = {
        name: np.prod([frame.shape[axis] for axis in _given(name, frame, grid_axes)])
        for name, frame in frames.items()
        if name not in targets and _has_grid_axes(frame, grid_axes)
    }
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        counts = [followed(name, leader) for leader in leaders]
        if max(counts) >= 0 or _differs_by_components(frames[name], frames[leaders[0]], grid_axes):
            numbers[name] = counts.index(max(counts))
        else:
            numbers[name] = len(leaders)
            leaders.append(name)
    in_order = [*(numbers[name] for name in sizes), 0]
    for name in frames.keys() - numbers.keys():
        numbers[name] = max(in_order, key=lambda number: followed(name, leaders[number]))
    return [
        Grid.of(
            {n: f for n, f in frames.items() if numbers[n] == number}, grid_axes, [*targets, one]
        )
        for number, one in enumerate(leaders)
    ]


def _has_grid_axes(frame: FrameShape, grid_axes: Sequence[int]) -> bool:
    """Return whether `grid_axes` says where the grid lies in a field that is no target."""
    is_clock = frame.names == (CLOCK_AXIS,)
    return len(frame.shape) >= len(grid_axes) and not (frame.is_constant or is_clock)


def _differs_by_components(one: FrameShape, other: FrameShape, grid_axes: Sequence[int]) -> bool:
    """Return whether two fields end in the same grid, which only `grid_axes` fails to find."""
    count = len(grid_axes)
    return len(one.shape) != len(other.shape) and one.shape[-count:] == other.shape[-count:]


@dataclass(frozen=True)
class Crop:
    """The size of the patches that are cut from a grid."""

    grid: Grid
    size: tuple[int, ...]

    def shape_of(self, name: str, frame_shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of a field's frame once it is cropped."""
        return tuple(map(len, self.box(name, frame_shape, [0] * len(self.size))))

    def box(self, name: str, frame_shape: Sequence[int], corner: Sequence[int]) -> Box:
        """Return the part of a field's frame that lies in the patch with this corner."""
        box = list(map(range, frame_shape))
        for axis, start, side in zip(self.grid.axes.get(name, ()), corner, self.size, strict=False):
            if axis is not None:
                box[axis] = range(start, start + side)
        return tuple(box)

    def corners(self, seed: int, epoch: int, rows: np.ndarray) -> np.ndarray:
        """Return the corner of each row's patch.

        Only the seed, the epoch and the row's number go into it, so any rank can place any row.
        """
        keys = generator(seed, Purpose.CROP, epoch).randint(2**63, size=len(self.size), dtype="u8")
        places = np.subtract(self.grid.shape, self.size).astype("u8") + np.uint64(1)
        return (_scrambled(_scrambled(rows.astype("u8"))[:, None] ^ keys) % places).astype(np.int64)


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """Apply the mixing function of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


def _given(name: str, frame: FrameShape, grid_axes: Sequence[int]) -> tuple[int, ...]:
    """Return `grid_axes` as axes of this frame, counted from 0, or refuse them."""
    count = len(frame.shape)
    axes = tuple(axis % count for axis in grid_axes if -count <= axis < count)
    if len(set(axes)) < len(grid_axes):
        raise InputError(
            f"grid_axes is {' '.join(map(str, grid_axes))}, but one step of {name!r} has the shape "
            f"{list(frame.shape)}. Count its axes from 0, without those of time and trajectories."
        )
    return axes


def _found(
    field: str,
    frame: FrameShape,
    shape: tuple[int, ...],
    names: tuple[str, ...],
    grid_axes: Sequence[int],
) -> GridAxes:
    """Find the grid in a field that need not have all of it.

    The names of its axes decide first, then `grid_axes`, and last the lengths of its axes.
    """
    own, count = [key_of(name) for name in frame.names], len(frame.shape)
    if all(names) and set(own) & set(names):
        axes = tuple(own.index(name) if name in own else None for name in names)
        pairs = list(zip(axes, shape, strict=True))
        if any(axis is not None and frame.shape[axis] not in (1, side) for axis, side in pairs):
            raise InputError(
                f"{field!r} has the shape {_words(frame.shape, own)}, and the grid is "
                f"{_words(shape, names)}. Give it the same slice as the other fields."
            )
        return tuple(a if a is not None and frame.shape[a] == side else None for a, side in pairs)
    usual = tuple(axis % count for axis in grid_axes if -count <= axis < count)
    others = list(combinations(range(count), len(shape)))
    for axes in [usual, *reversed(others)]:
        if len(set(axes)) == len(shape) and tuple(frame.shape[axis] for axis in axes) == shape:
            return axes
    follows_one = count == 1 and shape.count(frame.shape[0]) == 1
    return tuple(0 if follows_one and side == frame.shape[0] else None for side in shape)


def _names_at(frame: FrameShape, axes: Sequence[int]) -> tuple[str, ...]:
    return tuple(key_of(frame.names[axis]) if frame.names else "" for axis in axes)


def _words(sides: Sequence[int], names: Sequence[str]) -> str:
    return " x ".join(f"{name} {side}".strip() for name, side in zip(names, sides, strict=True))
