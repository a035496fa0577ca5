"""What the trainer may know of a model beyond `nn.Module`, and so the base of built-in ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

Shape = Sequence[int]


class FastBackward(NamedTuple):
    """A model's way around autograd.

    Attributes:
        run: From the inputs and the one target to the sum of squared errors. It writes that sum's
            gradients.
        is_current: Whether the model is still as it was when this was made.
    """

    run: Callable[[Sequence[Tensor], Tensor], Tensor]
    is_current: Callable[[], bool]


class Traits(NamedTuple):
    """The defaults are what must be assumed of a user's module.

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
    """Built from the data's row shapes and its settings, which is all that is saved of its form."""

    traits: ClassVar[Traits]

    def __init__(self, input_shapes: Sequence[Shape], output_shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.output_shapes = [list(shape) for shape in output_shapes]

    def rows_at_once(self) -> int:
        """How many rows surely fit in memory outside training, or 0 if that is not known."""
        return 0

    def fast_backward(self, gradients: Mapping[Tensor, Tensor]) -> FastBackward | None:
        """A way around autograd, if there is one, that fills each parameter's `gradients`."""
        return None


def traits_of(model: nn.Module) -> Traits:
    return model.traits if isinstance(model, BuiltinModel) else Traits()


def fixed_output_shapes(model: nn.Module) -> list[list[int]] | None:
    if isinstance(model, BuiltinModel) and model.traits.has_fixed_shapes:
        return model.output_shapes
    return None
