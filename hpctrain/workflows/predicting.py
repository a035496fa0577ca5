"""Predictions of a trained model, with the rows shared among the ranks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from hpctrain.builders.fields import inputs_of
from hpctrain.builders.fitness import require_fitting_inputs
from hpctrain.builders.grids import one_application, stepping_of
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.runtime import Runtime
from hpctrain.data.forecasting import read_windows
from hpctrain.errors import InputError, listing
from hpctrain.loaders.loader import Loader, ShardLoader
from hpctrain.loaders.micro_batch import FieldRoles, MicroBatch, WholeMappings
from hpctrain.loaders.own_batches import OwnBatchLoader
from hpctrain.models.scaled import Members, ScaledModel, as_tuple, dtype_of
from hpctrain.settings.checking import make_settings
from hpctrain.settings.run_spec import RunSpec, are_paths
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.rollout import Forcings, Stepping
from hpctrain.units import parse_size

Arrays = tuple[np.ndarray, ...]
_AMPLE_BUDGET = 64 << 20


class Piece(NamedTuple):
    """The outputs for a rank's next rows. A rollout gives them one application at a time."""

    arrays: Arrays
    application: int = 0


def for_predicting(spec: RunSpec, rollout: int = 1, stride: int = 1) -> RunSpec:
    """How a run was rolled out and strided in training does not bear on its predictions."""
    given = {"rollout": rollout, "valid_rollout": None, "stride": stride}
    if (rollout, stride) == (1, 1):
        return spec.changed(**given)
    checked = make_settings(spec.settings.model_dump() | given)
    return spec.changed(**{name: getattr(checked, name) for name in given})


def predict(spec: RunSpec, runtime: Runtime, scaled: ScaledModel, data: object) -> Arrays:
    """All predictions on every rank, or with `per_rank` each rank's own. Collective."""
    loader, group = loader_of(spec, runtime, scaled, data), runtime.group
    # Ranks would interleave the rows of an object's own batches, so each takes them all.
    alone = isinstance(loader, OwnBatchLoader) or spec.settings.per_rank
    pieces = group.run_on_all(lambda: list(predictions(spec, runtime, scaled, loader, alone)))
    if not alone:
        pieces = [piece for theirs in group.allgather(pieces) for piece in theirs]
    if not pieces:
        raise InputError("The data has no rows to predict.")
    for piece in pieces:
        require_row_shapes(piece.arrays, pieces[0].arrays)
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
    spec: RunSpec, runtime: Runtime, scaled: ScaledModel, loader: Loader, whole: bool = False
) -> Iterator[Piece]:
    """For this rank's stretch of the rows, in order, or with `whole` for all of them."""
    forward = Forward(scaled.to(runtime.device), runtime.device, spec.settings.precision)
    loader = loader.converting(loader.batching.conversion.for_model(scaled))
    stepping, count = stepping_of(spec.settings), spec.settings.rollout
    first = 0 if whole else loader.first_sampled
    for batch in one_application(loader, spec.settings).sample(
        None, _rows_at_once(forward, loader, spec), whole
    ):
        if count == 1:
            require_fitting_inputs(scaled, batch.inputs)
            each: Iterator[Members] = (as_tuple(forward(inputs)) for inputs in [batch.inputs])
        else:
            forcings = _forcings(
                stepping, count, loader, batch, range(first, first := first + batch.rows)
            )
            require_fitting_inputs(scaled, stepping.first_inputs(batch.inputs))
            each = stepping.roll(forward, batch.inputs, forcings, count)
        for application in range(count):
            with forward.evaluating():
                outputs = next(each)
            if not all(torch.is_tensor(o) and o.shape[:1] == (batch.rows,) for o in outputs):
                raise InputError(
                    "To predict, the model must return tensors with a row for each input row."
                )
            yield Piece(tuple(map(_as_array, scaled.unscale(outputs))), application)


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


def output_name(index: int) -> str:
    return f"prediction_{index + 1}" if index else "prediction"
