"""The fields of each grid as the channels of one tensor, and outputs as changes of an input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError
from hpctrain.base.shapes import first_misfit, row_shapes
from hpctrain.grids.gaps import Gaps
from hpctrain.grids.placement import Grids, Placement, resized, trained_grids
from hpctrain.models.field_layout import FieldLayout, Fields, Shapes, UnusableRows
from hpctrain.models.scaled import Value, as_tuple, dtype_of


class Layout(FieldLayout):
    """The layout of `grid_axes` and `residual`.

    The module takes one tensor for each grid that has inputs, in the order of their first inputs.
    It gives one tensor on the grid of the targets.

    Attributes:
        inputs, targets: The fields' places among the channels. Both are empty without a grid, and
            the fields then reach the module as they are.
        bases: For each target, the input to whose last frame the module's output is added, or None.
        is_pointwise: Whether the module takes each grid point as a row.
        with_gaps: The names of the inputs that had missing values in training.
        turned: For each grid, the axes along which its tensor is reversed to run as the targets do.
        grids: The sides of each grid in training.
        gaps: Marks the outputs that mean nothing. Models of the first releases have none.
    """

    def __init__(
        self,
        inputs: Sequence[Sequence[Any]] = (),
        targets: Sequence[Sequence[Any]] = (),
        bases: Sequence[int | None] = (),
        is_pointwise: bool = False,
        means: Sequence[Tensor] = (),
        with_gaps: Sequence[str] = (),
        gaps: Mapping[str, Any] | None = None,
        turned: Sequence[Sequence[int]] = (),
    ) -> None:
        super().__init__()
        self.inputs = [Placement(*placement) for placement in inputs]
        self.targets = [Placement(*placement) for placement in targets]
        self.bases, self.is_pointwise, self.with_gaps = list(bases), is_pointwise, list(with_gaps)
        self.packs_fields = bool(self.inputs)
        self.grids = trained_grids([*self.inputs, *self.targets]) if self.packs_fields else []
        self.turned = [list(axes) for axes in turned] or [[] for _ in self.grids]
        self._taken_grids = list(dict.fromkeys(one.grid_number for one in self.inputs))
        self.packed_arguments = len(self._taken_grids)
        self.gaps = Gaps(**gaps) if gaps else None
        for number, mean in enumerate(means):
            self.register_buffer(f"mean_{number}", mean)

    def module_inputs(
        self, inputs: Fields, scale: Callable[[Fields], Fields], module: nn.Module
    ) -> Fields:
        if not self.packs_fields:
            return scale(inputs)
        if not torch.jit.is_tracing():
            self.require_inputs(inputs)
        filled = tuple(self._filled(values, index) for index, values in enumerate(inputs))
        return self._packed(scale(filled), dtype_of(module))

    def output_fields(
        self, output: Value, inputs: Fields, scales: Sequence[nn.Module | None]
    ) -> Value:
        outputs = list(self._unpacked(output, inputs) if self.packs_fields else as_tuple(output))
        for index, base in enumerate(self.bases):
            if base is None:
                continue
            last = self._filled(inputs[base][:, -1:], base)
            change = outputs[index] if index < len(outputs) else None
            if (
                not isinstance(change, Tensor)
                or change.ndim != last.ndim
                or change.shape[2:] != last.shape[2:]
            ):
                raise InputError(
                    f"With residual, the model's output {index + 1} must be a tensor of the shape "
                    f"[rows, steps{''.join(f', {side}' for side in last.shape[2:])}]."
                )
            scale = scales[index] if scales else None
            outputs[index] = change + (scale(last) if scale else last).to(change.dtype)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def module_output(
        self, targets: Fields, inputs: Fields, scales: Sequence[nn.Module | None]
    ) -> Value:
        outputs = []
        for index, values in enumerate(targets):
            scale = (scales[index] if scales else None) or (lambda same: same)
            values = scale(values)
            if self.bases and (base := self.bases[index]) is not None:
                values = values - scale(self._filled(inputs[base][:, -1:], base))
            outputs.append(values)
        if self.packs_fields:
            return self._joined(list(map(Placement.to_channels, self.targets, outputs)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def with_missing(self, outputs: Fields, inputs: Fields) -> Fields:
        if self.gaps is None:
            return outputs
        grids = self._grids_of(inputs)
        if self.has_own_target_grid:
            grids = resized(grids, self.targets[:1], outputs[:1])
        return self.gaps.marked(outputs, inputs, [*self.inputs, *self.targets], grids)

    def at_points(self, trained_points: Sequence[Tensor | None]) -> "Layout":
        """Return the layout for data whose points have these indices in the grids of training."""
        if self.gaps is None or self.gaps.grids != self.grids:
            return self
        description = self.describe()
        description["gaps"]["trained_points"] = trained_points
        return Layout(**description)

    def lacking_rows(self, inputs: Fields) -> Tensor | None:
        """Return for each row whether an input has an empty frame that the model cannot bear."""
        if self.gaps is None:
            return None
        return self.gaps.lacking_rows(inputs, [*self.inputs, *self.targets], self._grids_of(inputs))

    def unusable_rows(self) -> UnusableRows | None:
        # A loader's workers must not touch the device, so they get a copy on the CPU.
        return None if self.gaps is None else Layout(**self.describe())._unusable_rows

    def describe(self) -> dict[str, Any]:
        return {
            "inputs": list(map(tuple, self.inputs)),
            "targets": list(map(tuple, self.targets)),
            "bases": self.bases,
            "is_pointwise": self.is_pointwise,
            "means": [mean.cpu() for mean in self.buffers(recurse=False)],
            "with_gaps": self.with_gaps,
            "turned": self.turned,
            "gaps": None if self.gaps is None else self.gaps.describe(),
        }

    def summary(self) -> list[str]:
        if not self.packs_fields:
            return []
        is_one = len(self.grids) == 1
        lines = [f"Grid: {_sides(self.grids[0])}"] if is_one else []
        tensors = [
            ("in", [one for one in self.inputs if one.grid_number == n]) for n in self._taken_grids
        ]
        for way, some in [*tensors, ("out", self.targets)]:
            where = "" if is_one else f" on a grid of {_sides(self.grids[some[0].grid_number])}"
            lines.append(f"Channels {way}: {_channels(some)} ({_in_words(some)}){where}")
        lines += [f"Missing values of {name} are filled with its mean" for name in self.with_gaps]
        return lines

    def require_inputs(self, inputs: Fields) -> None:
        _require_placeable("takes", self.inputs, inputs)

    def require_targets(self, targets: Fields) -> None:
        _require_placeable("gives", self.targets, targets)

    def row_shapes(self) -> tuple[Shapes, Shapes]:
        return [[_channels(self.inputs)]], [[_channels(self.targets)]]

    def images(self, target: int, values: Tensor, has_frames: bool) -> Tensor:
        """Cut a volume through its middle, and give a line a height of one."""
        grid = tuple(self.targets[target].grid_axes)
        values = values.movedim(grid, tuple(range(-len(grid), 0)))[0]
        if has_frames:
            values = values[-1]
        for count in range(len(grid), 2, -1):
            values = values.select(-count, values.shape[-count] // 2)
        sides = (1, values.shape[-1]) if len(grid) == 1 else values.shape[-2:]
        return values.reshape(-1, *sides)

    @property
    def has_own_target_grid(self) -> bool:
        """Whether no input lies on the targets' grid, so that the module decides its size."""
        return self.packs_fields and 0 not in self._taken_grids

    def _unusable_rows(self, inputs: Fields) -> list[Tensor | None]:
        assert self.gaps is not None
        found = self.gaps.origins.unusable_rows(inputs)
        if not self.gaps.may_lack(inputs, self.inputs):
            return found
        if any(v.ndim <= len(one.pattern) for v, one in zip(inputs, self.inputs, strict=True)):
            return found  # These are single frames that are being measured, and no windows.
        lacking = self.lacking_rows(tuple(values.cpu() for values in inputs))
        assert lacking is not None
        lacking = lacking.to(inputs[0].device)
        return [lacking if rows is None else rows | lacking for rows in found]

    def _filled(self, values: Tensor, index: int) -> Tensor:
        """Return an input with its training mean in place of missing values."""
        mean = getattr(self, f"mean_{index}", None)
        if mean is None or not values.is_floating_point():
            return values
        return torch.where(values.isnan(), mean.to(values.dtype), values)

    def _packed(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Return [rows, channels, *grid] for each grid, or if pointwise [points, channels]."""
        grids = self._grids_of(inputs)
        parts: dict[int, list[Tensor]] = {number: [] for number in self._taken_grids}
        for one, values in zip(self.inputs, inputs, strict=True):
            channels = one.to_channels(values).to(dtype)
            if turned := self.turned[one.grid_number]:
                channels = channels.flip([2 + number for number in turned])
            parts[one.grid_number].append(channels.expand(-1, -1, *grids[one.grid_number]))
        return tuple(self._joined(some) for some in parts.values())

    def _joined(self, parts: list[Tensor]) -> Tensor:
        joined = torch.cat(parts, 1)
        return joined.movedim(1, -1).flatten(0, -2) if self.is_pointwise else joined

    def _unpacked(self, output: object, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the module's output for these inputs as one tensor for each target."""
        grid, channels = self._grid_to_give(output, inputs), [one.channels for one in self.targets]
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
                f"channels are {_in_words(self.targets)}."
            )
        parts = zip(self.targets, output.split(channels, 1), strict=True)
        return tuple(target.from_channels(values) for target, values in parts)

    def _grid_to_give(self, output: object, inputs: Sequence[Tensor]) -> list[int]:
        """Return the targets' sides. Inputs on other grids tell them only at their trained size."""
        grids = self._grids_of(inputs)
        if self.has_own_target_grid and isinstance(output, Tensor):
            is_traced = torch.jit.is_tracing()  # A trace must not be tied to one size.
            if output.ndim == 2 + len(grids[0]) and (is_traced or grids != self.grids):
                return list(output.shape[2:])
        return grids[0]

    def _grids_of(self, inputs: Sequence[Tensor]) -> Grids:
        return resized(self.grids, self.inputs, inputs)


def _require_placeable(verb: str, placements: Sequence[Placement], members: Sequence[Any]) -> None:
    """Refuse fields that differ from those of training in more than the size of their grid."""
    if len(members) != len(placements):
        raise InputError(
            f"The model {verb} {len(placements)} field(s), and the data has {len(members)}."
        )
    if misfit := first_misfit([one.pattern for one in placements], row_shapes(members)):
        raise InputError(
            f"The model {verb} rows of {placements[misfit.position].name!r} of shape "
            f"{_shape(misfit.expected)}, and the data has {misfit.found}."
        )


def _sides(grid: Sequence[int]) -> str:
    return " x ".join(map(str, grid))


def _channels(placements: Sequence[Placement]) -> int:
    return sum(placement.channels for placement in placements)


def _in_words(placements: Sequence[Placement]) -> str:
    return ", ".join(f"{placement.channels} of {placement.name}" for placement in placements)


def _shape(sides: Sequence[object]) -> str:
    return f"[{', '.join(map(str, sides))}]"
