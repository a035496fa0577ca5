"""Predictions of a trained model, with the rows shared among the ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from hpctrain.base.description import Kind
from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.base.shapes import row_shapes
from hpctrain.base.torch_compat import map_tensors
from hpctrain.base.units import parse_size
from hpctrain.builders import subjects
from hpctrain.builders.fields import inputs_of
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.periods import period_of_starts
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.shape_checks import require_fitting_inputs
from hpctrain.builders.tasks import task_to_predict
from hpctrain.data.periods import Period
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY, STAND_IN, FieldRoles, MicroBatch, WholeMappings
from hpctrain.loaders.randomness import generator_states
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.ensemble import stacked
from hpctrain.models.named_outputs import by_target
from hpctrain.models.protocols import rows_outside_training_range
from hpctrain.models.scaled import ScaledModel, dtype_of
from hpctrain.parallel.lockstep import pace_for
from hpctrain.settings.checking import make_settings
from hpctrain.settings.definitions import Settings
from hpctrain.settings.run_spec import RunSpec, are_paths
from hpctrain.tasks.stepping import BatchOrigin
from hpctrain.tasks.task import ModelOutputs, Task
from hpctrain.workflows.loading import Predictor

Arrays = tuple[np.ndarray, ...]
Outputs = np.ndarray | Arrays | dict[str, np.ndarray]
NAMED_ROWS = 10
_AMPLE_BUDGET = 64 << 20


class EnsemblePrediction(NamedTuple):
    """The members' mean, their deviation with n - 1, and all members, as [rows, members, ...]."""

    prediction: Outputs
    deviation: Outputs
    members: Outputs


class OutputMeaning(NamedTuple):
    """What a model's outputs stand for.

    Attributes:
        names, by_name: As in `ModelOutputs`.
        targets: For each output, the number of the target that it predicts, or None.
    """

    names: tuple[str, ...] = ()
    by_name: bool = False
    targets: tuple[int | None, ...] = ()


class PredictedRows(NamedTuple):
    """The outputs for a rank's next rows. A rollout gives them one application at a time.

    Attributes:
        arrays: All outputs, for one of `kinds_of` after another.
        outside: The rows that the model says lie outside what it was trained on.
    """

    arrays: Arrays
    application: int = 0
    rows: range = range(0)
    meaning: OutputMeaning = OutputMeaning()
    outside: Sequence[int] = ()


def for_predicting(
    spec: RunSpec,
    rollout: int = 1,
    stride: int = 1,
    period: Sequence[object] = (),
    **if_given: int | None,
) -> RunSpec:
    """Replace the rollout, stride, period and slices of training by those for predicting.

    The further settings, such as the dilation, stay those of training where they are None.
    """
    given: dict[str, object] = {
        "rollout": rollout,
        "valid_rollout": None,
        "stride": stride,
        "slices": None,
        "period": [],
    }
    changes = {name: value for name, value in if_given.items() if value is not None}
    given |= changes
    if (rollout, stride) == (1, 1) and not (period or changes):
        return spec.changed(**given)
    checked = make_settings(spec.settings.model_dump() | given | {"period": period})
    return spec.changed(**{name: getattr(checked, name) for name in given})


def predict(
    spec: RunSpec, runtime: Runtime, scaled: ScaledModel, data: object
) -> Outputs | EnsemblePrediction:
    """Return all predictions on every rank, or with `per_rank` each rank's own. Collective."""
    period = period_of_starts(spec.settings, data)
    loader, group = loader_of(spec, runtime, scaled, data, period), runtime.group
    # Ranks would interleave the rows of an object's own batches, so each takes them all.
    alone = loader.interleaves_ranks or spec.settings.per_rank
    predictors = [Predictor(spec, scaled)]
    pieces = group.run_on_all(lambda: list(predictions(predictors, runtime, loader, alone)))
    pieces = [piece for piece in pieces if piece.rows]
    if not alone:
        pieces = [piece for theirs in group.allgather(pieces) for piece in theirs]
    if not pieces:
        raise InputError("The data has no rows to predict.")
    for piece in pieces:
        require_row_shapes(piece.arrays, pieces[0].arrays)
    if group.rank == 0:
        outside = [row for piece in pieces for row in piece.outside]
        warn_of_outside(len(outside), outside, loader.rows)
    names, by_name, targets = pieces[0].meaning
    found: list[Outputs] = []
    for kind in kinds_of(predictors):
        numbers = range(len(found) * len(targets), (len(found) + 1) * len(targets))
        arrays = tuple(_joined(pieces, n, spec.settings.rollout, lead_axis(kind)) for n in numbers)
        if by_name:
            found.append(dict(zip(names, arrays, strict=True)))
        else:
            found.append(arrays[0] if len(arrays) == 1 else arrays)
    return found[0] if len(found) == 1 else EnsemblePrediction(*found)


def _joined(pieces: list[PredictedRows], number: int, applications: int, axis: int) -> np.ndarray:
    each = [
        np.concatenate([piece.arrays[number] for piece in pieces[application::applications]])
        for application in range(applications)
    ]
    return each[0] if applications == 1 else np.concatenate(each, axis)


def kinds_of(predictors: Sequence[Predictor]) -> tuple[Kind, ...]:
    """Return what is given of each output."""
    counts = sorted({one.spec.settings.members for one in predictors})
    if len(counts) > 1:
        raise InputError(
            f"The runs have different numbers of members, {listing(counts)}, and would count "
            "unequally. Give --members."
        )
    if counts[0] > 1:
        return "prediction", "deviation", "members"
    return ("prediction", "deviation") if len(predictors) > 1 else ("prediction",)


def lead_axis(kind: Kind) -> int:
    """Return the axis along which the applications of a rollout follow each other."""
    return 2 if kind == "members" else 1


def loader_of(
    spec: RunSpec, runtime: Runtime, scaled: ScaledModel, data: object, period: Period | None = None
) -> Loader:
    """Open data to predict on, with only the fields that the model takes. Collective."""
    roles = FieldRoles(tuple(spec.settings.inputs))
    if spec.settings.objective and spec.collate_fn and not scaled.columns:
        roles = WholeMappings(roles.inputs)
    elif are_paths(data) or (spec.settings.objective and len(scaled.columns) < len(roles.inputs)):
        roles = inputs_of(spec.settings, scaled)
    elif len(scaled.columns) > len(roles.inputs):  # trained on a tuple of unnamed inputs
        roles = FieldRoles(tuple(f"input {number}" for number in range(len(scaled.columns))))
    builder = LoaderBuilder(spec, runtime, dtype_of(scaled.model), roles=roles)
    return builder.for_one_pass(data, scaled, period)


def predictions(
    predictors: Sequence[Predictor], runtime: Runtime, loader: Loader, whole: bool = False
) -> Iterator[PredictedRows]:
    """Yield the predictions for this rank's rows in order, or with `whole` for all rows.

    The members of an ensemble share one pass over the data, and each is rolled out by itself.
    Those of several runs are numbered through, so that no two draw the same numbers. With a
    sharded model, all ranks yield equally often, and so some yield pieces without rows.
    """
    settings, conversion = predictors[0].spec.settings, loader.batching.conversion
    orders = []
    if isinstance(loader, ShardLoader):
        predictors = [
            one._replace(scaled=subjects.placed_for(loader.data, one.spec.settings, one.scaled))
            for one in predictors
        ]
        if loader.rows:
            orders = subjects.to_file_order(loader.data, settings, predictors[0].scaled)
    runs = [
        _Run(
            task_to_predict(own.settings, scaled, runtime.device),
            loader.converting(conversion.for_model(scaled)),
            own.settings.seed,
            range(number * settings.members, (number + 1) * settings.members),
        )
        for number, (own, scaled) in enumerate(predictors)
    ]
    shared = runs[0].loader
    if len(runs) > 1:
        shared = loader.converting(replace(conversion, exact_inputs=EVERY))
    kinds = kinds_of(predictors)

    def of_batch(batch: MicroBatch, rows: range) -> Iterator[PredictedRows]:
        each = chain.from_iterable(run.predict(batch, shared, rows) for run in runs)
        for application, members in enumerate(zip(*each, strict=True)):
            if batch.place == STAND_IN:
                yield PredictedRows(())
                continue
            meaning = _meaning_of(members, predictors[0].scaled.ports.targets)
            arrays = _arrays_of(members, kinds, meaning, orders)
            if settings.rollout > 1 and meaning.by_name:  # Only targets have an axis of frames.
                places = ((kind, target) for kind in kinds for target in meaning.targets)
                arrays = tuple(
                    np.expand_dims(values, lead_axis(kind)) if target is None else values
                    for (kind, target), values in zip(places, arrays, strict=True)
                )
            yield PredictedRows(arrays, application, rows, meaning, _outside(predictors, rows))

    models = torch.nn.ModuleList(one.scaled for one in predictors)
    with (pace := pace_for(runtime.group, models, runtime.device)).passes():
        for batch, rows in pace.each(_batches(runs, shared, settings, whole)):
            yield from of_batch(batch, rows)


class _Run(NamedTuple):
    """One run's part in a prediction: the data as its model takes it, and its members' numbers."""

    task: Task
    loader: Loader
    seed: int | None
    members: range

    def predict(
        self, batch: MicroBatch, source: Loader, rows: range
    ) -> Iterator[Iterator[ModelOutputs]]:
        """Yield for each member the outputs of its applications, for a batch from `source`."""
        task, origin = self.task, BatchOrigin(self.loader, rows)
        if source is not self.loader:
            batch = self.loader.batching.conversion.tensors(batch)
        for member in self.members:
            own = batch
            if len(self.members) > 1:  # A model may add its noise in place.
                own = batch.map(lambda values: map_tensors(torch.clone, values))
            pending = map(_on_host, task.predict(own, origin, self.seed, member))
            # The task's own checks come first, and the model has not been called yet.
            require_fitting_inputs(task.forward.scaled, task.model_inputs(own))
            # Only a rollout must keep its inputs while the other members are computed.
            yield pending if task.applications > 1 else iter(list(pending))

    def draws_for(self, batch: MicroBatch, source: Loader) -> bool:
        """Return whether the model draws from a global generator for these first rows."""
        before = generator_states()
        unseeded = self._replace(seed=None, members=range(1))
        next(next(unseeded.predict(batch, source, range(batch.rows))))
        return generator_states() != before


def _batches(
    runs: Sequence[_Run], loader: Loader, settings: Settings, whole: bool
) -> Iterator[tuple[MicroBatch, range]]:
    """Yield this rank's batches, each with the numbers of its rows.

    A model's draws follow from the batch, so a model that draws gets the same batches on any number
    of ranks. Others get a rank's share of a batch, which spreads the rows better.
    """
    source = subjects.framing(settings).one_application(loader)
    batching, members = loader.batching, settings.members
    draws = any(run.task.draws_random_numbers for run in runs)
    if draws and (members > 1 or batching.place.size > 1):
        trial = next(source.sample(min(2, batching.rows_per_micro_batch), whole=True), None)
        draws = trial is None or any(run.draws_for(trial, loader) for run in runs)
        del trial
    if members > 1 and not draws and batching.rank == 0:
        logger.warning(
            "The model draws no random numbers from the global generators, so its members may all "
            "be the same. Dropout is off in predictions. For one member, set members to 1."
        )
    at_once = 0
    if draws or members > 1:
        source = source.in_whole_batches()
    else:
        at_once = min(_rows_at_once(run.task, loader, settings) for run in runs)
    first = 0 if whole else source.first_sampled
    for batch in source.sample(None, at_once, whole, ahead=True):
        yield batch, range(first, first := first + batch.rows)


def _on_host(given: ModelOutputs) -> ModelOutputs:
    return given._replace(outputs=tuple(values.detach().cpu() for values in given.outputs))


def _meaning_of(members: Sequence[ModelOutputs], targets: Sequence[str]) -> OutputMeaning:
    """Match outputs to targets by name, or else by position if there is one for each."""
    first = members[0]
    for other in members:
        if other.names != first.names and (first.by_name or other.by_name):
            raise InputError(
                f"One member of the ensemble gives the outputs {list(first.names)}, and another "
                f"{list(other.names)}. Make them return the same names in the same order."
            )
    found: Sequence[int | None] = [None] * len(first.outputs)
    if first.by_name:
        entries = dict(zip(first.names, first.outputs, strict=True))
        of_targets = by_target(entries, targets)._fields[: len(targets)]
        found = [of_targets.index(name) if name in of_targets else None for name in first.names]
    elif len(first.outputs) == len(targets):
        found = range(len(targets))
    return OutputMeaning(first.names, first.by_name, tuple(found))


def _arrays_of(
    members: Sequence[ModelOutputs],
    kinds: Sequence[Kind],
    meaning: OutputMeaning,
    orders: Sequence[Callable[[np.ndarray], np.ndarray]],
) -> Arrays:
    """Return the outputs of each kind, with each target's points in the order of the file."""

    def in_order(values: torch.Tensor, number: int) -> np.ndarray:
        array, target = _as_array(values), meaning.targets[number]
        return orders[target](array) if orders and target is not None else array

    numbers = range(len(meaning.targets))
    if len(members) == 1:
        return tuple(map(in_order, members[0].outputs, numbers))
    stacks = stacked([one.outputs for one in members])

    def of(kind: Kind, number: int) -> np.ndarray:
        if kind == "members":  # Whole numbers keep their type here, and not in the stacks.
            return np.stack([in_order(one.outputs[number], number) for one in members], 1)
        stack = stacks[number]
        return in_order(stack.mean(0) if kind == "prediction" else stack.std(0), number)

    return tuple(of(kind, number) for kind in kinds for number in numbers)


def _outside(predictors: Sequence[Predictor], rows: range) -> list[int]:
    models = (one.scaled.model for one in predictors)
    return sorted({rows[n] for model in models for n in rows_outside_training_range(model)})


def warn_of_outside(count: int, first: Sequence[int], rows: int) -> None:
    if count:
        logger.warning(
            f"{count:,} of the {rows:,} rows lie outside the range of the training data, so their "
            f"predictions are extrapolated. The first, counted from 0: "
            f"{listing(first[:NAMED_ROWS])}."
        )


def _rows_at_once(task: Task, loader: Loader, settings: Settings) -> int:
    """Return the rows that the model can take, or on a small budget as few as in training."""
    liked = task.forward.rows_at_once()
    afforded = liked * parse_size(settings.memory_budget) // _AMPLE_BUDGET
    return min(liked, max(afforded, loader.batching.rows_per_micro_batch))


def _as_array(values: torch.Tensor) -> np.ndarray:
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def require_row_shapes(piece: Arrays, first: Arrays) -> None:
    ours, theirs = row_shapes(piece), row_shapes(first)
    if ours != theirs:
        raise InputError(
            f"The model gives rows of shape {theirs} for one batch and {ours} for another. To "
            "predict, make it pad them to one shape."
        )


def output_name(index: int, kind: str = "prediction") -> str:
    return f"{kind}_{index + 1}" if index else kind
