"""Puts a job together: first the cheap parts that can be wrong, then the model around them."""

import math
import time
from pathlib import Path

import torch

from hpctrain.builders import models
from hpctrain.builders.fitness import require_fitting_rows
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.optimizers import Assigned, build_optimizers, main_loss, optimizer_choices
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.survey import Labels, survey_labels
from hpctrain.distributed.agreement import broadcast_tensors, require_same_layout
from hpctrain.distributed.exchange import FlatExchange
from hpctrain.errors import InputError
from hpctrain.loaders.loader import Loader
from hpctrain.models.base import traits_of
from hpctrain.models.scaled import ScaledModel, State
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
from hpctrain.train.job import Job
from hpctrain.train.policies import InterruptPolicy, StopPolicy
from hpctrain.train.step import LossScale, Stepper, StepStats
from hpctrain.units import parse_duration


class JobBuilder:
    """Making one opens the data and checks what is cheap to check. All of it is collective.

    Attributes:
        spec: With what the model decides filled in.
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
        dtype = models.dtype_for(spec.settings, self._model)
        spec = self.spec = spec.changed(dtype=models.setting_for(dtype))
        self._choices = optimizer_choices(spec)
        given = main_loss(spec, self._choices)
        self._loss = group.run_on_all(lambda: make_loss(given, spec.settings, runtime.device))
        if is_object(spec["schedule"]):
            raise InputError(f"This run was given the schedule {spec['schedule']}. Pass it again.")
        loaders = LoaderBuilder(spec, runtime, dtype, self._loss)
        self.train, self.valid = loaders.for_training(train, valid)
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
        saved = group.run_on_root(lambda: model_file.read_model(source))
        try:
            scaled = models.restore_model(saved, spec, self._model)
            require_fitting_rows(scaled, loss, self.train, group)
        except InputError as error:
            raise InputError(f"init_from {source} does not fit. {error}") from None
        return self._job(scaled, labels)

    def resumed_job(self, checkpoint: State) -> Job:
        job = self._job(models.restore_model(checkpoint["model"], self.spec, self._model))
        job.load_state_dict(checkpoint)
        return job

    def _job(self, scaled: ScaledModel, labels: Labels = ()) -> Job:
        spec, group, device = self.spec, self._group, self.runtime.device
        settings, model = spec.settings, scaled.model
        for loader in filter(None, (self.train, self.valid)):
            require_fitting_rows(scaled, self._loss, loader, group)
        scaled.to(device)
        if not model.training:  # parts that the user put in evaluation mode stay so
            model.train()
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        require_same_layout(group, tensors)
        broadcast_tensors(group, tensors)

        updates = group.bcast(self.train.steps_per_epoch)
        assigned = build_optimizers(spec, self._choices, model, group, updates)
        rated = [one.optimizer for one in assigned if one.has_rate]
        forward = Forward(scaled, device, settings.precision)
        task = Supervised(forward, self._loss, self.train.batching.roles.targets, labels)
        may_draw = traits_of(model).draws_random_numbers or self._loss.kind == "own"
        return Job(
            group=group,
            task=task,
            train=self.train,
            valid=self.valid,
            schedule=Schedule(spec["schedule"], rated, settings.warmup, settings.batch_step),
            stepper=self._stepper(task, assigned),
            optimizer_names=[one.description for one in assigned],
            stopping=StopPolicy(settings.epochs, settings.rel_loss_tol, settings.patience),
            interrupts=self._interrupts(),
            seed=settings.seed if may_draw else None,
            max_n=settings.max_n,
            skips_nonfinite=settings.on_nonfinite == "skip",
            best=_store_for_best(settings),
        )

    def _stepper(self, task: Task, assigned: list[Assigned]) -> Stepper:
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
            by_loss[name].parameters.extend(one.parameters)
        followers = list(by_loss.values())
        parameters = [parameter for some in followers for parameter in some.parameters]
        exchange = FlatExchange(parameters, self.backend, len(StepStats._fields))
        return Stepper(
            self._group,
            Backpropagation(task, followers, gathered, exchange),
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


def _store_for_best(settings: Settings) -> InMemory | None:
    if not settings.patience:
        return None
    if settings.keep_best == "disk":
        return OnDisk(Path(settings.out) if settings.out else None)
    return InMemory()
