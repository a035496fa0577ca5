"""Training from Python."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch import nn

from hpctrain.builders import models as networks
from hpctrain.builders.fields import roles_of, trained_lengths
from hpctrain.builders.jobs import conversion_for, make_loss, require_fitting_rows
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.optimizers import main_loss, optimizer_choices
from hpctrain.builders.runtime import running
from hpctrain.distributed.failure import failing_together
from hpctrain.distributed.joining import join
from hpctrain.errors import InputError
from hpctrain.loaders.randomness import borrowing_generators
from hpctrain.models.scaled import ScaledModel
from hpctrain.runs import model_file
from hpctrain.settings.checking import overlaid
from hpctrain.settings.run_spec import Callback, RunSpec
from hpctrain.settings.values import is_object
from hpctrain.train.evaluation import Forward, evaluate
from hpctrain.workflows.fitting import fit
from hpctrain.workflows.predicting import predict

History = dict[str, list[Any]]


class DistributedTrainer:
    """Trains a model on all ranks that the launcher started, or on one without a launcher.

    Every rank makes one and calls the same methods, which are all collective.

    Args:
        model: A module, a factory of one, or a name as in the setting.
        comm: An mpi4py communicator, to train on its ranks alone.
        transform: Takes a training batch (inputs, target) and returns one.
        collate_fn: Joins a list of a Dataset's items into a batch.
        step_callbacks: Called with (train_loss, learning_rate, gradient_norm).
        epoch_callbacks: Called with (epoch, train_loss, test_loss, learning_rate, model, data).
        train_callbacks: Called with (epoch, best_epoch, best_loss, max_epochs_reached, history).
        **settings: Any setting. `loss`, `optimizer` and `schedule` may be objects or factories.

    Attributes:
        rank: This rank.
        size: The number of ranks.
    """

    def __init__(
        self,
        model: nn.Module | Callable[..., nn.Module] | str = "mlp",
        *,
        comm: Any = None,
        transform: Callback | None = None,
        collate_fn: Callback | None = None,
        step_callbacks: Sequence[Callback] | Callback = (),
        epoch_callbacks: Sequence[Callback] | Callback = (),
        train_callbacks: Sequence[Callback] | Callback = (),
        **settings: Any,
    ) -> None:
        self._group = join(comm)
        self.rank, self.size = self._group.rank, self._group.size
        self._network: ScaledModel | None = None
        with failing_together(self._group):
            self._spec = RunSpec.of(
                {"model": model, **settings},
                transform=transform,
                collate_fn=collate_fn,
                step_callbacks=_several(step_callbacks),
                epoch_callbacks=_several(epoch_callbacks),
                train_callbacks=_several(train_callbacks),
            )

    @classmethod
    def restore(cls, path: str | os.PathLike[str], model: Any = None, **changes: Any) -> Self:
        """The trainer of a run folder, with its weights. `fit` goes on where the run stopped.

        Objects that the run was given are needed again, and so is data that was not given as paths.
        """
        group = join(changes.get("comm"))
        with failing_together(group), borrowing_generators():
            saved = group.run_on_root(lambda: model_file.read_model(os.fspath(path), quiet=True))
            changes = {"out": path, **({} if model is None else {"model": model}), **changes}
            trainer = cls(**overlaid(saved["settings"], changes))
            trainer._network = model_file.rebuild(saved, trainer._spec)
        return trainer

    @property
    def model(self) -> nn.Module:
        """A module in original units: the model itself, or with `standardize` a wrapper of it."""
        return self._current_network().plain

    def fit(self, train: Any = None, valid: Any = None) -> History:
        """Train, or resume the run in `out`, and return one list for each of an epoch's numbers.

        Data is paths, a ShardedDataset, a tuple or dict of arrays, a map-style Dataset, or a
        TrainDataBase or TestDataBase. Without any, the settings `train` and `valid` name it.
        """
        spec = replace(self._spec, started=time.monotonic()).with_paths(train=train, valid=valid)
        ranks = spec.settings.ranks or 1
        if ranks > 1 and self.size == 1 and not self._group.borrowed:
            return self._fit_on_local_ranks(ranks, spec, train, valid)
        spec, job = fit(spec, self._group, train, valid, self._network)
        # A rank that never had a row has not seen the inputs, and needs them to predict.
        seen = self._group.allgather(job.network.columns)
        job.network.columns = next(filter(None, seen), [])
        self._spec, self._network = spec, job.network
        return job.progress.columns()

    def evaluate(self, data: Any) -> dict[str, float]:
        """`loss` and `rows`, and `rmse`, `mae` and `r2` in original units, or `accuracy`."""
        with running(self._spec.settings, self._group) as runtime:
            spec, network = self._spec, self._current_network().to(runtime.device)
            choices = {} if is_object(spec.settings.optimizer) else optimizer_choices(spec)
            dtype = networks.dtype_of(network.model)
            loss = make_loss(
                spec.changed(dtype=networks.name_of(dtype)), main_loss(spec, choices), runtime
            )
            builder = LoaderBuilder(spec, runtime, conversion_for(spec, loss, dtype))
            loader = builder.for_one_pass(data, trained_lengths(roles_of(spec.settings), network))
            require_fitting_rows(network, loss, loader, self._group)
            forward = Forward(network, runtime.device, spec.settings.precision)
            return evaluate(forward, loss, loader, self._group) or {}

    def predict(self, data: Any) -> np.ndarray | tuple[np.ndarray, ...]:
        """One row for each of the data's, in order and in original units, on every rank."""
        with running(self._spec.settings, self._group) as runtime:
            outputs = predict(self._spec, runtime, self._current_network(), data)
        return outputs[0] if len(outputs) == 1 else outputs

    def _current_network(self) -> ScaledModel:
        if self._network is not None:
            return self._network
        settings = self._spec.settings
        if (
            not isinstance(self._spec["model"], nn.Module)
            or settings.standardize
            or settings.init_from
        ):
            raise InputError("There is no trained model yet. Call fit, or use restore.")
        return ScaledModel(networks.own_model(self._spec) or self._spec["model"])

    def _fit_on_local_ranks(self, ranks: int, spec: RunSpec, train: Any, valid: Any) -> History:
        from hpctrain.distributed.local import run_on_ranks

        work = partial(_fit_as_a_local_rank, spec, train, valid, self._network)
        saved, states, history = run_on_ranks(ranks, work)
        self._spec = spec.changed(dtype=saved["settings"]["dtype"])
        with borrowing_generators():
            self._network = model_file.rebuild(
                saved, self._spec, self._network and self._network.model
            )
        for thing, state in zip(_stateful_objects(spec), states, strict=True):
            thing.load_state_dict(state)
        return history


def load_model(run: str | os.PathLike[str], model: Any = None) -> nn.Module:
    """A run's model on the CPU, in evaluation mode, taking and giving original units.

    A run that was given a model object needs `model`: that module, or its factory or name.
    """
    saved = model_file.read_model(os.fspath(run))
    with borrowing_generators():
        return model_file.rebuild(saved, model_file.spec_of(saved, model=model)).eval().plain


def _fit_as_a_local_rank(
    spec: RunSpec, train: Any, valid: Any, network: ScaledModel | None
) -> tuple[dict[str, Any], list[Any], History]:
    spec, job = fit(spec, join(), train, valid, network)
    states = [thing.state_dict() for thing in _stateful_objects(spec)]
    return model_file.describe(job.network, spec.settings), states, job.progress.columns()


def _stateful_objects(spec: RunSpec) -> list[Any]:
    given = [
        *_several(spec.objects.get("optimizer", ())),
        *_several(spec.objects.get("schedule", ())),
    ]
    return [
        thing for thing in given if hasattr(thing, "state_dict") and not isinstance(thing, type)
    ]


def _several(things: Any) -> Sequence[Any]:
    return things if isinstance(things, list | tuple) else [] if things is None else [things]
