"""From a task and its optimizers to the object that takes a step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from hpctrain.base.errors import InputError
from hpctrain.builders.exchanges import build_exchange
from hpctrain.builders.optimizers import Assigned
from hpctrain.builders.tasks import make_loss
from hpctrain.distributed.backends import Backend
from hpctrain.kalman.adapter import GatheredAdapter
from hpctrain.kalman.observations import Observations
from hpctrain.loaders.batching import Batching
from hpctrain.loaders.randomness import seed_place
from hpctrain.parallel.replicas import Replicas
from hpctrain.parallel.slice_sums import Slicing
from hpctrain.parallel.slices import Slices
from hpctrain.settings.definitions import Settings
from hpctrain.settings.user_code import require_call
from hpctrain.tasks.task import StepIndex, Task
from hpctrain.train.average import MovingAverage
from hpctrain.train.gradients import Backpropagation, LossGroup
from hpctrain.train.step import LossScale, Stepper
from hpctrain.train.term_weights import TermWeights

Action = Callable[[StepIndex], None]


def build_stepper(
    settings: Settings,
    task: Task,
    assigned: Sequence[Assigned],
    backend: Backend,
    batching: Batching,
    *,
    is_exposed: bool,
    is_watched: bool,
    after_update: Sequence[Action],
) -> Stepper:
    """`is_exposed` says whether any code of the user's can reach the model, and `is_watched`
    whether any is called between steps. Collective.
    """
    group, optimizers = backend.group, [one.optimizer for one in assigned]
    gathered = [optimizer for optimizer in optimizers if isinstance(optimizer, GatheredAdapter)]
    filters = [adapter for adapter in gathered if adapter.gathered.uses_jacobian]
    if filters:
        _require_filterable(settings, task, only_filters=len(filters) == len(optimizers))
    followers = _followers(settings, task, [a for a in assigned if a.optimizer not in filters])
    parameters = [parameter for some in followers for parameter in some.parameters]
    slicing = slices = None
    if batching.slices:
        _require_sliceable([adapter for adapter in gathered if adapter not in filters])
        of_ranks = [replace(batching, rank=rank).parts() for rank in range(group.size)]
        slicing = Slicing(of_ranks[0].total, [parts.mine for parts in of_ranks])
        slices = Slices(group, task.modules, slicing.of_ranks[group.rank], settings.seed)
    exchange = build_exchange(
        settings, task.modules, parameters, optimizers, backend, is_watched, slicing
    )
    is_split = batching.working > 1 or batching.step_freq > 1 or (batching.slices or 1) > 1
    balance = TermWeights(backend, task, is_split, is_exact=bool(slices))
    measurements = Observations(task.weighting, settings.loss_shares, settings.seed)

    def seed(moment: StepIndex) -> None:
        if task.draws_random_numbers:
            seed_place(settings.seed, "model", moment.step - 1, group.rank)

    return Stepper(
        group,
        Backpropagation(
            task, followers, gathered, exchange, balance, measurements, is_exposed, seed, slices
        ),
        exchange,
        balance,
        optimizers,
        is_mean=task.loss.is_mean,
        clip_grad=settings.clip_grad,
        scale=LossScale(2.0**10, adapts=True) if settings.precision == "float16" else LossScale(),
        guarded=task.modules if settings.on_nonfinite == "skip" else None,
        after_update=after_update,
    )


def actions_after_update(
    function: Callable[[torch.nn.Module], object] | None,
    model: torch.nn.Module,
    replicas: Replicas,
    average: MovingAverage | None,
    seed: int,
) -> list[Action]:
    """The user's function, which draws the same random numbers on all ranks, and the average."""
    actions: list[Action] = []
    if function is not None:
        require_call("after_update", function, "model")
        actions.append(partial(_edit, function, model, replicas, seed))
    if average is not None:
        actions.append(lambda _: average.update())
    return actions


def _edit(
    function: Callable[[torch.nn.Module], object],
    model: torch.nn.Module,
    replicas: Replicas,
    seed: int,
    moment: StepIndex,
) -> None:
    seed_place(seed, "after_update", moment.step)
    with replicas.editing(), torch.no_grad():
        function(model)


def _require_filterable(settings: Settings, task: Task, only_filters: bool) -> None:
    if task.loss.kind != "regression":
        raise InputError("The Kalman filter fits squared errors of a regression. Set loss to mse.")
    if settings.clip_grad and only_filters:
        raise InputError("The Kalman filter takes no clip_grad. Give it the key clip_norm.")


def _require_sliceable(first_order: Sequence[GatheredAdapter]) -> None:
    for adapter in first_order:
        raise InputError(
            f"{type(adapter.gathered).__name__} gets a gradient from each rank, so its result "
            "depends on them. With slices, use the Kalman filter or one of torch's."
        )


def _followers(settings: Settings, task: Task, assigned: Sequence[Assigned]) -> list[LossGroup]:
    by_loss: dict[str | None, LossGroup] = {}
    for one in assigned:
        name = None if one.loss_function == task.loss.name else one.loss_function
        if name and (settings.objective or settings.loss_weights):
            raise InputError(
                f"With objective or loss_weights, all optimizers follow one loss. Remove the loss "
                f"{name} from the optimizer's line."
            )
        if name not in by_loss:
            own = make_loss(name, settings, task.forward.device) if name else task.loss
            by_loss[name] = LossGroup(own, [])
        by_loss[name].optimizers.append(one.optimizer)
    return list(by_loss.values())
