"""Predictions of a trained model, with the rows shared among the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from hpctrain.base.errors import InputError, listing
from hpctrain.base.log import logger
from hpctrain.base.units import parse_size
from hpctrain.builders.fields import inputs_of
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.runtime import Runtime
from hpctrain.builders.shape_checks import require_fitting_inputs
from hpctrain.data.forecasting import read_windows
from hpctrain.grids.building import one_application, stepping_of
from hpctrain.grids.rollout import Forcings, Stepping
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY, FieldRoles, MicroBatch, WholeMappings
from hpctrain.loaders.own_batches import OwnBatchLoader
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.ensemble import stacked
from hpctrain.models.scaled import ScaledModel, Value, Values, as_tuple, dtype_of
from hpctrain.settings.checking import make_settings
from hpctrain.settings.run_spec import RunSpec, are_paths
from hpctrain.tasks.forward import Forward
from hpctrain.workflows.loading import Predictor

Arrays = tuple[np.ndarray, ...]
NAMED_ROWS = 10
_AMPLE_BUDGET = 64 << 20


class Piece(NamedTuple):
    """The outputs for a rank's next rows. A rollout gives them one application at a time.

    Attributes:
        arrays: Of an ensemble, each output's mean, and then each one's deviation.
        names: Of the outputs, if the model gives a named tuple.
        outside: The rows that the model says lie outside what it was trained on.
    """

    arrays: Arrays
    application: int = 0
    rows: int = 0
    names: tuple[str, ...] = ()
    outside: Sequence[int] = ()


def for_predicting(spec: RunSpec, rollout: int = 1, stride: int = 1) -> RunSpec:
    """How a run was rolled out and strided in training does not bear on its predictions."""
    given = {"rollout": rollout, "valid_rollout": None, "stride": stride, "slices": None}
    if (rollout, stride) == (1, 1):
        return spec.changed(**given)
    checked = make_settings(spec.settings.model_dump() | given)
    return spec.changed(**{name: getattr(checked, name) for name in given})


def predict(spec: RunSpec, runtime: Runtime, scaled: ScaledModel, data: object) -> Arrays:
    """All predictions on every rank, or with `per_rank` each rank's own. Collective."""
    loader, group = loader_of(spec, runtime, scaled, data), runtime.group
    # Ranks would interleave the rows of an object's own batches, so each takes them all.
    alone = isinstance(loader, OwnBatchLoader) or spec.settings.per_rank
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


def loader_of(spec: RunSpec, runtime: Runtime, scaled: ScaledModel, data: object) -> Loader:
    """Collective."""
    roles = FieldRoles(tuple(spec.settings.inputs))
    if spec.settings.objective and spec.collate_fn and not scaled.columns:
        roles = WholeMappings(roles.inputs)
    elif are_paths(data) or (spec.settings.objective and len(scaled.columns) < len(roles.inputs)):
        roles = inputs_of(spec.settings, scaled)
    elif len(scaled.columns) > len(roles.inputs):  # trained on a tuple of unnamed inputs
        roles = FieldRoles(tuple(f"input {number}" for number in range(len(scaled.columns))))
    builder = LoaderBuilder(spec, runtime, dtype_of(scaled.model), roles=roles)
    return builder.for_one_pass(data, scaled)


def predictions(
    predictors: Sequence[Predictor], runtime: Runtime, loader: Loader, whole: bool = False
) -> Iterator[Piece]:
    """For this rank's stretch of the rows, in order, or with `whole` for all of them.

    The members of an ensemble share one pass over the data, and each is rolled out by itself.
    """
    device, spec, conversion = runtime.device, predictors[0].spec, loader.batching.conversion
    forwards = [
        Forward(scaled.to(device), device, own.settings.precision) for own, scaled in predictors
    ]
    loaders = [loader.converting(conversion.for_model(scaled)) for _, scaled in predictors]
    shared = (
        loaders[0]
        if len(loaders) == 1
        else loader.converting(replace(conversion, exact_inputs=EVERY))
    )
    at_once = min(_rows_at_once(forward, loader, spec) for forward in forwards)
    first = 0 if whole else loader.first_sampled
    for batch in one_application(shared, spec.settings).sample(None, at_once, whole):
        rows = range(first, first := first + batch.rows)
        each = [
            _applications(
                spec,
                forward,
                own,
                batch if own is shared else own.batching.conversion.tensors(batch),
                rows,
            )
            for forward, own in zip(forwards, loaders, strict=True)
        ]
        for application, outputs in enumerate(zip(*each, strict=True)):
            names = getattr(outputs[0], "_fields", ())
            unscaled = [
                one.scaled.unscale(as_tuple(output))
                for one, output in zip(forwards, outputs, strict=True)
            ]
            arrays = tuple(map(_as_array, _with_deviations(unscaled)))
            yield Piece(arrays, application, batch.rows, names, _outside(predictors, rows))


def _applications(
    spec: RunSpec, forward: Forward, loader: Loader, batch: MicroBatch, rows: range
) -> Iterator[Value]:
    """One model's output each time that it is applied, in scaled units."""
    stepping, count = stepping_of(spec.settings), spec.settings.rollout
    if count == 1:
        require_fitting_inputs(forward.scaled, batch.inputs)
        each: Iterator[Value] = map(forward, [batch.inputs])
    else:
        forcings = _forcings(stepping, count, loader, batch, rows)
        require_fitting_inputs(forward.scaled, stepping.first_inputs(batch.inputs))
        each = stepping.roll(forward, batch.inputs, forcings, count)
    lengths = {(batch.rows,), *(values.shape[:1] for values in batch.inputs if loader.is_ragged)}
    for _ in range(count):
        with forward.evaluating():
            output = next(each)
        if not all(torch.is_tensor(one) and one.shape[:1] in lengths for one in as_tuple(output)):
            raise InputError(
                "To predict, the model must return tensors with a row for each input row"
                f"{', or for each element of a concatenated input' * loader.is_ragged}."
            )
        yield output


def _with_deviations(of_members: Sequence[Values]) -> Values:
    if len(of_members) == 1:
        return of_members[0]
    stacks = [stack.detach() for stack in stacked(of_members)]
    return *(stack.mean(0) for stack in stacks), *(stack.std(0) for stack in stacks)


def _outside(predictors: Sequence[Predictor], rows: range) -> list[int]:
    said = (getattr(one.scaled.model, "outside_training_range", None) for one in predictors)
    return sorted(
        {rows[n] for flags in said if flags is not None for n in flags.nonzero()[:, 0].tolist()}
    )


def warn_of_outside(count: int, first: Sequence[int], rows: int) -> None:
    if count:
        logger.warning(
            f"{count:,} of the {rows:,} rows lie outside the range of the training data, so their "
            f"predictions are extrapolated. The first, counted from 0: "
            f"{listing(first[:NAMED_ROWS])}."
        )


def _forcings(
    stepping: Stepping, count: int, loader: Loader, batch: MicroBatch, rows: range
) -> Forcings:
    """Files are read as the rollout goes, and other data must hold all the steps."""
    batching = loader.batching
    names = {index: batching.roles.inputs[index] for index in stepping.forced}
    needed = stepping.steps_in + (count - 1) * stepping.steps_out
    if not isinstance(loader, ShardLoader):
        for index, name in names.items():
            if batch.inputs[index].shape[1:2] != (needed,):
                raise InputError(
                    f"For this rollout, each row of {name!r} must hold {needed} steps."
                )
        return stepping.forcings_in(batch.inputs)

    def read(at: int) -> dict[int, torch.Tensor]:
        fields = loader.data.fields
        steps = {
            name: (fields[name].steps or range(0))[at : at + stepping.steps_in]
            for name in names.values()
        }
        if any(len(some) < stepping.steps_in for some in steps.values()):
            raise InputError(f"For this rollout, {listing(steps)} must have {needed} steps.")
        arrays = read_windows(loader.data, rows, steps)
        raw = batch._replace(inputs=tuple(arrays.get(name) for name in batching.roles.inputs))
        inputs = batching.conversion.tensors(raw).inputs
        return {index: inputs[index].to(batching.device) for index in names}

    return read if names else stepping.forcings_in(batch.inputs)


def _rows_at_once(forward: Forward, loader: Loader, spec: RunSpec) -> int:
    """As many as the model likes, but under a small budget fewer, down to those of training."""
    liked = forward.rows_at_once()
    afforded = liked * parse_size(spec.settings.memory_budget) // _AMPLE_BUDGET
    return min(liked, max(afforded, loader.batching.rows_per_micro_batch))


def _as_array(values: torch.Tensor) -> np.ndarray:
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def require_row_shapes(piece: Arrays, first: Arrays) -> None:
    ours, theirs = ([list(array.shape[1:]) for array in arrays] for arrays in (piece, first))
    if ours != theirs:
        raise InputError(
            f"The model gives rows of shape {theirs} for one batch and {ours} for another. To "
            "predict, make it pad them to one shape."
        )


def output_name(index: int, kind: str = "prediction") -> str:
    return f"{kind}_{index + 1}" if index else kind
