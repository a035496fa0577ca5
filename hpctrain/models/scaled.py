"""A model together with the scaling of its inputs and targets."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class InputSpec(NamedTuple):
    """What one row of an input is like."""

    shape: tuple[int, ...]
    dtype: str


class Scale(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    def forward(self, values: Tensor) -> Tensor:
        buffers: Any = self._buffers  # a module's attributes are slow for a step of 100 us
        return (values - buffers["mean"]).div_(buffers["deviation"])

    def undo(self, values: Tensor) -> Tensor:
        return values * self.deviation + self.mean


class ScaledModel(nn.Module):
    """Takes and gives original units, while `model` works in scaled ones.

    Attributes:
        model: The built-in MLP or the user's module.
        columns: The inputs that it was trained on, once known.
    """

    def __init__(
        self,
        model: nn.Module,
        input_scales: Sequence[Scale | None] = (),
        target_scales: Sequence[Scale | None] = (),
        columns: Sequence[InputSpec] = (),
    ) -> None:
        super().__init__()
        self.model, self.columns = model, list(columns)
        self.input_scales, self.target_scales = list(input_scales), list(target_scales)
        self.scales = nn.ModuleList(filter(None, [*input_scales, *target_scales]))

    def forward(self, *inputs: Any) -> Any:
        output = self.model(*self.scale_inputs(inputs))
        if not any(self.target_scales):
            return output
        outputs = self.unscale(as_tuple(output))
        return outputs[0] if isinstance(output, Tensor) else outputs

    @property
    def plain(self) -> nn.Module:
        """The model itself if nothing is scaled."""
        return self if self.scales else self.model

    def scale_inputs(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return _each(Scale.forward, self.input_scales, inputs)

    def scale_targets(self, targets: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return _each(Scale.forward, self.target_scales, targets)

    def unscale(self, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return _each(Scale.undo, self.target_scales, outputs)

    def note(self, inputs: tuple[Any, ...]) -> None:
        if not self.columns and all(isinstance(values, Tensor) for values in inputs):
            self.columns = [column_of(values) for values in inputs]


def column_of(values: Tensor) -> InputSpec:
    return InputSpec(tuple(values.shape[1:]), str(values.dtype).removeprefix("torch."))


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def rows_of(values: Any) -> int:
    """The rows of an array, or of a dict of arrays."""
    return rows_of(next(iter(values.values()))) if isinstance(values, Mapping) else len(values)


def _each(apply: Any, scales: list[Scale | None], values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not scales:
        return values
    pairs = zip(scales, values, strict=False)
    return (*[v if s is None else apply(s, v) for s, v in pairs], *values[len(scales) :])
