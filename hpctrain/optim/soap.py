"""The optimizer `soap`: its defaults, and which parameters are updated together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import LeanOptimizer, is_sharded
from hpctrain.data.sizing import in_lists
from hpctrain.optim.soap_layers import Layer, axes_of, layers_of, rotated_axes
from hpctrain.optim.soap_stack import Stack, State
from hpctrain.optim.spec_parser import SOAP_LR

DEFAULTS: State = {
    "lr": SOAP_LR,
    "betas": (0.95, 0.9),
    "eps": 1e-6,
    "weight_decay": 0.0,
    "nesterov": 0.07,
    "norm_beta": 0.7,
    "width": 32,
    "join_bias": True,
    "max_side": 512,
    "shampoo_beta": 0.92,
    "sample": 4,
    "refresh": 32,
    "ramp": 8,
    "turn_squares": True,
}
_USUAL_EXPONENTS = range(-10, 20)  # of two, for the largest value of a first gradient
_STACKED_VALUES = 1 << 17  # Beyond these, arithmetic takes far longer than the calls.


class Bundle(NamedTuple):
    """Parameters whose update must stay together to keep its bits, and its rough cost in flops."""

    parameters: list[Tensor]
    cost: int


class Soap(LeanOptimizer):
    """SOAP with Nesterov's momentum and normalized gradients. `DEFAULTS` has the keywords.

    A bias that is joined to its weight has its state in that of the weight.
    """

    def __init__(self, parameters: Iterable[Any], **options: Any) -> None:
        if unknown := options.keys() - DEFAULTS.keys():
            raise TypeError(f"soap has no keyword {min(unknown)}.")
        super().__init__(parameters, DEFAULTS | options)
        if any(is_sharded(one) for group in self.param_groups for one in group["params"]):
            raise InputError("soap needs each tensor whole, and so cannot update a sharded model.")
        self._members: object = None
        self._stacks: dict[tuple[int, ...], Stack] = {}

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self._members = None

    def bundles(self) -> Iterator[Bundle]:
        """Yield the parts into which ranks may divide the parameters."""
        for group in self.param_groups:
            for layers in _alike(group):
                axes = axes_of(layers[0])
                sides = sum(axes[axis] for axis in rotated_axes(layers[0], group["max_side"]))
                yield Bundle([*chain(*layers)], len(layers) * math.prod(axes) * (50 + 5 * sides))

    def gradient_scale(self) -> float:
        """Return the power of two that brings the gradients of a tiny or huge loss near to 1.

        Their squares would overflow, or be taken for rounding. The first gradient decides for the
        whole run, so a rank that updates only some parameters must ask while it has them all.
        """
        first = self.param_groups[0]
        if "gradient_scale" not in first:
            gradients = [one.grad for group in self.param_groups for one in group["params"]]
            sizes = (float(g.abs().max()) for g in gradients if g is not None and g.numel())
            if largest := max(sizes, default=0):
                exponent = min(max(math.frexp(largest)[1], -120), 120)  # which float32 can hold
                first["gradient_scale"] = 1.0 if exponent in _USUAL_EXPONENTS else 2.0**-exponent
        return first.get("gradient_scale", 1.0)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        stacks, scale = {}, self.gradient_scale()
        for group, bundle in self._planned():
            by_step = defaultdict(list)
            for layer in bundle:
                if layer[0].grad is not None or layer[-1].grad is not None:
                    by_step[self.state[layer[0]].get("step", 0) + 1].append(layer)
            for step, layers in by_step.items():
                key, states = tuple(map(id, layers)), [self.state[layer[0]] for layer in layers]
                stack = self._stacks.pop(key, None)
                if not (stack and stack.holds(states)):
                    stack = Stack(layers, states, group["max_side"])
                stack.step(step, group, scale)
                stacks[key] = stack
                for state in states:
                    state["step"] = step
        self._stacks = stacks

    def _planned(self) -> list[tuple[State, list[Layer]]]:
        """Return the layers that can be stacked, with their groups. Callbacks may change those."""
        members = [(id(group), *map(id, group["params"])) for group in self.param_groups]
        if members != self._members:
            self._plan = [(group, some) for group in self.param_groups for some in _alike(group)]
            self._members, self._stacks = members, {}
        return self._plan

    def load_state_dict(self, saved: State) -> None:
        """Keep the state's type, which torch would round to that of a parameter in bfloat16."""
        super().load_state_dict(saved | {"state": {}})
        for stored, group in zip(saved["param_groups"], self.param_groups, strict=True):
            for number, parameter in zip(stored["params"], group["params"], strict=True):
                if number in saved["state"]:
                    self.state[parameter] = dict(saved["state"][number])


def _alike(group: State) -> Iterator[list[Layer]]:
    """Yield lists of layers that can be stacked, whichever of them are trained just now."""
    kinds = defaultdict(list)
    for layer in layers_of(group["params"], group["join_bias"]):
        kinds[layer[0].shape, len(layer), layer[0].dtype, layer[0].device].append(layer)
    for (shape, *_), same in kinds.items():
        yield from in_lists(same, max(_STACKED_VALUES // shape.numel(), 1))
