"""An optimizer that has been given its parameters, and what it needs from each step."""

import inspect
from enum import Enum, auto
from typing import NamedTuple

from torch.optim import Optimizer


class Derivative(Enum):
    """The derivative that an optimizer updates from."""

    SUMMED_GRADIENT = auto()  # of the global batch's loss, as torch's optimizers take it
    RANK_GRADIENTS = auto()  # of each rank's loss, kept apart
    JACOBIAN = auto()  # of each output, so that no gradient of the loss is needed


class Assigned(NamedTuple):
    """An optimizer that has its parameters.

    Attributes:
        loss_function: The loss that the optimizer's line names, if any.
        description: Its line in the run's header.
    """

    optimizer: Optimizer
    loss_function: str | None
    description: str

    @property
    def has_rate(self) -> bool:
        return self.optimizer.param_groups[0].get("lr") is not None


def derivative_for(optimizer: Optimizer) -> Derivative:
    """Return what an optimizer needs. One that differs from torch's says so in `needs`."""
    needs = getattr(optimizer, "needs", None)
    return needs if isinstance(needs, Derivative) else Derivative.SUMMED_GRADIENT


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether `step` requires an argument, or the attribute `needs_closure` is set."""
    _, *arguments = inspect.signature(type(optimizer).step).parameters.values()
    is_required = any(a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD for a in arguments)
    return is_required or bool(getattr(optimizer, "needs_closure", False))


def class_name(optimizer: Optimizer) -> str:
    """Return the name that users know an optimizer's class by. An adapter has `adapted_name`."""
    return getattr(optimizer, "adapted_name", type(optimizer).__name__)
