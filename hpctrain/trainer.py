"""The Python interface for training, evaluating, predicting and loading models."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

from torch import nn

from hpctrain.base.errors import InputError
from hpctrain.builders import models, subjects
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.optimizers import optimizer_choices
from hpctrain.builders.runtime import running
from hpctrain.builders.shape_checks import require_fitting_rows
from hpctrain.builders.tasks import TaskBuilder
from hpctrain.distributed.failure import failing_together
from hpctrain.distributed.shares import gathered
from hpctrain.distributed.startup import join
from hpctrain.loaders.randomness import borrowing_generators
from hpctrain.models.constraint import Constraint
from hpctrain.models.library_model import LibraryModel
from hpctrain.models.scaled import ScaledModel, State, dtype_of
from hpctrain.models.state import load_weights, weights_of
from hpctrain.runs import file_record, model_file
from hpctrain.runs.object_fingerprints import training
from hpctrain.settings.checking import overlaid
from hpctrain.settings.field_names import with_other_inputs
from hpctrain.settings.importing import Importer, all_importers
from hpctrain.settings.run_spec import Callback, RunSpec
from hpctrain.settings.unused import warn_of_idle_settings, warn_of_other_ranks
from hpctrain.settings.user_code import Code
from hpctrain.settings.values import is_object
from hpctrain.tasks.task import StepIndex
from hpctrain.train.evaluation import evaluate
from hpctrain.train.progress import History
from hpctrain.workflows.fitting import fit
from hpctrain.workflows.loading import Runs, as_one, load_runs, trained_model, will_shard
from hpctrain.workflows.predicting import EnsemblePrediction, Outputs, for_predicting, predict

Model = nn.Module | Callable[..., nn.Module] | str


class DistributedTrainer:
    """Trains a model on all ranks that the launcher started, or on one without a launcher.

    Every rank makes one and calls the same methods, which are all collective.

    Args:
        model: A module, a factory of one, a name as in the setting, or DeepChem's TorchModel.
        comm: An mpi4py communicator, to train on its ranks alone.
        transform: Takes a training batch (inputs, target) and returns one.
        collate_fn: Joins a list of a Dataset's items into a batch.
        step_callbacks: Called with (train_loss, learning_rate, gradient_norm).
        epoch_callbacks: Called with (epoch, train_loss, test_loss, learning_rate, model, data).
            A parameter `metrics` gets the epoch's named numbers. StopIteration ends the run.
        train_callbacks: Called with (epoch, best_epoch, best_loss, max_epochs_reached, history).
        **settings: Any setting. Those that name code also take the objects themselves.

    Attributes:
        rank: This rank.
        size: The number of ranks.
    """

    def __init__(
        self,
        model: Model = "mlp",
        *,
        comm: object = None,
        transform: Callback | None = None,
        collate_fn: Callback | None = None,
        step_callbacks: Sequence[Callback] | Callback = (),
        epoch_callbacks: Sequence[Callback] | Callback = (),
        train_callbacks: Sequence[Callback] | Callback = (),
        **settings: object,
    ) -> None:
        self._group = join(comm)
        self.rank, self.size = self._group.rank, self._group.size
        self._scaled: ScaledModel | None = None
        self._loss_state: State = {}
        self._reached = StepIndex(0, 0)
        self._named_a_fraction = "valid_fraction" in settings
        with failing_together(self._group):
            self._spec = RunSpec.of(
                subjects.with_presets({"model": models.unwrapped(model), **settings}),
                transform=transform,
                collate_fn=collate_fn,
                step_callbacks=_as_sequence(step_callbacks),
                epoch_callbacks=_as_sequence(epoch_callbacks),
                train_callbacks=_as_sequence(train_callbacks),
            )
        warn_of_other_ranks(self._spec.settings.ranks, self._group)
        if self.rank == 0:
            warn_of_idle_settings([self._spec.settings])
            subjects.warn_of_unused_keys({"model": model, **settings})

    @classmethod
    def restore(
        cls, path: str | os.PathLike[str], model: Model | None = None, **changes: Any
    ) -> Self:
        """Return the trainer of a run folder, with its weights. `fit` then resumes the run.

        Objects that the run was given are needed again, and so is data that was not given as paths.
        """
        group = join(changes.get("comm"))
        with failing_together(group), borrowing_generators():
            saved = model_file.read_on_root(
                group, os.fspath(path), partial(will_shard, changes, group), quiet=True
            )
            changes = {"out": path, **({} if model is None else {"model": model}), **changes}
            changes = with_other_inputs(saved["settings"], changes)
            trainer = cls(**overlaid(saved["settings"], changes))
            files = group.run_on_root(partial(file_record.read, os.fspath(path)))
            trainer._spec = replace(trainer._spec, code=saved["code"], earlier_files=files)
            spec = trainer._spec
            is_sharded = spec.settings.shard_model and group.size > 1
            with (
                training(spec),
                running(spec.settings, group) if is_sharded else nullcontext() as runtime,
            ):
                trainer._scaled = trained_model(saved, spec, changes, runtime)
            trainer._restore_evaluation_state(saved)
        return trainer

    @property
    def model(self) -> nn.Module:
        """The model in original units: the module itself, or with `standardize` a wrapper."""
        return self._current_model().plain

    def fit(self, train: object = None, valid: object = None) -> History:
        """Train, or resume the run in `out`, and return one list for each of an epoch's numbers.

        Data is paths, a ShardedDataset, a tuple or dict of arrays, a map-style Dataset, or a
        TrainDataBase or TestDataBase. Without any, the settings `train` and `valid` name it.
        """
        spec = replace(self._spec, started=time.monotonic()).with_paths(train=train, valid=valid)
        if valid is not None and not self._named_a_fraction:  # A model's file may have had one.
            spec = spec.changed(valid_fraction=0.0)
        ranks = spec.settings.ranks or 1
        with training(spec) as descriptions:
            spec = replace(spec, descriptions=descriptions)
            if ranks > 1 and self.size == 1 and not self._group.borrowed:
                history = self._fit_on_local_ranks(ranks, spec, train, valid)
            else:
                history = self._fit_here(spec, train, valid)
        if isinstance(spec["objective"], LibraryModel):
            spec["objective"].count_steps(self._reached.step, since_start=bool(spec.settings.out))
        return history

    def evaluate(self, data: object) -> dict[str, float]:
        """Return `loss`, `rows` and the metrics, as validation does but without `valid_`."""
        with running(self._spec.settings, self._group) as runtime:
            scaled, device = self._current_model().to(runtime.device), runtime.device
            dtype = dtype_of(scaled.model)
            spec = self._spec.changed(dtype=models.setting_for(dtype))
            settings = spec.settings
            choices = {} if is_object(settings.optimizer) else optimizer_choices(spec)
            tasks = self._group.run_on_all(lambda: TaskBuilder(spec, choices, device))
            loaders = LoaderBuilder(spec, runtime, dtype, tasks.loss)
            loader = loaders.for_task(loaders.for_one_pass(data, scaled), scaled)
            if tasks.maps_inputs_to_targets:
                require_fitting_rows(scaled, tasks.loss, loaders.by_roles(loader), self._group)
            task = tasks.task(scaled, loader)
            if self._loss_state and task.criterion is not None:
                load_weights(task.criterion, self._loss_state)
            seed = settings.seed if task.draws_random_numbers else None
            return (
                evaluate(task, loader, self._group, self._reached, tasks.metrics, seed=seed) or {}
            )

    def predict(
        self,
        data: object,
        rollout: int = 1,
        stride: int = 1,
        period: Sequence[object] = (),
        dilation: int | None = None,
        members: int | None = None,
        seed: int | None = None,
    ) -> Outputs | EnsemblePrediction:
        """Return one row for each input row, in order and in original units, on every rank.

        With windows, the model is applied `rollout` times, from starts that are `stride` apart.
        `period` holds two dates, between which the rows or the starts in files are taken.
        `dilation` replaces that of training, for files with another time step.

        `members` and `seed` are the run's unless given. With several members, the result has the
        attributes `prediction`, `deviation` and `members`. Several outputs come as a tuple, or as
        a dict if the model returns a mapping or a dataclass.
        """
        if isinstance(self._spec["objective"], LibraryModel):
            if members not in (None, 1) or seed is not None:
                raise InputError("A DeepChem model predicts by itself, without members or seed.")
            return self._spec["objective"].predict(data)
        with running(self._spec.settings, self._group) as runtime:
            spec = for_predicting(
                self._spec, rollout, stride, period, dilation=dilation, members=members, seed=seed
            )
            return predict(spec, runtime, self._current_model(), data)

    def _restore_evaluation_state(self, saved: State) -> None:
        """Take from a saved model what `evaluate` needs besides the weights."""
        self._loss_state = saved["loss"] or {}
        self._reached = StepIndex(*saved["reached"])

    def _current_model(self) -> ScaledModel:
        if self._scaled is not None:
            return self._scaled
        settings = self._spec.settings
        if (
            not isinstance(self._spec["model"], nn.Module)
            or settings.standardize
            or settings.init_from
        ):
            raise InputError("There is no trained model yet. Call fit, or use restore.")
        return models.unscaled_model(
            self._spec, models.own_model(self._spec) or self._spec["model"]
        )

    def _fit_here(self, spec: RunSpec, train: object, valid: object) -> History:
        spec, job = fit(spec, self._group, train, valid, self._scaled)
        # A rank that never had a row has not seen the inputs, and needs them to predict.
        seen = self._group.allgather(job.scaled.columns)
        job.scaled.columns = next(filter(None, seen), [])
        self._spec, self._scaled = spec, job.scaled
        self._loss_state = {} if (loss := job.task.criterion) is None else weights_of(loss)
        self._reached = job.progress.reached
        return job.progress.columns()

    def _fit_on_local_ranks(
        self, ranks: int, spec: RunSpec, train: object, valid: object
    ) -> History:
        from hpctrain.distributed.local import run_on_ranks

        work = partial(_fit_as_a_local_rank, all_importers(), spec, train, valid, self._scaled)
        code, files, saved, states, history = run_on_ranks(ranks, work)
        spec = replace(spec, code=code, earlier_files=files)
        self._spec = spec.changed(dtype=saved["settings"]["dtype"])
        self._restore_evaluation_state(saved)
        with borrowing_generators():
            self._scaled = models.restore_model(
                saved, self._spec, self._scaled.model if self._scaled else None
            )
        for thing, state in zip(_stateful_objects(spec), states, strict=True):
            thing.load_state_dict(state)
        return history


def load_model(
    run: Runs, model: Model | None = None, constraint: Constraint | str | None = None
) -> nn.Module:
    """Load a run's model onto the CPU, in evaluation mode, taking and giving original units.

    For a list of runs it gives their mean. A run that was given a model object needs `model`: that
    module, or its factory or name. So it is with `constraint`.
    """
    given = {n: v for n, v in {"model": model, "constraint": constraint}.items() if v is not None}
    return as_one(load_runs(run, given)).plain


def _fit_as_a_local_rank(
    _: Sequence[Importer], spec: RunSpec, train: object, valid: object, scaled: ScaledModel | None
) -> tuple[Code, file_record.FileRecord | None, State, list[State], History]:
    """Train on one local rank, and return what the parent process needs of the result.

    The importers come first, so that the classes of the other arguments can be unpickled.
    """
    spec, job = fit(spec, join(), train, valid, scaled)
    states = [thing.state_dict() for thing in _stateful_objects(spec)]
    saved, states = gathered(job.group, [model_file.describe(job, spec.settings), states])
    return spec.code, spec.earlier_files, saved, states, job.progress.columns()


def _stateful_objects(spec: RunSpec) -> list[Any]:
    given = [
        *_as_sequence(spec.objects.get("optimizer", ())),
        *_as_sequence(spec.objects.get("schedule", ())),
        spec.objects.get("loss"),
        spec.objects.get("objective"),
    ]
    return [
        thing for thing in given if hasattr(thing, "state_dict") and not isinstance(thing, type)
    ]


def _as_sequence(things: Any) -> Sequence[Any]:
    return things if isinstance(things, list | tuple) else [] if things is None else [things]
