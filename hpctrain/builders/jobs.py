"""Puts a job together: first the cheap parts that can be wrong, then the model around them."""

import math
import time
from pathlib import Path

import torch

from hpctrain.builders import models
from hpctrain.builders.descriptions import describe
from hpctrain.builders.fitness import require_fitting_rows
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.optimizers import (
    Assigned,
    build_optimizers,
    check_ownership,
    learned_by,
    main_loss,
    optimizer_choices,
)
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.survey import Labels, survey_labels
from hpctrain.distributed.exchange import FlatExchange
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError, listing
from hpctrain.loaders.loader import Loader
from hpctrain.log import logger
from hpctrain.models.base import traits_of
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.models.state import leave_evaluation_mode, load_weights
from hpctrain.optim.adapter import GatheredAdapter
from hpctrain.optim.schedule import Schedule
from hpctrain.runs import model_file
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.schema import Settings
from hpctrain.settings.values import is_object
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.task import Supervised, Task
from hpctrain.train.best import InMemory, OnDisk
from hpctrain.train.gradients import Backpropagation, Followers
from hpctrain.train.job import CallbackTimes, Job
from hpctrain.train.policies import InterruptPolicy, StopPolicy
from hpctrain.train.replicas import Replicas, start_alike
from hpctrain.train.step import LossScale, Stepper, StepStats
from hpctrain.units import parse_duration


class JobBuilder:
    """Making one opens the data and checks what is cheap to check. All of it is collective.

    Attributes:
        spec: With what the model decides filled in.
        descriptions: What the user's objects and model were built with.
    """

    def __init__(
        self,
        spec: RunSpec,
        runtime: Runtime,
        train: object = None,
        valid: object = None,
        start: ScaledModel | None = None,
    ) -> None:
        self.runtime, self._start = runtime, start
        group = self._group = runtime.group
        # The model comes first, because its file may register an optimizer. A built-in one is
        # None for now, as it needs the data.
        self._model = start.model if start else group.run_on_all(lambda: models.own_model(spec))
        self.descriptions = dict(spec.descriptions)
        if self._model is not None and not start:
            self.descriptions = describe("model", self._model) | self.descriptions
        dtype = models.dtype_for(spec.settings, self._model)
        spec = self.spec = spec.changed(dtype=models.setting_for(dtype))
        self._choices = optimizer_choices(spec)
        given = main_loss(spec, self._choices)
        self._loss = group.run_on_all(lambda: make_loss(given, spec.settings, runtime.device))
        if is_object(spec["schedule"]):
            raise InputError(f"This run was given the schedule {spec['schedule']}. Pass it again.")
        self._loaders = LoaderBuilder(spec, runtime, dtype, self._loss)
        self.train, self.valid = self._loaders.for_training(train, valid)
        self.backend = runtime.backend()

    def new_job(self, scaling_rows: Loader | None = None) -> Job:
        """At step 0. The scaling comes from all training rows, unless others are given."""
        if self._start:
            return self._job(self._start)
        spec, group, loss = self.spec, self._group, self._loss
        group.phase = "the first pass over the data"
        labels = survey_labels(loss, self.train, self.valid, group)
        if not (source := spec.settings.init_from):
            rows = scaling_rows or self.train
            return self._job(models.new_model(spec, self._model, loss, labels, rows, group), labels)
        saved = model_file.read_on_root(group, source)
        try:
            scaled = models.restore_model(saved, spec, self._model, resizes_buffers=False)
            _require_same_roles(saved["settings"], spec.settings, group)
            require_fitting_rows(scaled, loss, self.train, group)
        except InputError as error:
            raise InputError(f"init_from {source} does not fit. {error}") from None
        return self._job(scaled, labels)

    def resumed_job(self, checkpoint: State) -> Job:
        """It takes the weights out of `checkpoint`, so that they are not held twice."""
        scaled = models.restore_model(checkpoint["model"], self.spec, self._model)
        of_loss = checkpoint.pop("model").get("loss")  # version 1 neither trained nor saved it
        if of_loss and self._loss.module is not None:
            load_weights(self._loss.module, of_loss)
        job = self._job(scaled, trains_loss=of_loss is not None)
        job.load_state_dict(checkpoint)
        return job

    def _job(self, scaled: ScaledModel, labels: Labels = (), trains_loss: bool = True) -> Job:
        spec, group, device = self.spec, self._group, self.runtime.device
        settings, model = spec.settings, scaled.model
        for loader in filter(None, (self.train, self.valid)):
            require_fitting_rows(scaled, self._loss, loader, group)
        self.train, self.valid = self._loaders.for_model(scaled, self.train, self.valid)
        scaled.to(device)
        leave_evaluation_mode(model)
        modules = {"": model} | ({} if self._loss.module is None else {"loss": self._loss.module})
        for module in modules.values():
            start_alike(group, module)

        updates = group.bcast(self.train.steps_per_epoch)
        of_loss = learned_by(self._loss, model) if trains_loss else {}
        assigned = build_optimizers(spec, self._choices, model, of_loss, group, updates)
        replicas = Replicas(group, modules, [one.optimizer for one in assigned])
        check_ownership(replicas.named_parameters(), assigned, group)
        rated = [one.optimizer for one in assigned if one.has_rate]
        forward = Forward(scaled, device, settings.precision)
        task = Supervised(forward, self._loss, self.train.batching.roles.targets, labels)
        may_draw = traits_of(model).draws_random_numbers or self._loss.kind == "own"
        conversion = self.train.batching.conversion.for_model(scaled)
        callbacks = self._callback_times()
        return Job(
            group=group,
            task=task,
            train=self.train.converting(conversion),
            valid=self.valid.converting(conversion) if self.valid else None,
            schedule=Schedule(spec["schedule"], rated, settings.warmup, settings.batch_step),
            stepper=self._stepper(task, assigned, self._is_exposed(any(callbacks))),
            replicas=replicas,
            callbacks=callbacks,
            optimizer_names=[one.description for one in assigned],
            stopping=StopPolicy(settings.epochs, settings.rel_loss_tol, settings.patience),
            interrupts=self._interrupts(),
            seed=settings.seed if may_draw else None,
            max_n=settings.max_n,
            skips_nonfinite=settings.on_nonfinite == "skip",
            best=_store_for_best(settings),
        )

    def _is_exposed(self, to_callbacks: bool) -> bool:
        """Whether any code of the user's can reach the model."""
        return self._model is not None or bool(self.spec.objects) or to_callbacks

    def _callback_times(self) -> CallbackTimes:
        """Those of rank 0. Step callbacks get no model, and so need another way to reach it."""
        spec = self.spec
        may_edit = spec.step_callbacks and self._is_exposed(bool(spec.epoch_callbacks))
        steps = spec.settings.cb_freq if may_edit else 0
        return self._group.bcast(CallbackTimes(steps, bool(spec.epoch_callbacks)))

    def _stepper(self, task: Task, assigned: list[Assigned], is_exposed: bool) -> Stepper:
        settings, loss = self.spec.settings, self._loss
        optimizers = [one.optimizer for one in assigned]
        gathered = [optimizer for optimizer in optimizers if isinstance(optimizer, GatheredAdapter)]
        filters = [adapter for adapter in gathered if adapter.gathered.uses_jacobian]
        if filters and loss.kind != "regression":
            raise InputError(
                "The Kalman filter fits squared errors of a regression. Set loss to mse."
            )
        if settings.clip_grad and len(filters) == len(optimizers):
            raise InputError("The Kalman filter takes no clip_grad. Give it the key clip_norm.")

        by_loss: dict[str | None, Followers] = {}
        for one in assigned:
            if one.optimizer in filters:
                continue
            name = None if one.loss_function == loss.name else one.loss_function
            if name not in by_loss:
                own = make_loss(name, settings, self.runtime.device) if name else loss
                by_loss[name] = Followers(own, [])
            by_loss[name].optimizers.append(one.optimizer)
        followers = list(by_loss.values())
        parameters = [parameter for some in followers for parameter in some.parameters]
        exchange = FlatExchange(parameters, self.backend, len(StepStats._fields))
        return Stepper(
            self._group,
            Backpropagation(task, followers, gathered, exchange, is_exposed),
            exchange,
            optimizers,
            is_mean=loss.is_mean,
            clip_grad=settings.clip_grad,
            scale=LossScale(2.0**10, adapts=True)
            if settings.precision == "float16"
            else LossScale(),
            guarded=task.forward.scaled.model if settings.on_nonfinite == "skip" else None,
        )

    def _interrupts(self) -> InterruptPolicy:
        settings, deadline = self.spec.settings, math.inf
        if settings.max_time:
            if not settings.out:
                raise InputError("max_time stops a run so that it can resume. Set out too.")
            deadline = (self.spec.started or time.monotonic()) + parse_duration(settings.max_time)
        if isinstance(settings.checkpoint_every, int):
            return InterruptPolicy(deadline, save_steps=settings.checkpoint_every)
        if settings.out and self._group.rank == 0:
            return InterruptPolicy(deadline, save_seconds=parse_duration(settings.checkpoint_every))
        return InterruptPolicy(deadline)


def make_loss(given: object, settings: Settings, device: torch.device) -> Loss:
    return Loss(given, settings.reduction, device, getattr(torch, settings.dtype or "float32"))


def _require_same_roles(saved: State, settings: Settings, group: Group) -> None:
    """Weights that start a run were learned for certain fields, in a certain model."""
    for name in ("inputs", "targets"):
        theirs, ours = saved[name], getattr(settings, name)
        if theirs != ours and sorted(theirs) == sorted(ours):
            raise InputError(f"It was trained with the {name} {listing(theirs)}, in that order.")
    if group.rank:
        return
    if saved["model_args"] != settings.model_args:
        logger.warning(
            f"init_from was trained with the model_args {saved['model_args']}, and this run has "
            f"{settings.model_args}. It may start from another function."
        )
    if saved["standardize"] != settings.standardize:
        logger.warning(
            f"init_from was trained with standardize {str(saved['standardize']).lower()}. Its "
            "weights need that, so it holds for this run too."
        )


def _store_for_best(settings: Settings) -> InMemory | None:
    if not settings.patience:
        return None
    if settings.keep_best == "disk":
        return OnDisk(Path(settings.out) if settings.out else None)
    return InMemory()
