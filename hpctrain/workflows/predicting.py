"""Predictions of a trained model, with the rows shared among the ranks."""

from collections.abc import Iterator

import numpy as np
import torch

from hpctrain.builders.fields import inputs_of
from hpctrain.builders.fitness import require_fitting_inputs
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.models import dtype_of
from hpctrain.builders.runtime import Runtime
from hpctrain.errors import InputError
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import FieldRoles, WholeMappings
from hpctrain.loaders.own_batches import OwnBatchLoader
from hpctrain.models.scaled import ScaledModel, as_tuple
from hpctrain.settings.run_spec import RunSpec, are_paths
from hpctrain.tasks.forward import Forward
from hpctrain.units import parse_size

Arrays = tuple[np.ndarray, ...]
_AMPLE_BUDGET = 64 << 20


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
        require_row_shapes(piece, pieces[0])
    return tuple(np.concatenate(arrays) for arrays in zip(*pieces, strict=True))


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
) -> Iterator[Arrays]:
    """For this rank's stretch of the rows, in order, or with `whole` for all of them."""
    forward = Forward(scaled.to(runtime.device), runtime.device, spec.settings.precision)
    loader = loader.converting(loader.batching.conversion.for_model(scaled))
    for batch in loader.sample(None, _rows_at_once(forward, loader, spec), whole):
        require_fitting_inputs(scaled, batch.inputs)
        with forward.evaluating():
            outputs = as_tuple(forward(batch.inputs))
        if not all(torch.is_tensor(o) and o.shape[:1] == (batch.rows,) for o in outputs):
            raise InputError(
                "To predict, the model must return tensors with a row for each input row."
            )
        yield tuple(map(_as_array, scaled.unscale(outputs)))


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
