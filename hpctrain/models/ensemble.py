"""Several trained models as one, which gives their mean."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError
from hpctrain.models.named_outputs import NamedOutputs, as_returned, like, tensors_of
from hpctrain.models.scaled import ScaledModel, Value, Values, as_tuple


class Ensemble(nn.Module):
    """The mean of several models. Each has its own scales, and takes and gives original units."""

    def __init__(self, members: Sequence[ScaledModel]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def each(self) -> list[ScaledModel]:
        return cast(list[ScaledModel], list(self.members))

    def forward(self, *inputs: Value, **keywords: Value) -> Value:
        outputs = [member.predict(_in_its_type(member, inputs), keywords) for member in self.each()]
        first, (_, names) = outputs[0], tensors_of(outputs[0])
        means = [stack.mean(0) for stack in stacked([tensors_of(one)[0] for one in outputs])]
        if isinstance(first, NamedOutputs):
            if any(tensors_of(one)[1] != names for one in outputs):
                raise InputError("The members of an ensemble must return the same names.")
            return as_returned(NamedOutputs(means, names, first._returned))
        return like(first, means)


def stacked(outputs: Sequence[Value]) -> list[Tensor]:
    """Stack each output of all members along a new first axis, as floats."""
    each = list(map(as_tuple, outputs))
    if not all(isinstance(values, Tensor) for some in each for values in some):
        raise InputError("The members of an ensemble must return tensors.")
    if not torch.jit.is_tracing():
        shapes = [[list(values.shape[1:]) for values in some] for some in each]
        if others := [one for one in shapes if one != shapes[0]]:
            raise InputError(f"One run gives rows of shape {shapes[0]}, and another {others[0]}.")
    stacks = map(torch.stack, zip(*each, strict=True))
    return [one if one.is_floating_point() or one.is_complex() else one.double() for one in stacks]


def members_of(scaled: ScaledModel) -> list[ScaledModel]:
    return scaled.model.each() if isinstance(scaled.model, Ensemble) else [scaled]


def _in_its_type(member: ScaledModel, inputs: Values) -> Values:
    """Round the inputs that came in float64 only because another member has a wide scale."""
    taken = list(inputs)
    for index, scale in enumerate(member.input_scales[: len(inputs)]):
        if scale and not scale.is_wide and inputs[index].dtype == torch.float64:
            taken[index] = inputs[index].to(scale.mean.dtype)
    return tuple(taken)
