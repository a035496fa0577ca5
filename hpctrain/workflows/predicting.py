"""Predictions of a trained model, with the rows shared among the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch

from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.base.shapes import row_shapes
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
from hpctrain.loaders.micro_batch import EVERY, FieldRoles, MicroBatch, WholeMappings
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.ensemble import stacked
from hpctrain.models.protocols import rows_outside_training_range
from hpctrain.models.scaled import ScaledModel, Values, dtype_of
from hpctrain.settings.checking import make_settings
from hpctrain.settings.run_spec import RunSpec, are_paths
from hpctrain.tasks.task import BatchOrigin, ModelOutputs, Task
from hpctrain.workflows.loading import Predictor

Arrays = tuple[np.ndarray, ...]
NAMED_ROWS = 10
_AMPLE_BUDGET = 64 << 20


class PredictedRows(NamedTuple):
    """The outputs for a rank's next rows. A rollout gives them one application at a time.

    Attributes:
        arrays: The outputs. An ensemble gives each output's mean, and then each one's deviation.
        names: The outputs' names, if the model gives a named tuple.
        outside: The rows that the model says lie outside what it was trained on.
    """

    arrays: Arrays
    application: int = 0
    rows: int = 0
    names: tuple[str, ...] = ()
    outside: Sequence[int] = ()


def for_predicting(
    spec: RunSpec,
    rollout: int = 1,
    stride: int = 1,
    period: Sequence[object] = (),
    dilation: int | None = None,
) -> RunSpec:
    """Replace the rollout, stride, period and slices of training by those for predicting.

    The dilation stays that of training unless one is given.
    """
    given: dict[str, object] = {
        "rollout": rollout,
        "valid_rollout": None,
        "stride": stride,
        "slices": None,
        "period": [],
    }
    if dilation is not None:
        given["dilation"] = dilation
    elif (rollout, stride) == (1, 1) and not period:
        return spec.changed(**given)
    checked = make_settings(spec.settings.model_dump() | given | {"period": period})
    return spec.changed(**{name: getattr(checked, name) for name in given})


def predict(spec: RunSpec, runtime: Runtime, scaled: ScaledModel, data: object) -> Arrays:
    """Return all predictions on every rank, or with `per_rank` each rank's own. Collective."""
    period = period_of_starts(spec.settings, data)
    loader, group = loader_of(spec, runtime, scaled, data, period), runtime.group
    # Ranks would interleave the rows of an object's own batches, so each takes them all.
    alone = loader.interleaves_ranks or spec.settings.per_rank
    pieces = group.run_on_all(
        lambda: list(predictions([Predictor(spec, scaled)], runtime, loader, alone))
    )
    if not alone:
        pieces = [piece for theirs in group.allgather(pieces) for piece in theirs]
    if not pieces:
        raise InputError("The data has no rows to predict.")
    for piece in pieces:
        require_row_shapes(piece.arrays, pieces[0].arrays)
    if group.rank == 0:
        outside = [row for piece in pieces for row in piece.outside]
        warn_of_outside(len(outside), outside, loader.rows)
    count = spec.settings.rollout
    each = [
        _joined([piece.arrays for piece in pieces[number::count]], 0) for number in range(count)
    ]
    return each[0] if count == 1 else _joined(each, 1)


def _joined(parts: list[Arrays], axis: int) -> Arrays:
    return tuple(np.concatenate(arrays, axis) for arrays in zip(*parts, strict=True))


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
    """
    device, spec, conversion = runtime.device, predictors[0].spec, loader.batching.conversion
    if isinstance(loader, ShardLoader):
        predictors = [
            one._replace(scaled=subjects.placed_for(loader.data, one.spec.settings, one.scaled))
            for one in predictors
        ]
    tasks = [task_to_predict(own.settings, scaled, device) for own, scaled in predictors]
    loaders = [loader.converting(conversion.for_model(scaled)) for _, scaled in predictors]
    shared = (
        loaders[0]
        if len(loaders) == 1
        else loader.converting(replace(conversion, exact_inputs=EVERY))
    )
    at_once = min(_rows_at_once(task, loader, spec) for task in tasks)
    orders = []
    if isinstance(loader, ShardLoader) and loader.rows:
        orders = subjects.to_file_order(loader.data, spec.settings, predictors[0].scaled)
    first = 0 if whole else loader.first_sampled
    for batch in (
        subjects.framing(spec.settings).one_application(shared).sample(None, at_once, whole)
    ):
        rows = range(first, first + batch.rows)
        first = rows.stop
        of_tasks = []
        for task, own in zip(tasks, loaders, strict=True):
            converted = batch if own is shared else own.batching.conversion.tensors(batch)
            of_tasks.append(_checked_predictions(task, converted, BatchOrigin(own, rows)))
        for application, members in enumerate(zip(*of_tasks, strict=True)):
            arrays = tuple(map(_as_array, _with_deviations([one.outputs for one in members])))
            if len(members[0].outputs) == len(orders):
                arrays = tuple(order(array) for order, array in zip(cycle(orders), arrays))
            outside = _outside(predictors, rows)
            yield PredictedRows(arrays, application, batch.rows, members[0].names, outside)


def _checked_predictions(
    task: Task, batch: MicroBatch, origin: BatchOrigin
) -> Iterator[ModelOutputs]:
    """Refuse inputs that do not fit, after the task's own checks and before the model's call."""
    pending = task.predict(batch, origin)
    require_fitting_inputs(task.forward.scaled, task.model_inputs(batch))
    return pending


def _with_deviations(of_members: Sequence[Values]) -> Values:
    if len(of_members) == 1:
        return of_members[0]
    stacks = [stack.detach() for stack in stacked(of_members)]
    return *(stack.mean(0) for stack in stacks), *(stack.std(0) for stack in stacks)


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


def _rows_at_once(task: Task, loader: Loader, spec: RunSpec) -> int:
    """Return the rows that the model can take, or on a small budget as few as in training."""
    liked = task.forward.rows_at_once()
    afforded = liked * parse_size(spec.settings.memory_budget) // _AMPLE_BUDGET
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
