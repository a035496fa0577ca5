"""Builds a `Job` from a spec: first the cheap parts that can be wrong, then the model."""

from functools import partial
from itertools import chain

import torch

from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.builders import init_from, models, policies, subjects
from hpctrain.builders.data_scan import Labels, show_data_to, survey_labels
from hpctrain.builders.files.first_files import FirstFiles
from hpctrain.builders.files.following import GrowingFiles
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.optimizers import (
    Assigned,
    build_optimizers,
    check_ownership,
    imported_choices,
    learned_by,
    needs_jacobian,
    runs_own_code,
)
from hpctrain.builders.precision_checks import require_digits
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.shape_checks import require_fitting_rows
from hpctrain.builders.sharding import Placement
from hpctrain.builders.steps import actions_after_update, build_stepper
from hpctrain.builders.tasks import TaskBuilder, own_function
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import moved_to
from hpctrain.loaders.randomness import seed_all
from hpctrain.models.meta_device import meta_tensors
from hpctrain.models.protocols import readapts_to_data, shares_on_node
from hpctrain.models.scaled import ScaledModel, State
from hpctrain.models.state import enter_training_mode, load_weights
from hpctrain.optim.schedule import Schedule, ScheduleContext
from hpctrain.optim.spec_parser import OptimizerLine
from hpctrain.parallel.gradient_hooks import warn_of_module_hooks
from hpctrain.parallel.parallel import Parallel
from hpctrain.parallel.replicas import Replicas
from hpctrain.runs import identity, upgrade
from hpctrain.runs.object_fingerprints import describe, describe_bound_numbers, describe_made
from hpctrain.settings.definitions import is_free
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.values import is_object
from hpctrain.train.average import MovingAverage
from hpctrain.train.describing import first_row, shared_schema
from hpctrain.train.job import CallbackTimes, Job
from hpctrain.train.policies import Monitor
from hpctrain.train.supply import Supply


class JobBuilder:
    """Builds a `Job` in two stages. All its public methods are collective.

    Creating the builder opens the data and makes the checks that are cheap. `new_job` or
    `resumed_job` then builds the model and everything around it. Without `waits`, a run that
    follows its data gives up soon if there is none yet.

    Attributes:
        divides_model: Whether each rank holds only a share of the model.
        files: The data that the run begins with, and the record of its files.
        spec: The given spec, with the settings that the model decides filled in.
        made: A description of the optimizers and schedulers that the user's functions have made
            for the latest job.
    """

    def __init__(
        self,
        spec: RunSpec,
        runtime: Runtime,
        train: object = None,
        valid: object = None,
        start: ScaledModel | None = None,
        waits: bool = True,
    ) -> None:
        self.runtime, self._start = runtime, start
        group = self._group = runtime.group
        self._resumed_identity = group.run_on_root(lambda: identity.of_run_in(spec.settings.out))
        if self._resumed_identity:
            spec = spec.changed(**upgrade.former_values(spec.settings, self._resumed_identity))
        # The model comes first, because its file may register an optimizer. A built-in one is
        # None for now, as it needs the data.
        self._model = start.model if start else group.run_on_all(lambda: models.own_model(spec))
        if shares_on_node(self._model) and group.size > 1:
            self._model.share_on_node(group.allgather_on_node)
        dtype = models.dtype_for(spec.settings, self._model)
        spec = self.spec = spec.changed(dtype=models.setting_for(dtype))
        self._choices = group.run_on_all(lambda: imported_choices(spec))
        self._placement = Placement(spec, runtime)
        self._placement.require_possible(self._model, self._choices.values())
        self.divides_model = self._placement.divides(self._model)
        self._tasks = group.run_on_all(lambda: TaskBuilder(spec, self._choices, runtime.device))
        self._descriptions = self._describe_objects()
        self.made: State = {}
        self._after_update = group.run_on_all(lambda: own_function(spec, "after_update"))
        if is_object(spec["schedule"]):
            raise InputError(f"This run was given the schedule {spec['schedule']}. Pass it again.")
        self._order_version = identity.order_version(self._resumed_identity)
        self._loaders = LoaderBuilder(
            spec, runtime, dtype, self._tasks.loss, order_version=self._order_version
        )
        open_data = partial(
            self._loaders.for_training, needs_jacobian=needs_jacobian(self._choices)
        )
        self.files = FirstFiles(spec.settings, group, self._loaders, open_data)
        if self._resumed_identity:
            self.files.open_again(train, valid)
        else:
            self.files.open_anew(train, valid, spec.earlier_files, waits)
        self.train, self.valid = self.files.train, self.files.valid
        self.backend = runtime.backend("torch" if self.divides_model else None)

    def outline(self) -> torch.nn.Module:
        """Return the user's model as it was made, or the built-in one without any memory."""
        if self._model is None:
            return models.outline_of_builtin(self.spec.settings)
        return self._model

    def run_identity(self, with_data: bool = True) -> State:
        """Return what a resume must match. Without `with_data`, the data's values are left out."""
        choices, lines = self._choices.values(), None
        if all(isinstance(choice, OptimizerLine) for choice in choices):
            lines = "; ".join(map(str, choices))
        found = identity.of_spec(self.spec, lines, self._descriptions, self._order_version)
        return found | identity.of_data(self._group, self.train, self.valid, with_data)

    def new_job(self, scaling_rows: Loader | None = None) -> Job:
        """Return a job at step 0, scaled by all training rows unless other rows are given."""
        spec, group, rows = self.spec, self._group, scaling_rows or self.train
        if self._start:
            subjects.require_trained_units(spec.settings, self._start, self.train)
            self._match_and_adapt_gaps(self._start, rows)
            self._readapt(self._start, rows)
            self._placement.place(self._start.model)
            return self._job(self._start)
        group.phase = "the first pass over the data"
        labels = self._labels()
        if not (source := spec.settings.init_from):
            return self._job(self._new_model(labels, rows), labels, is_new=True)
        load = subjects.foreign_start(spec.settings)
        saved = {} if load else init_from.read(source, group, self.divides_model)
        is_plain = init_from.is_plain_state_dict(saved)
        scaled = self._new_model(labels, rows, is_loaded=True) if is_plain else None
        try:
            if scaled and load:
                group.run_on_all(partial(load, scaled.model, group.rank == 0))
            elif scaled:
                models.load_foreign_weights(scaled.model, saved, warns=group.rank == 0)
            else:
                scaled = init_from.restored_model(saved, spec, self._model, group, self._placement)
                subjects.require_trained_units(spec.settings, scaled, self.train)
            self._require_fit(scaled, self.train)
        except InputError as error:
            raise InputError(f"init_from {source} does not fit. {error}") from None
        if not is_plain:
            self._match_and_adapt_gaps(scaled, rows)
        self._readapt(scaled, rows)
        return self._job(scaled, labels, is_new=is_plain)

    def resumed_job(self, checkpoint: State) -> Job:
        """Return the job of a checkpoint.

        The weights are removed from `checkpoint`, so that they are not held twice.
        """
        scaled = models.restore_model(
            checkpoint["model"], self.spec, self._model, placement=self._placement
        )
        of_loss = checkpoint.pop("model")["loss"]
        job = self._job(scaled, trains_loss=of_loss is not None, resumes=True)
        if of_loss and job.task.criterion is not None:
            load_weights(job.task.criterion, of_loss)
        upgrade.name_trainable_flags(checkpoint, job.named_parameters())
        job.load_state_dict(checkpoint)
        return job

    def _match_and_adapt_gaps(self, scaled: ScaledModel, rows: Loader) -> None:
        if scaled.leaves_gaps:  # Matching may read the data again.
            self._adapt_gaps(scaled, self._loaders.as_trained(scaled, rows))

    def _adapt_gaps(self, scaled: ScaledModel, rows: Loader) -> None:
        if scaled.leaves_gaps:
            models.adapt_gaps(scaled, self.spec.settings, self._loaders.by_roles(rows), self._group)

    def _readapt(self, scaled: ScaledModel, rows: Loader) -> None:
        """Show a trained model its new data, unless no epoch will train it on that."""
        if not (readapts_to_data(model := scaled.model) and self.spec.settings.epochs):
            return
        if not self.divides_model:
            rows = self._loaders.by_roles(self._loaders.as_trained(scaled, rows))
            show_data_to(model, model.readapt_to_data, rows, self._group)
        elif self._group.rank == 0:
            logger.warning("A sharded model keeps the range and the scaling of its earlier data.")

    def _describe_objects(self) -> State:
        """Describe the user's objects: those that were given, and those that their code made."""
        spec, found = self.spec, dict(self.spec.descriptions)
        made = {"loss": self._tasks.loss.module, "objective": self._tasks.objective}
        if not self._start:
            made = {"model": self._model, **made}
        for role, module in made.items():
            if isinstance(module, torch.nn.Module) and module is not spec[role]:
                found = describe(role, module) | found
        numbers = describe_bound_numbers(spec).items()
        return found | {key: value for key, value in numbers if key in self._resumed_identity}

    def _labels(self) -> Labels:
        """Survey the targets' labels. With an objective, only a built-in model needs them."""
        if not self._tasks.maps_inputs_to_targets and self._model is not None:
            return ()
        valid = self._loaders.by_roles(self.valid) if self.valid else None
        return survey_labels(
            self._tasks.loss, self._loaders.by_roles(self.train), valid, self._group
        )

    def _new_model(self, labels: Labels, rows: Loader, is_loaded: bool = False) -> ScaledModel:
        spec, group, model, loss = self.spec, self._group, self._model, self._tasks.loss
        split = self._loaders.by_roles(rows)
        layout = subjects.new_layout(spec.settings, loss, lambda: shared_schema(split, group))
        if model is not None and meta_tensors(model):
            self._placement.place(model)
            if not is_loaded:
                self._placement.initialise(model)
        if model is not None and models.is_lazy(model):
            one_call = subjects.framing(spec.settings).one_application(rows)
            self._call_once(models.unscaled_model(spec, model, layout), one_call)
        scaled = models.new_model(spec, model, layout, loss, labels, split, group)
        require_digits(scaled, rows, group)
        self._placement.place(scaled.model)
        return scaled

    def _call_once(self, unscaled: ScaledModel, rows: Loader) -> None:
        """Give a lazy model its shapes by calling it on one row.

        All ranks use the same row. The call runs where the model lies, which is mostly the CPU,
        so that a seed gives the same weights as in a run without a GPU.
        """
        row = first_row(self._loaders.for_task(rows, unscaled), self._group)
        task = self._tasks.task(unscaled, rows)
        device = task.forward.device = _device_of(unscaled.model)
        around = (task.criterion, task.loss.function)
        losses = torch.nn.ModuleList(one for one in around if isinstance(one, torch.nn.Module))
        unscaled.to(device)
        losses.to(device)
        seed_all(self.spec.settings.seed)
        task.initialize(moved_to(device, row))
        losses.to(self.runtime.device)
        models.empty_unused_layers(unscaled.model)

    def _require_fit(self, scaled: ScaledModel, loader: Loader) -> None:
        """Refuse rows that do not fit the model. An objective's calls are checked as they come."""
        if self._tasks.maps_inputs_to_targets or self._model is None:
            rows = self._loaders.by_roles(self._loaders.as_trained(scaled, loader))
            require_fitting_rows(scaled, self._tasks.loss, rows, self._group)

    def _job(
        self,
        scaled: ScaledModel,
        labels: Labels = (),
        trains_loss: bool = True,
        is_new: bool = False,
        resumes: bool = False,
    ) -> Job:
        """Build a job around a model: its data and task, its optimizers, its step, its policies."""
        spec, group = self.spec, self._group
        settings, model = spec.settings, scaled.model
        for loader in filter(None, (self.train, self.valid)):
            self._require_fit(scaled, loader)
        train, valid = self._loaders.for_model(scaled, self.train, self.valid)
        scaled.to(self.runtime.device)
        if (parts := enter_training_mode(model)) and group.rank == 0:
            logger.warning(
                f"These parts of the model are trained in evaluation mode: {listing(parts, 4)}. So "
                "their dropout, BatchNorm statistics and activation checkpointing are off. To "
                "turn those on, call train() on the model after building it."
            )
        checks = {"checks_scaling": is_new and self._model is not None, "warns": group.rank == 0}
        task = self._tasks.task(scaled, train, labels, **checks)
        modules = {"": model} | ({} if task.criterion is None else {"loss": task.criterion})
        for module in modules.values():
            Parallel.place(module, self.runtime.device, group)

        cadence = policies.cadence_for(settings)
        epoch_lengths = group.allgather(cadence.steps_per_epoch(train.steps_per_pass))
        of_loss = learned_by(task.criterion, model) if trains_loss else {}
        assigned = build_optimizers(spec, self._choices, model, of_loss, group, epoch_lengths[0])
        optimizers = [one.optimizer for one in assigned]
        self.made = describe_made("optimizer", spec["optimizer"], optimizers)
        average = None if settings.ema is None else MovingAverage(model, settings.ema)
        monitor = self._tasks.monitor(self.valid is not None, group.rank == 0, resumes)
        schedule = self._schedule(assigned, max(filter(None, epoch_lengths), default=1), monitor)
        self.made |= describe_made("schedule", spec["schedule"], schedule.schedulers)

        others = [*task.own_code(), self._after_update, *schedule.schedulers]
        replicas = Replicas(group, modules, optimizers, others, average)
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
            supply=self._supply(scaled, train, valid),
            cadence=cadence,
            schedule=schedule,
            stepper=stepper,
            replicas=replicas,
            callbacks=callbacks,
            optimizer_names=[one.description for one in assigned],
            average=average,
            metrics=self._tasks.metrics_for(scaled, monitor),
            monitor=monitor,
            stopping=policies.stop_policy(spec),
            interrupts=policies.interrupt_policy(spec, self.runtime),
            seed=settings.seed if task.draws_random_numbers or settings.slices else None,
            max_n=settings.max_n,
            skips_nonfinite=settings.on_nonfinite == "skip",
            best=policies.store_for_best(settings),
            saves=bool(settings.out),
            may_change={name: value for name, value in settings if is_free(name)},
        )

    def _supply(self, scaled: ScaledModel, train: Loader, valid: Loader | None) -> Supply:
        settings, record = self.spec.settings, self.files.record
        if not (record and (settings.follow or record.is_followed)):
            return Supply(train, valid)
        return GrowingFiles(
            train,
            valid,
            scaled,
            self.files,
            self._loaders,
            settings,
            self._group,
            partial(self._adapt_gaps, scaled),
        )

    def _schedule(self, assigned: list[Assigned], updates: int, monitor: Monitor) -> Schedule:
        settings, rated = self.spec.settings, [one.optimizer for one in assigned if one.has_rate]
        mode = None
        if monitor.is_chosen:
            mode = "max" if monitor.more_is_better else "min"
        context = ScheduleContext(
            settings.warmup, settings.batch_step, settings.epochs, updates, mode
        )
        return Schedule(self.spec["schedule"], rated, context)

    def _is_exposed(self, to_callbacks: bool) -> bool:
        """Whether any code of the user's can reach the model."""
        has_code = self._tasks.objective is not None or self._after_update is not None
        has_code = has_code or self.spec.settings.constraint is not None or runs_own_code(self.spec)
        return self._model is not None or bool(self.spec.objects) or has_code or to_callbacks

    def _callback_times(self) -> CallbackTimes:
        """Return the times at which rank 0's callbacks may change the model, on all ranks.

        Step callbacks are not given the model, so they count only if other code exposes it.
        """
        spec = self.spec
        may_edit = spec.step_callbacks and self._is_exposed(bool(spec.epoch_callbacks))
        steps = spec.settings.cb_freq if may_edit else 0
        return self._group.bcast(CallbackTimes(steps, bool(spec.epoch_callbacks)))


def _device_of(module: torch.nn.Module) -> torch.device:
    """Return the GPU to which the user has moved a module, or else the CPU."""
    tensors = chain(module.parameters(), module.buffers())
    return next((one.device for one in tensors if one.device.type != "cpu"), torch.device("cpu"))
