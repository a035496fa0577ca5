"""Predictions of a trained network, with the rows shared among the ranks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hpctrain.builders.fields import inputs_of, trained_lengths
from hpctrain.builders.jobs import require_columns
from hpctrain.builders.loaders import Feeder
from hpctrain.builders.models import dtype_of
from hpctrain.builders.runtime import Machine
from hpctrain.errors import InputError
from hpctrain.loaders.loader import Feed
from hpctrain.loaders.micro_batch import Conversion, Layout
from hpctrain.loaders.own_batches import BatchFeed
from hpctrain.models.scaled import Network, as_tuple
from hpctrain.settings.run_spec import Plan, are_paths
from hpctrain.train.evaluation import Forward

Arrays = tuple[np.ndarray, ...]


def predict(plan: Plan, machine: Machine, network: Network, data: Any) -> Arrays:
    """All predictions on every rank, or with `per_rank` each rank's own. Collective."""
    feed, group = feed_of(plan, machine, network, data), machine.group
    # Ranks would interleave the rows of an object's own batches, so each takes them all.
    alone = isinstance(feed, BatchFeed) or plan.settings.per_rank
    pieces = group.each(lambda: list(predictions(plan, machine, network, feed, alone)))
    if not alone:
        pieces = [piece for theirs in group.allgather(pieces) for piece in theirs]
    if not pieces:
        raise InputError("The data has no rows to predict.")
    for piece in pieces:
        require_row_shapes(piece, pieces[0])
    return tuple(np.concatenate(arrays) for arrays in zip(*pieces, strict=True))


def feed_of(plan: Plan, machine: Machine, network: Network, data: Any) -> Feed:
    """Collective."""
    layout = Layout(tuple(plan.settings.inputs))
    if are_paths(data):
        layout = inputs_of(plan.settings, network)
    elif len(network.columns) > len(layout.inputs):  # trained on a tuple of unnamed inputs
        layout = Layout(tuple(f"input {number}" for number in range(len(network.columns))))
    feeder = Feeder(plan, machine, Conversion(dtype_of(network.model)), layout)
    return feeder.for_one_pass(data, trained_lengths(layout, network))


def predictions(
    plan: Plan, machine: Machine, network: Network, feed: Feed, whole: bool = False
) -> Iterator[Arrays]:
    """For this rank's stretch of the rows, in order, or with `whole` for all of them."""
    forward = Forward(network.to(machine.device), machine.device, plan.settings.precision)
    for part in feed.sample(None, forward.rows_at_once(), whole):
        require_columns(network, part.inputs)
        with forward.evaluating():
            outputs = as_tuple(forward(part.inputs))
        if not all(torch.is_tensor(o) and o.shape[:1] == (part.rows,) for o in outputs):
            raise InputError(
                "To predict, the model must return tensors with a row for each input row."
            )
        yield tuple(
            (o.float() if o.dtype == torch.bfloat16 else o).numpy(force=True)
            for o in network.unscale(outputs)
        )


def require_row_shapes(piece: Arrays, first: Arrays) -> None:
    ours, theirs = ([list(array.shape[1:]) for array in arrays] for arrays in (piece, first))
    if ours != theirs:
        raise InputError(
            f"The model gives rows of shape {theirs} for one batch and {ours} for another. To "
            "predict, make it pad them to one shape."
        )


def output_name(index: int) -> str:
    return f"prediction_{index + 1}" if index else "prediction"
