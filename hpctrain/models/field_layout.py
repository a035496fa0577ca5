"""The declared type for what lies between the data's fields and a module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

Fields = tuple[Any, ...]  # one batch of each input, or of each target
Shapes = list[Sequence[int]]
# Takes a batch's inputs, and gives for each target a mask of rows, or None if it would be empty.
UnusableRows = Callable[[Fields], Sequence[Tensor | None]]


class FieldLayout(nn.Module, ABC):
    """Turns input fields into a module's arguments, and the module's output into target fields.

    A layout is part of a `ScaledModel`, so training, predictions and exports all apply it. It has
    no parameters, is stored with the model, and can be traced.

    Attributes:
        packs_fields: Whether the module takes and gives tensors that hold several fields. The
            layout then knows the fields' shapes, and the module and the scales do not. Otherwise
            the module has one argument for each input, and one output for each target.
        packed_arguments: How many such tensors the module takes, or 0. It gives one.
    """

    packs_fields: bool
    packed_arguments: int

    @abstractmethod
    def module_inputs(
        self, inputs: Fields, scale: Callable[[Fields], Fields], module: nn.Module
    ) -> Fields:
        """Return the module's arguments for inputs in original units, which `scale` scales."""

    @abstractmethod
    def output_fields(self, output: Any, inputs: Fields, scales: Sequence[nn.Module | None]) -> Any:
        """Return the module's output for these inputs as targets in scaled units.

        `scales` are those of the targets. One target is a tensor, and several are a tuple.
        """

    @abstractmethod
    def module_output(
        self, targets: Fields, inputs: Fields, scales: Sequence[nn.Module | None]
    ) -> Any:
        """Return what the module would have to give for these inputs to predict these targets.

        The targets are those of one application, in original units. This undoes `output_fields`
        and the targets' `scales`.
        """

    @abstractmethod
    def with_missing(self, outputs: Fields, inputs: Fields) -> Fields:
        """Return the predictions for these inputs with NaN wherever they would mean nothing."""

    @abstractmethod
    def unusable_rows(self) -> UnusableRows | None:
        """Return what finds the rows whose inputs say nothing of a target, if there can be any.

        Such rows count neither in training nor in validation.
        """

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the plain values and tensors that are stored to make the layout again."""

    @abstractmethod
    def summary(self) -> list[str]:
        """Return the lines that a run's header prints about the layout."""

    # The methods below are called only if the layout packs the fields.

    @abstractmethod
    def require_inputs(self, inputs: Fields) -> None:
        """Refuse inputs of other shapes than the layout can pack."""

    @abstractmethod
    def require_targets(self, targets: Fields) -> None:
        """Refuse targets of other shapes than the layout gives."""

    @abstractmethod
    def row_shapes(self) -> tuple[Shapes, Shapes]:
        """Return the shapes of the rows that a built-in model takes, and of those that it gives."""

    @abstractmethod
    def images(self, target: int, values: Tensor, has_frames: bool) -> Tensor:
        """Return the first row of a target, at its last frame, as [components, height, width]."""
