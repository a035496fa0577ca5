"""The base class of built-in models, and the traits that the trainer may rely on."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import nn

Shape = Sequence[int]


class Traits(NamedTuple):
    """Facts about a model that save work. The defaults are the safe ones, for a user's module.

    Attributes:
        has_fixed_shapes: It takes and gives rows of the shapes that it was built for, only.
        draws_random_numbers: The global generators must be seeded before it runs.
        differentiates_inputs: Autograd must stay on outside training too.
        takes_indices: Integer inputs may be indices, and so are never scaled.
        has_branches: A trace may miss some of what it does.
    """

    has_fixed_shapes: bool = False
    draws_random_numbers: bool = True
    differentiates_inputs: bool = True
    takes_indices: bool = True
    has_branches: bool = True


class BuiltinModel(nn.Module):
    """A model that the data's row shapes and the settings define, so that no code is saved."""

    traits: ClassVar[Traits]

    def __init__(self, input_shapes: Sequence[Shape], output_shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.output_shapes = [list(shape) for shape in output_shapes]

    def rows_at_once(self) -> int:
        """Return how many rows surely fit in memory outside training, or 0 if that is not known."""
        return 0


def traits_of(model: nn.Module) -> Traits:
    return model.traits if isinstance(model, BuiltinModel) else Traits()


def fixed_output_shapes(model: nn.Module) -> list[list[int]] | None:
    if isinstance(model, BuiltinModel) and model.traits.has_fixed_shapes:
        return model.output_shapes
    return None
