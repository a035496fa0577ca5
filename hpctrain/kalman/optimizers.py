"""Makes a run's gathered optimizers, and couples its Kalman filters if there are several."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hpctrain.distributed.group import Group
from hpctrain.kalman.adapter import GatheredAdapter
from hpctrain.optim.assigned import Assigned
from hpctrain.optim.gathered import GatheredOptimizer, Kalman
from hpctrain.optim.gathered.coupled import CoupledFilters
from hpctrain.optim.gathered.registry import AVERAGED
from hpctrain.optim.spec_parser import OptimizerLine, gathered_class, is_gathered
from hpctrain.settings.definitions import Settings

# From this many weights on, a filter's products cost more than adding them up over the ranks.
_SHARED_ON_A_NODE, _SHARED_ACROSS_NODES = 512, 4096


def build_gathered(
    choices: Mapping[int, Any],
    parameters: Mapping[int, Mapping[str, Tensor]],
    settings: Settings,
    group: Group,
    updates_per_epoch: int | None,
) -> dict[int, Optimizer]:
    """Make the gathered optimizers among `choices`, by their numbers. Collective.

    One without trainable parameters is left out, as it could not take in any later.
    """
    is_shared = not settings.slices and _sharing_pays(choices, parameters, group)
    built: dict[int, Optimizer] = {}
    for number, choice in choices.items():
        if not (is_gathered(choice) and parameters[number]):
            continue
        gathered = _make(choice, settings.lr)
        if is_shared and type(gathered) is Kalman:
            gathered._team = group
        if any(parameter.requires_grad for parameter in parameters[number].values()):
            gathered.comm, gathered.root = group, 0
            built[number] = GatheredAdapter(gathered, parameters[number], updates_per_epoch or None)
    return built


def couple_filters(assigned: list[Assigned], updates_per_epoch: int | None) -> list[Assigned]:
    """Replace several Kalman filters by one optimizer that couples them. Collective."""
    named: dict[str, Tensor] = {}
    filters, sizes, descriptions, others = [], [], [], []
    for one in assigned:
        adapter = one.optimizer
        if isinstance(adapter, GatheredAdapter) and isinstance(adapter.gathered, Kalman):
            filters.append(adapter.gathered)
            sizes.append(sum(parameter.numel() for parameter in adapter.parameters))
            named |= adapter.named
            descriptions.append(one.description)
        else:
            others.append(one)
    if len(filters) < 2:
        return assigned
    coupled = GatheredAdapter(CoupledFilters(filters, sizes), named, updates_per_epoch or None)
    return [Assigned(coupled, None, ", coupled with ".join(descriptions)), *others]


def _make(choice: Any, lr: float) -> GatheredOptimizer:
    """Make the optimizer that a line, a class or a partial names. Its own `lr` comes first."""
    if isinstance(choice, GatheredOptimizer):
        return choice
    kind: Any
    if isinstance(choice, OptimizerLine):
        kind, keywords = gathered_class(choice.kind), choice.options
        choice = kind
    elif isinstance(choice, partial):
        kind, keywords = choice.func, choice.keywords
    else:
        kind, keywords = choice, {}
    defaults = {"lr": lr} if "lr" in kind._keys().rules else {}
    return choice(**defaults | keywords)


def _sharing_pays(
    choices: Mapping[int, Any], parameters: Mapping[int, Mapping[str, Tensor]], group: Group
) -> bool:
    """Return whether the ranks should divide the filters' work. A user's own filter stays whole."""
    kinds = {number: getattr(choice, "kind", None) for number, choice in choices.items()}
    if group.size == 1 or not all(kind in ("kalman", *AVERAGED) for kind in kinds.values()):
        return False
    sizes = [
        sum(parameter.numel() for parameter in parameters[number].values())
        for number, kind in kinds.items()
        if kind == "kalman"
    ]
    least = _SHARED_ACROSS_NODES if group.spans_nodes else _SHARED_ON_A_NODE
    return max(sizes, default=0) >= least
