"""Builds the object that takes a run's steps, and chooses its update."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from hpctrain.base.errors import InputError
from hpctrain.builders import subjects
from hpctrain.builders.exchanges import build_exchange
from hpctrain.builders.tasks import make_loss
from hpctrain.distributed.backends import Backend
from hpctrain.loaders.batching import Batching
from hpctrain.loaders.randomness import seed_place
from hpctrain.optim.assigned import Assigned, Derivative, class_name, derivative_for, needs_closure
from hpctrain.parallel.lockstep import has_shards
from hpctrain.parallel.replicas import Replicas
from hpctrain.parallel.slice_sums import Slicing
from hpctrain.parallel.slices import Slices
from hpctrain.settings.definitions import Settings
from hpctrain.settings.user_code import require_call
from hpctrain.tasks.task import StepIndex, Task
from hpctrain.train.average import MovingAverage
from hpctrain.train.closure_step import ClosureStep
from hpctrain.train.gradients import Backpropagation, LossGroup
from hpctrain.train.step import LossScale, Stepper
from hpctrain.train.term_weights import TermWeights
from hpctrain.train.update import GradientStep, Update
from hpctrain.train.written_out import WrittenOutStep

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
    """Build the exchange of gradients, the update, and the stepper around them. Collective.

    `is_exposed` says whether any code of the user's can reach the model, and `is_watched` whether
    any is called between steps.
    """
    group, optimizers = backend.group, [one.optimizer for one in assigned]
    on_loss = [one for one in assigned if derivative_for(one.optimizer) is not Derivative.JACOBIAN]
    if settings.compile and len(on_loss) < len(assigned):
        raise InputError(
            "compile cannot go with an optimizer that takes Jacobians, such as a Kalman filter. "
            "Set compile to false."
        )
    loss_groups = _loss_groups(settings, task, on_loss)
    has_one_loss = [one.loss for one in loss_groups] == [task.loss]
    if with_closure := next(filter(needs_closure, optimizers), None):
        _require_fit_for_closure(with_closure, settings, task, len(optimizers), has_one_loss)
        is_watched = True  # The optimizer reads whole gradients, so its update is not sharded.
    parameters = [parameter for one in loss_groups for parameter in one.parameters]
    slicing = slices = None
    if batching.slices:
        of_ranks = [replace(batching, rank=rank).parts() for rank in range(group.size)]
        slicing = Slicing(of_ranks[0].total, [parts.mine for parts in of_ranks])
        slices = Slices(group, task.modules, slicing.of_ranks[group.rank], settings.seed)
    parallel = build_exchange(
        settings, task.modules, parameters, optimizers, backend, is_watched, slicing
    )
    backpropagation = Backpropagation(
        task,
        loss_groups,
        parallel,
        TermWeights(backend, task, batching.is_split, is_exact=bool(slices)),
        unsummed=[one for one in optimizers if derivative_for(one) is Derivative.RANK_GRADIENTS],
        slices=slices,
        seed=settings.seed,
        rank=group.rank,
        is_exposed=is_exposed,
    )
    update: Update
    if with_closure:
        update = ClosureStep(optimizers, backpropagation, group)
    elif any(derivative_for(one) is not Derivative.SUMMED_GRADIENT for one in optimizers):
        update = subjects.gathered_update(optimizers, backpropagation, settings)
    elif (
        has_one_loss
        and not (is_exposed or slices or settings.compile or parallel.divides_model)
        and WrittenOutStep.suits(task)
    ):
        update = WrittenOutStep(optimizers, backpropagation)
    else:
        update = GradientStep(optimizers, backpropagation)
    return Stepper(
        group,
        update,
        clip_grad=settings.clip_grad,
        scale=LossScale(2.0**10, adapts=True) if settings.precision == "float16" else LossScale(),
        skips_nonfinite=settings.on_nonfinite == "skip",
        after_update=after_update,
    )


def actions_after_update(
    function: Callable[[torch.nn.Module], object] | None,
    model: torch.nn.Module,
    replicas: Replicas,
    average: MovingAverage | None,
    seed: int,
) -> list[Action]:
    """Return what follows each update: the user's `after_update`, then the moving average."""
    actions: list[Action] = []
    if function is not None:
        require_call("after_update", function, "model")
        actions.append(partial(_call_after_update, function, model, replicas, seed))
    if average is not None:
        actions.append(lambda _: average.update())
    return actions


def _call_after_update(
    function: Callable[[torch.nn.Module], object],
    model: torch.nn.Module,
    replicas: Replicas,
    seed: int,
    moment: StepIndex,
) -> None:
    """Call the user's function, with the same random numbers on all ranks."""
    seed_place(seed, "after_update", moment.step)
    with replicas.editing(), torch.no_grad():
        function(model)


def _require_fit_for_closure(
    optimizer: torch.optim.Optimizer, settings: Settings, task: Task, count: int, has_one_loss: bool
) -> None:
    """Refuse what would keep a closure from giving one loss with its whole, true gradient."""
    searches = isinstance(optimizer, torch.optim.LBFGS)
    conflicts = {
        "other optimizers, which would move the weights that it searches from": count > 1,
        "a loss_function that differs from the setting loss": not has_one_loss,
        "clip_grad, since it needs the true slope of the loss": settings.clip_grad,
        "precision float16, whose gradients overflow now and then": settings.precision == "float16",
        "precision bfloat16 or compression, which have too few digits for it": searches
        and (settings.precision == "bfloat16" or settings.compression),
        "ema, whose average would lag far behind its few steps": searches and settings.ema,
        "shard_optimizer or a sharded model, since one rank takes its steps": (
            settings.shard_optimizer is True or settings.shard_model or has_shards(task.modules)
        ),
    }
    if found := next((name for name, applies in conflicts.items() if applies), None):
        raise InputError(
            f"{class_name(optimizer)} evaluates the loss itself, and cannot go with {found}. "
            "Leave one out."
        )
    if searches and any(map(_has_slow_statistics, task.modules.modules())):
        raise InputError(
            "L-BFGS moves the weights too far in one step for BatchNorm's running statistics, so "
            "predictions would get worse. Call eval() on those layers to freeze their statistics."
        )


def _has_slow_statistics(layer: torch.nn.Module) -> bool:
    is_running = layer.training and getattr(layer, "track_running_stats", False)
    return is_running and getattr(layer, "momentum", None) != 1


def _loss_groups(settings: Settings, task: Task, assigned: Sequence[Assigned]) -> list[LossGroup]:
    """Group the optimizers by the loss whose gradient they follow."""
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
