"""An optimizer that has been given its parameters, and what it needs from each step."""

import inspect
import re
import traceback
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch.optim import Optimizer

from hpctrain.base.errors import InputError

# No signature shows these needs, so they are known by the words of the error in `step`.
_UNMET_NEEDS = {
    r"closure": "If it needs a closure, add the word closure=true to the setting optimizer, or "
    "set the object's attribute needs_closure to True.",
    r"grad_fn|create_graph": "It differentiates the gradient again, which a gradient summed over "
    "ranks does not allow. Choose another optimizer.",
}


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


def refuse_unmet_need(optimizers: Sequence[Optimizer], error: Exception) -> None:
    """Raise an InputError if an optimizer's step has failed for want of more than a gradient."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    failed = [one for one in optimizers if any(f.f_locals.get("self") is one for f in frames)]
    line = traceback.extract_tb(error.__traceback__)[-1].line  # such as `loss = closure()`
    for pattern, advice in _UNMET_NEEDS.items():
        if failed and re.search(pattern, f"{error} {line}", re.IGNORECASE):
            reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise InputError(f"{class_name(failed[0])} cannot step: {reason}. {advice}") from None


def class_name(optimizer: Optimizer) -> str:
    """Return the name that users know an optimizer's class by. An adapter has `adapted_name`."""
    return getattr(optimizer, "adapted_name", type(optimizer).__name__)
