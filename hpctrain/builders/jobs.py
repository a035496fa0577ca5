"""Puts a job together: first the cheap parts that can be wrong, then the model around them."""

import math
import time
from pathlib import Path

import torch

from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.base.units import parse_duration
from hpctrain.builders import models, subjects
from hpctrain.builders.data_scan import Labels, first_row, shared_schema, survey_labels
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.optimizers import (
    Assigned,
    build_optimizers,
    check_ownership,
    learned_by,
    needs_jacobian,
    optimizer_choices,
)
from hpctrain.builders.precision_checks import require_digits
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.shape_checks import require_fitting_rows
from hpctrain.builders.steps import actions_after_update, build_stepper
from hpctrain.builders.tasks import TaskBuilder, own_function
from hpctrain.distributed.broadcast import broadcast
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.randomness import seed_all
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.models.state import enter_training_mode, load_weights
from hpctrain.optim.schedule import Schedule, ScheduleContext
from hpctrain.optim.spec_parser import OptimizerLine
from hpctrain.parallel.gradient_hooks import warn_of_module_hooks
from hpctrain.parallel.parallel import Parallel
from hpctrain.parallel.replicas import Replicas
from hpctrain.runs import identity, model_file, upgrade
from hpctrain.runs.object_fingerprints import describe, describe_bound_numbers, describe_made
from hpctrain.runs.weights_file import read_weights
from hpctrain.settings.definitions import Settings
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.values import is_object
from hpctrain.train.average import MovingAverage
from hpctrain.train.best import BestInMemory, BestOnDisk
from hpctrain.train.cadence import EveryNSteps, EveryPass
from hpctrain.train.job import CallbackTimes, Job
from hpctrain.train.policies import InterruptPolicy, Monitor, StopPolicy


class JobBuilder:
    """Making one opens the data and checks what is cheap to check. All of it is collective.

    Attributes:
        spec: With what the model decides filled in.
        descriptions: What the user's objects and model were built with.
        made: The same for the optimizers and schedulers that functions have made for a job.
        order_version: Of the rows: an earlier one for a run that began in it.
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
        self._resumed_identity = group.run_on_root(lambda: identity.of_run_in(spec.settings.out))
        if self._resumed_identity:
            spec = spec.changed(**upgrade.former_values(spec.settings, self._resumed_identity))
        # The model comes first, because its file may register an optimizer. A built-in one is
        # None for now, as it needs the data.
        self._model = start.model if start else group.run_on_all(lambda: models.own_model(spec))
        self.descriptions = dict(spec.descriptions)
        self.made: State = {}
        if self._model is not None and not start and self._model is not spec["model"]:
            self.descriptions = describe("model", self._model) | self.descriptions
        dtype = models.dtype_for(spec.settings, self._model)
        spec = self.spec = spec.changed(dtype=models.setting_for(dtype))
        self._choices = optimizer_choices(spec)
        self._tasks = group.run_on_all(lambda: TaskBuilder(spec, self._choices, runtime.device))
        for role, made in (("loss", self._tasks.loss.module), ("objective", self._tasks.objective)):
            if isinstance(made, torch.nn.Module) and made is not spec[role]:
                self.descriptions = describe(role, made) | self.descriptions
        self._after_update = group.run_on_all(lambda: own_function(spec, "after_update"))
        if is_object(spec["schedule"]):
            raise InputError(f"This run was given the schedule {spec['schedule']}. Pass it again.")
        self.order_version = identity.order_version(self._resumed_identity)
        self._loaders = LoaderBuilder(
            spec, runtime, dtype, self._tasks.loss, order_version=self.order_version
        )
        self.train, self.valid = self._loaders.for_training(
            train, valid, needs_jacobian(self._choices)
        )
        self.backend = runtime.backend()

    def run_identity(self, with_data: bool = True) -> State:
        """Return what a resume must match. Without `with_data`, the data's values are left out."""
        choices, lines = self._choices.values(), None
        if all(isinstance(choice, OptimizerLine) for choice in choices):
            lines = "; ".join(map(str, choices))
        numbers = describe_bound_numbers(self.spec).items()
        stored_numbers = {key: value for key, value in numbers if key in self._resumed_identity}
        found = identity.of_spec(
            self.spec, lines, self.descriptions | stored_numbers, self.order_version
        )
        return found | identity.of_data(self._group, self.train, self.valid, with_data)

    def new_job(self, scaling_rows: Loader | None = None) -> Job:
        """At step 0. The scaling comes from all training rows, unless others are given."""
        if self._start:
            return self._job(self._start)
        spec, group, rows = self.spec, self._group, scaling_rows or self.train
        group.phase = "the first pass over the data"
        labels = self._labels()
        if not (source := spec.settings.init_from):
            return self._job(self._new_model(labels, rows), labels, is_new=True)
        if group.run_on_root(Path(source).is_file):
            saved = broadcast(group, group.run_on_all(lambda: _weights_on_root(source, group)))
        else:
            saved = model_file.read_on_root(group, source)
        is_plain = not {"format", "weights"} <= saved.keys()
        scaled = self._new_model(labels, rows) if is_plain else None
        try:
            if scaled:
                models.load_foreign_weights(scaled.model, saved, warns=group.rank == 0)
            else:
                saved = upgrade.model(saved)
                scaled = models.restore_model(saved, spec, self._model, resizes_buffers=False)
                _require_same_roles(saved["settings"], spec.settings, group)
                if group.rank == 0 and (changes := models.other_parts(saved, scaled.model)):
                    logger.warning(f"init_from was trained in another model: {changes}.")
            self._require_fit(scaled, self.train)
        except InputError as error:
            raise InputError(f"init_from {source} does not fit. {error}") from None
        return self._job(scaled, labels, is_new=is_plain)

    def resumed_job(self, checkpoint: State) -> Job:
        """It takes the weights out of `checkpoint`, so that they are not held twice."""
        scaled = models.restore_model(checkpoint["model"], self.spec, self._model)
        of_loss = checkpoint.pop("model")["loss"]
        job = self._job(scaled, trains_loss=of_loss is not None, resumes=True)
        if of_loss and job.task.criterion is not None:
            load_weights(job.task.criterion, of_loss)
        upgrade.name_trainable_flags(checkpoint, job.named_parameters())
        job.load_state_dict(checkpoint)
        return job

    def _labels(self) -> Labels:
        """An objective compares what it likes, so then only a built-in model's size needs them."""
        if not self._tasks.maps_inputs_to_targets and self._model is not None:
            return ()
        valid = self.valid and self._loaders.by_roles(self.valid)
        return survey_labels(
            self._tasks.loss, self._loaders.by_roles(self.train), valid, self._group
        )

    def _new_model(self, labels: Labels, rows: Loader) -> ScaledModel:
        spec, group, model, loss = self.spec, self._group, self._model, self._tasks.loss
        split = self._loaders.by_roles(rows)
        layout = subjects.new_layout(spec.settings, loss, lambda: shared_schema(split, group))
        if model is not None and models.is_lazy(model):
            one_call = subjects.framing(spec.settings).one_application(rows)
            self._call_once(ScaledModel(model, layout=layout), one_call)
        scaled = models.new_model(spec, model, layout, loss, labels, split, group)
        require_digits(scaled, rows, group)
        return scaled

    def _call_once(self, unscaled: ScaledModel, rows: Loader) -> None:
        """On the same row on all ranks, and on the CPU, where a seed gives the same weights."""
        row = first_row(self._loaders.for_task(rows, unscaled), self._group)
        seed_all(self.spec.settings.seed)
        self._tasks.task(unscaled, rows).initialize(row)
        models.empty_unused_layers(unscaled.model)

    def _require_fit(self, scaled: ScaledModel, loader: Loader) -> None:
        """An objective's own calls of a user's model are checked as they come."""
        if self._tasks.maps_inputs_to_targets or self._model is None:
            require_fitting_rows(
                scaled, self._tasks.loss, self._loaders.by_roles(loader), self._group
            )

    def _job(
        self,
        scaled: ScaledModel,
        labels: Labels = (),
        trains_loss: bool = True,
        is_new: bool = False,
        resumes: bool = False,
    ) -> Job:
        spec, group = self.spec, self._group
        settings, model = spec.settings, scaled.model
        for loader in filter(None, (self.train, self.valid)):
            self._require_fit(scaled, loader)
        train, valid = self._loaders.for_model(scaled, self.train, self.valid)
        scaled.to(self.runtime.device)
        enter_training_mode(model)
        checks = {"checks_scaling": is_new and self._model is not None, "warns": group.rank == 0}
        task = self._tasks.task(scaled, train, labels, **checks)
        modules = {"": model} | ({} if task.criterion is None else {"loss": task.criterion})
        for module in modules.values():
            Parallel.place(module, self.runtime.device, group)

        cadence = EveryPass() if spec.epoch_steps is None else EveryNSteps(spec.epoch_steps)
        updates = group.allgather(cadence.steps_per_epoch(train.steps_per_epoch))
        of_loss = learned_by(task.criterion, model) if trains_loss else {}
        assigned = build_optimizers(spec, self._choices, model, of_loss, group, updates[0])
        made = [one.optimizer for one in assigned]
        self.made = describe_made("optimizer", spec["optimizer"], made)
        average = None if settings.ema is None else MovingAverage(model, settings.ema)
        monitor = self._tasks.monitor(self.valid is not None, group.rank == 0, resumes)
        schedule = self._schedule(assigned, max(filter(None, updates), default=1), monitor)
        self.made |= describe_made("schedule", spec["schedule"], schedule.schedulers)
        others = [*task.own_code(), self._after_update, *schedule.schedulers]
        replicas = Replicas(group, modules, [one.optimizer for one in assigned], others, average)
        if group.rank == 0:
            warn_of_module_hooks(model)
        check_ownership(replicas.named_parameters(), assigned, group)
        callbacks = self._callback_times()
        with spec.code.in_use():  # An optimizer's line may name a loss.
            stepper = build_stepper(
                settings,
                task,
                assigned,
                self.backend,
                train.batching,
                is_exposed=self._is_exposed(any(callbacks)),
                is_watched=any(callbacks) or self._after_update is not None,
                after_update=actions_after_update(
                    self._after_update, model, replicas, average, settings.seed
                ),
            )
        return Job(
            group=group,
            task=task,
            train=train,
            valid=valid,
            cadence=cadence,
            schedule=schedule,
            stepper=stepper,
            replicas=replicas,
            callbacks=callbacks,
            optimizer_names=[one.description for one in assigned],
            average=average,
            metrics=self._tasks.metrics,
            monitor=monitor,
            stopping=StopPolicy(
                settings.epochs, settings.rel_loss_tol, settings.patience, spec.should_continue
            ),
            interrupts=self._interrupts(),
            seed=settings.seed if task.draws_random_numbers or settings.slices else None,
            max_n=settings.max_n,
            skips_nonfinite=settings.on_nonfinite == "skip",
            best=_store_for_best(settings),
        )

    def _schedule(self, assigned: list[Assigned], updates: int, monitor: Monitor) -> Schedule:
        settings, rated = self.spec.settings, [one.optimizer for one in assigned if one.has_rate]
        mode = ("max" if monitor.more_is_better else "min") if monitor.is_chosen else None
        course = ScheduleContext(
            settings.warmup, settings.batch_step, settings.epochs, updates, mode
        )
        return Schedule(self.spec["schedule"], rated, course)

    def _is_exposed(self, to_callbacks: bool) -> bool:
        """Whether any code of the user's can reach the model."""
        has_code = self._tasks.objective is not None or self._after_update is not None
        return self._model is not None or bool(self.spec.objects) or has_code or to_callbacks

    def _callback_times(self) -> CallbackTimes:
        """Those of rank 0. Step callbacks get no model, and so need another way to reach it."""
        spec = self.spec
        may_edit = spec.step_callbacks and self._is_exposed(bool(spec.epoch_callbacks))
        steps = spec.settings.cb_freq if may_edit else 0
        return self._group.bcast(CallbackTimes(steps, bool(spec.epoch_callbacks)))

    def _interrupts(self) -> InterruptPolicy:
        settings, deadline = self.spec.settings, math.inf
        if settings.max_time:
            if not settings.out:
                raise InputError("max_time stops a run so that it can resume. Set out too.")
            deadline = (self.spec.started or time.monotonic()) + parse_duration(settings.max_time)
        if isinstance(settings.checkpoint_every, int):
            return InterruptPolicy(
                self.runtime.pace, deadline, save_steps=settings.checkpoint_every
            )
        if settings.out and self._group.rank == 0:
            return InterruptPolicy(
                self.runtime.pace, deadline, save_seconds=parse_duration(settings.checkpoint_every)
            )
        return InterruptPolicy(self.runtime.pace, deadline)


def _weights_on_root(source: str, group: Group) -> State | None:
    return None if group.rank else read_weights(Path(source))


def _require_same_roles(saved: State, settings: Settings, group: Group) -> None:
    """Weights that start a run were learned for certain fields, in a certain model."""
    for name in ("inputs", "targets"):
        theirs, ours = saved[name], getattr(settings, name)
        if theirs != ours and sorted(theirs) == sorted(ours):
            raise InputError(f"It was trained with the {name} {listing(theirs)}, in that order.")
    for name in ("grid_axes", "residual"):
        if bool(theirs := saved[name]) != bool(getattr(settings, name)):
            raise InputError(
                f"It was trained {'with' if theirs else 'without'} {name}. Do the same."
            )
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


def _store_for_best(settings: Settings) -> BestInMemory | None:
    if not settings.patience:
        return None
    if settings.keep_best == "disk":
        return BestOnDisk(Path(settings.out) if settings.out else None)
    return BestInMemory()
