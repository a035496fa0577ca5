"""Where a grid lies among a field's axes, and the patch of it that a row is cropped to."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.order import Purpose, generator
from hpctrain.data.sources.axes import key_of
from hpctrain.data.sources.storage import Box

# For each axis of the grid, that axis of a field's step, or None if the field does not follow it.
GridAxes = tuple[int | None, ...]


class Step(NamedTuple):
    """One time step of a field. `names` are those of its axes, where a file gives them."""

    shape: tuple[int, ...]
    names: tuple[str, ...] = ()
    is_constant: bool = False


class Grid(NamedTuple):
    """The grid that some fields share, and the axes of each field that lie along it."""

    shape: tuple[int, ...]
    axes: dict[str, GridAxes]

    @classmethod
    def of(
        cls, steps: Mapping[str, Step], grid_axes: Sequence[int], targets: Container[str]
    ) -> "Grid":
        """The targets have all of it. Constants need not, nor do other fields with too few axes."""
        axes = {
            name: _given(name, step, grid_axes)
            for name, step in steps.items()
            if name in targets or (len(step.shape) >= len(grid_axes) and not step.is_constant)
        }
        sides = {name: tuple(steps[name].shape[a] for a in found) for name, found in axes.items()}
        first = max(sides, key=lambda name: np.prod(sides[name]))
        shape, names = sides[first], _names_at(steps[first], axes[first])
        placed: dict[str, GridAxes] = {}
        for name, step in steps.items():
            if name not in axes:
                placed[name] = _found(name, step, shape, names, grid_axes)
                continue
            theirs = _names_at(step, axes[name])
            is_transposed = all(names) and theirs != names and sorted(theirs) == sorted(names)
            if is_transposed or any(
                n not in (m if name in targets else 1, m)
                for n, m in zip(sides[name], shape, strict=True)
            ):
                raise InputError(
                    f"With these grid_axes, {first!r} has the grid {_words(shape, names)} and "
                    f"{name!r} has {_words(sides[name], theirs)}. They must agree. Negative "
                    "grid_axes count from each field's end, and a slice cuts a field to size."
                )
            placed[name] = tuple(
                axis if step.shape[axis] == side else None
                for axis, side in zip(axes[name], shape, strict=True)
            )
        return cls(shape, placed)


@dataclass(frozen=True)
class Crop:
    """Patches of `size` from a grid."""

    grid: Grid
    size: tuple[int, ...]

    def shape_of(self, name: str, frame_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(len, self.box(name, frame_shape, [0] * len(self.size))))

    def box(self, name: str, frame_shape: Sequence[int], corner: Sequence[int]) -> Box:
        """The part of a field's step that lies in the patch with this corner."""
        box = list(map(range, frame_shape))
        for axis, start, side in zip(self.grid.axes.get(name, ()), corner, self.size, strict=False):
            if axis is not None:
                box[axis] = range(start, start + side)
        return tuple(box)

    def corners(self, seed: int, epoch: int, rows: np.ndarray) -> np.ndarray:
        """One for each row, from the row's number alone, so that any rank can place any row."""
        keys = generator(seed, Purpose.CROP, epoch).randint(2**63, size=len(self.size), dtype="u8")
        places = np.subtract(self.grid.shape, self.size).astype("u8") + np.uint64(1)
        return (_scrambled(_scrambled(rows.astype("u8"))[:, None] ^ keys) % places).astype(np.int64)


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """The mixing function of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


def _given(name: str, step: Step, grid_axes: Sequence[int]) -> tuple[int, ...]:
    count = len(step.shape)
    axes = tuple(axis % count for axis in grid_axes if -count <= axis < count)
    if len(set(axes)) < len(grid_axes):
        raise InputError(
            f"grid_axes is {' '.join(map(str, grid_axes))}, but one step of {name!r} has the shape "
            f"{list(step.shape)}. Count its axes from 0, without those of time and trajectories."
        )
    return axes


def _found(
    field: str, step: Step, shape: tuple[int, ...], names: tuple[str, ...], grid_axes: Sequence[int]
) -> GridAxes:
    """By the names of its axes, else as the other fields, else where its lengths allow only one."""
    own, count = [key_of(name) for name in step.names], len(step.shape)
    if all(names) and set(own) & set(names):
        axes = tuple(own.index(name) if name in own else None for name in names)
        pairs = list(zip(axes, shape, strict=True))
        if any(axis is not None and step.shape[axis] not in (1, side) for axis, side in pairs):
            raise InputError(
                f"{field!r} has the shape {_words(step.shape, own)}, and the grid is "
                f"{_words(shape, names)}. Give it the same slice as the other fields."
            )
        return tuple(a if a is not None and step.shape[a] == side else None for a, side in pairs)
    usual = tuple(axis % count for axis in grid_axes if -count <= axis < count)
    others = list(combinations(range(count), len(shape)))
    for axes in [usual, *reversed(others)]:
        if len(set(axes)) == len(shape) and tuple(step.shape[axis] for axis in axes) == shape:
            return axes
    follows_one = count == 1 and shape.count(step.shape[0]) == 1
    return tuple(0 if follows_one and side == step.shape[0] else None for side in shape)


def _names_at(step: Step, axes: Sequence[int]) -> tuple[str, ...]:
    return tuple(key_of(step.names[axis]) if step.names else "" for axis in axes)


def _words(sides: Sequence[int], names: Sequence[str]) -> str:
    return " x ".join(f"{name} {side}".strip() for name, side in zip(names, sides, strict=True))
