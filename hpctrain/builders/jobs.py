"""Puts a job together: first the cheap parts that can be wrong, then the network around them."""

import math
import time
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hpctrain.builders import models as networks
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.optimizers import (
    Assigned,
    build_optimizers,
    main_loss,
    optimizer_choices,
    parameters_of,
)
from hpctrain.builders.runtime import Runtime
from hpctrain.distributed.agreement import broadcast_tensors, require_same_layout
from hpctrain.distributed.backends import Backend, start_backend
from hpctrain.distributed.exchange import FlatGradients
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import Conversion
from hpctrain.models.mlp import MLP
from hpctrain.models.mlp_backward import DenseBackpropagation
from hpctrain.models.scaled import ScaledModel
from hpctrain.optim.adapter import GatheredAdapter
from hpctrain.optim.schedule import Schedule
from hpctrain.runs import model_file
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.values import is_object
from hpctrain.tasks.losses import Loss
from hpctrain.train.best import InMemory, OnDisk
from hpctrain.train.evaluation import Forward
from hpctrain.train.gradients import Backpropagation, Objective
from hpctrain.train.job import Job
from hpctrain.train.policies import InterruptPolicy
from hpctrain.train.progress import StopPolicy
from hpctrain.train.step import NOTES, LossScale, Stepper
from hpctrain.units import parse_duration


@dataclass(frozen=True)
class Ingredients:
    spec: RunSpec
    runtime: Runtime
    backend: Backend
    model: nn.Module | None  # None for the built-in one, which needs the data first
    optimizers: dict[int, Any]
    loss: Loss
    train: Loader
    valid: Loader | None


def gather_ingredients(
    spec: RunSpec, runtime: Runtime, train: Any, valid: Any, network: ScaledModel | None = None
) -> Ingredients:
    """Collective. Writes nothing, and makes no pass over the data."""
    group = runtime.group
    # The model comes first, because its file may register an optimizer.
    model = network.model if network else group.run_on_all(lambda: networks.own_model(spec))
    dtype = getattr(torch, spec.settings.dtype or "") if model is None else networks.dtype_of(model)
    spec = spec.changed(dtype=networks.name_of(dtype))
    choices = optimizer_choices(spec)
    loss = group.run_on_all(lambda: make_loss(spec, main_loss(spec, choices), runtime))
    if is_object(spec["schedule"]):
        raise InputError(f"This run was given the schedule {spec['schedule']}. Pass it again.")
    loaders = LoaderBuilder(spec, runtime, conversion_for(spec, loss, dtype)).for_training(
        train, valid
    )
    backend = start_backend(spec.settings.backend, group)
    return Ingredients(spec, runtime, backend, model, choices, loss, *loaders)


def make_loss(spec: RunSpec, given: Any, runtime: Runtime) -> Loss:
    loss = Loss(given, spec.settings.reduction)
    loss.to(runtime.device, getattr(torch, spec.settings.dtype or "float32"))
    return loss


def conversion_for(spec: RunSpec, loss: Loss, dtype: torch.dtype) -> Conversion:
    float_targets = loss.kind in ("regression", "binary")
    return Conversion(dtype, float_targets, spec.settings.nan_as_missing)


def first_network(parts: Ingredients) -> ScaledModel:
    """The network that a run starts with. Collective."""
    spec, group = parts.spec, parts.runtime.group
    group.phase = "the first pass over the data"
    networks.survey_labels(parts.loss, parts.train, parts.valid, group)
    if not (source := spec.settings.init_from):
        return networks.new_network(spec, parts.model, parts.loss, parts.train, group)
    saved = group.run_on_root(lambda: model_file.read_model(source))
    try:
        network = model_file.rebuild(saved, spec, parts.model)
        require_fitting_rows(network, parts.loss, parts.train, group)
    except InputError as error:
        raise InputError(f"init_from {source} does not fit. {error}") from None
    return network


def require_columns(network: ScaledModel, inputs: tuple[Any, ...]) -> None:
    """The built-in model and the scaling take rows of one shape only."""
    if network.columns and isinstance(network.model, MLP):
        _require_shapes("takes", [column.shape for column in network.columns], inputs)
    elif network.scales:
        _require_shapes("takes", [s and s.mean.shape for s in network.input_scales], inputs)


def require_fitting_rows(network: ScaledModel, loss: Loss, loader: Loader, group: Group) -> None:
    """Scaling would silently broadcast rows of another shape than it knows. Collective."""
    model = network.model

    def check() -> None:
        if not (part := next(loader.sample(1), None)):
            return
        require_columns(network, part.inputs)
        if any(network.target_scales):
            _require_shapes(
                "gives", [s and s.mean.shape for s in network.target_scales], part.targets
            )
        elif isinstance(model, MLP) and loss.kind == "regression":
            _require_shapes("gives", model.output_shapes, part.targets)

    if isinstance(model, MLP) or network.scales:
        group.run_on_all(check)


def _require_shapes(verb: str, shapes: list[Any], members: tuple[Any, ...]) -> None:
    """A shape of None allows any."""
    found = [list(getattr(values, "shape", ())[1:]) for values in members]
    pairs = zip_longest(shapes, found[: len(shapes)])
    wanted = [theirs if ours is None else list(ours) for ours, theirs in pairs]
    if found != wanted:
        raise InputError(f"The model {verb} rows of shape {wanted}, and the data has {found}.")


def assemble(parts: Ingredients, network: ScaledModel) -> tuple[Job, list[str]]:
    """The job, and a description of each of its optimizers. Collective."""
    spec, (group, device, _, _) = parts.spec, parts.runtime
    settings, model = spec.settings, network.model
    for loader in filter(None, (parts.train, parts.valid)):
        require_fitting_rows(network, parts.loss, loader, group)
    network.to(device)
    if not model.training:  # parts that the user put in evaluation mode stay so
        model.train()
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    require_same_layout(group, tensors)
    broadcast_tensors(group, tensors)

    updates = group.bcast(parts.train.steps_per_epoch)
    assigned = build_optimizers(spec, parts.optimizers, model, group, updates)
    optimizers = [one.optimizer for one in assigned]
    rated = [o for o in optimizers if o.param_groups[0].get("lr") is not None]
    schedule = Schedule(spec["schedule"], rated, settings.warmup, settings.batch_step)
    forward = Forward(network, device, settings.precision)
    is_builtin = type(model) is MLP and parts.loss.kind != "own"
    folder = Path(settings.out) if settings.out else None
    best = (
        (OnDisk(folder) if settings.keep_best == "disk" else InMemory())
        if settings.patience
        else None
    )
    job = Job(
        group, forward, parts.loss, parts.train, parts.valid,
        _stepper(parts, forward, assigned), schedule,
        StopPolicy(settings.epochs, settings.rel_loss_tol, settings.patience),
        seed=None if is_builtin else settings.seed, max_n=settings.max_n,
        skips_nonfinite=settings.on_nonfinite == "skip", best=best,
    )  # fmt: skip
    _set_alarm(job, spec)
    return job, [one.description for one in assigned]


def _stepper(parts: Ingredients, forward: Forward, assigned: list[Assigned]) -> Stepper:
    settings, model = parts.spec.settings, forward.network.model
    optimizers = [one.optimizer for one in assigned]
    gathered = [optimizer for optimizer in optimizers if isinstance(optimizer, GatheredAdapter)]
    filters = [adapter for adapter in gathered if adapter.gathered.uses_jacobian]
    if filters and parts.loss.kind != "regression":
        raise InputError("The Kalman filter fits squared errors of a regression. Set loss to mse.")
    if settings.clip_grad and len(filters) == len(optimizers):
        raise InputError("The Kalman filter takes no clip_grad. Give it the key clip_norm.")

    by_loss: dict[str | None, list[torch.Tensor]] = {}
    for optimizer, name, _ in assigned:
        if optimizer not in filters:
            own = None if name == parts.loss.name else name
            by_loss.setdefault(own, []).extend(parameters_of(optimizer))
    objectives = [
        Objective(make_loss(parts.spec, name, parts.runtime) if name else parts.loss, parameters)
        for name, parameters in by_loss.items()
    ]
    flat = FlatGradients([p for o in objectives for p in o.parameters], parts.backend, NOTES)
    method = DenseBackpropagation if type(model) is MLP else Backpropagation
    differentiate = method(forward, parts.loss, objectives, gathered, flat)
    in_float16 = settings.precision == "float16"
    return Stepper(
        parts.runtime.group, differentiate, flat, optimizers,
        is_mean=parts.loss.is_mean, clip_grad=settings.clip_grad,
        scale=LossScale(2.0**10, adapts=True) if in_float16 else LossScale(),
        guarded=model if settings.on_nonfinite == "skip" else None,
    )  # fmt: skip


def _set_alarm(job: Job, spec: RunSpec) -> None:
    settings, deadline, save_every = spec.settings, math.inf, math.inf
    if settings.max_time:
        if not settings.out:
            raise InputError("max_time stops a run so that it can resume. Set out too.")
        deadline = (spec.started or time.monotonic()) + parse_duration(settings.max_time)
    if isinstance(settings.checkpoint_every, int):
        job.save_every_steps = settings.checkpoint_every
    elif settings.out and job.group.rank == 0:
        save_every = parse_duration(settings.checkpoint_every)
    job.interrupts = InterruptPolicy(deadline, save_every)
