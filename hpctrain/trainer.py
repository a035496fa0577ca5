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
from hpctrain.builders.fields import layout_of, trained_lengths
from hpctrain.builders.jobs import conversion_for, make_loss, require_fitting_rows
from hpctrain.builders.loaders import Feeder
from hpctrain.builders.optimizers import main_loss, optimizer_specs
from hpctrain.builders.runtime import on_machine
from hpctrain.distributed.failure import failing_together
from hpctrain.distributed.joining import join
from hpctrain.errors import InputError
from hpctrain.loaders.randomness import borrowing_generators
from hpctrain.models.scaled import Network
from hpctrain.runs import model_file
from hpctrain.settings.checking import overlaid
from hpctrain.settings.run_spec import Callback, Plan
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
        self._network: Network | None = None
        with failing_together(self._group):
            self._plan = Plan.of(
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
            saved = group.first(lambda: model_file.read_model(os.fspath(path), quiet=True))
            changes = {"out": path, **({} if model is None else {"model": model}), **changes}
            trainer = cls(**overlaid(saved["settings"], changes))
            trainer._network = model_file.rebuild(saved, trainer._plan)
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
        plan = replace(self._plan, started=time.monotonic()).with_paths(train=train, valid=valid)
        ranks = plan.settings.ranks or 1
        if ranks > 1 and self.size == 1 and not self._group.borrowed:
            return self._fit_on_local_ranks(ranks, plan, train, valid)
        plan, job = fit(plan, self._group, train, valid, self._network)
        # A rank that never had a row has not seen the inputs, and needs them to predict.
        seen = self._group.allgather(job.network.columns)
        job.network.columns = next(filter(None, seen), [])
        self._plan, self._network = plan, job.network
        return job.progress.columns()

    def evaluate(self, data: Any) -> dict[str, float]:
        """`loss` and `rows`, and `rmse`, `mae` and `r2` in original units, or `accuracy`."""
        with on_machine(self._plan.settings, self._group) as machine:
            plan, network = self._plan, self._current_network().to(machine.device)
            specs = {} if is_object(plan.settings.optimizer) else optimizer_specs(plan)
            dtype = networks.dtype_of(network.model)
            loss = make_loss(
                plan.changed(dtype=networks.name_of(dtype)), main_loss(plan, specs), machine
            )
            feeder = Feeder(plan, machine, conversion_for(plan, loss, dtype))
            feed = feeder.for_one_pass(data, trained_lengths(layout_of(plan.settings), network))
            require_fitting_rows(network, loss, feed, self._group)
            forward = Forward(network, machine.device, plan.settings.precision)
            return evaluate(forward, loss, feed, self._group) or {}

    def predict(self, data: Any) -> np.ndarray | tuple[np.ndarray, ...]:
        """One row for each of the data's, in order and in original units, on every rank."""
        with on_machine(self._plan.settings, self._group) as machine:
            outputs = predict(self._plan, machine, self._current_network(), data)
        return outputs[0] if len(outputs) == 1 else outputs

    def _current_network(self) -> Network:
        if self._network is not None:
            return self._network
        settings = self._plan.settings
        if (
            not isinstance(self._plan["model"], nn.Module)
            or settings.standardize
            or settings.init_from
        ):
            raise InputError("There is no trained model yet. Call fit, or use restore.")
        return Network(networks.own_model(self._plan) or self._plan["model"])

    def _fit_on_local_ranks(self, ranks: int, plan: Plan, train: Any, valid: Any) -> History:
        from hpctrain.distributed.local import run_on_ranks

        work = partial(_fit_as_a_local_rank, plan, train, valid, self._network)
        saved, states, history = run_on_ranks(ranks, work)
        self._plan = plan.changed(dtype=saved["settings"]["dtype"])
        with borrowing_generators():
            self._network = model_file.rebuild(
                saved, self._plan, self._network and self._network.model
            )
        for thing, state in zip(_stateful_objects(plan), states, strict=True):
            thing.load_state_dict(state)
        return history


def load_model(run: str | os.PathLike[str], model: Any = None) -> nn.Module:
    """A run's model on the CPU, in evaluation mode, taking and giving original units.

    A run that was given a model object needs `model`: that module, or its factory or name.
    """
    saved = model_file.read_model(os.fspath(run))
    with borrowing_generators():
        return model_file.rebuild(saved, model_file.plan_of(saved, model=model)).eval().plain


def _fit_as_a_local_rank(
    plan: Plan, train: Any, valid: Any, network: Network | None
) -> tuple[dict[str, Any], list[Any], History]:
    plan, job = fit(plan, join(), train, valid, network)
    states = [thing.state_dict() for thing in _stateful_objects(plan)]
    return model_file.describe(job.network, plan.settings), states, job.progress.columns()


def _stateful_objects(plan: Plan) -> list[Any]:
    given = [
        *_several(plan.objects.get("optimizer", ())),
        *_several(plan.objects.get("schedule", ())),
    ]
    return [
        thing for thing in given if hasattr(thing, "state_dict") and not isinstance(thing, type)
    ]


def _several(things: Any) -> Sequence[Any]:
    return things if isinstance(things, list | tuple) else [] if things is None else [things]
