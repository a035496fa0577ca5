"""Passes over the data before training: for its shapes, its scaling and its labels."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from operator import add
from typing import Any, TypeVar

import torch
from torch import Tensor

from hpctrain.cluster import signals
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError, Interrupted
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.targets import spread
from hpctrain.models.scaled import Scale
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.moments import Moments

T = TypeVar("T")

_VALUES_AT_ONCE = 1 << 18
# A short pass is worth finishing after a signal, because then there is something to save.
_SECONDS_AFTER_SIGNAL = 2.0


def first_row(loader: Loader, group: Group) -> MicroBatch:
    """On the CPU, from the lowest rank that has a row."""

    def read() -> MicroBatch | None:
        part = next(loader.sample(1), None)
        return part and part.map(lambda v: v[:1].cpu().clone() if isinstance(v, Tensor) else v, 1)

    if not loader.batching.per_rank:
        found = group.run_on_root(read)
    else:
        found = next(filter(None, group.allgather(group.run_on_all(read))), None)
    if found is None:
        raise InputError("The training data has no rows.")
    return found


def measure_scales(
    loader: Loader, group: Group, row: MicroBatch, integers_too: bool, targets_too: bool
) -> tuple[list[Scale | None], list[Scale | None]]:
    """The scales of the inputs and of the targets, with None for those that stay as they are."""
    members = (*row.inputs, *row.targets)
    scaled = [
        index
        for index, values in enumerate(members)
        if isinstance(values, Tensor) and not values.is_complex()
        if (values.is_floating_point() or (integers_too and index < len(row.inputs)))
        if index < len(row.inputs) or targets_too
    ]

    def of_part(part: MicroBatch) -> list[Moments]:
        values, weights = (*part.inputs, *part.targets), (None,) * len(part.inputs) + part.weights
        for index in scaled:
            if values[index].shape[1:] != members[index].shape[1:]:
                raise InputError("standardize needs rows of one shape. Set it to false.")
        return [_moments(values[index], weights[index]) for index in scaled]

    total = _pass(loader, group, row, of_part, lambda a, b: list(map(add, a, b)))
    scales: list[Scale | None] = [None] * len(members)
    for index, moments in zip(scaled, total or [], strict=False):
        dtype = loader.batching.conversion.dtype
        mean, deviation = (
            torch.tensor(v, dtype=dtype) for v in (moments.mean, moments.deviation())
        )
        scales[index] = Scale(mean, deviation.where(deviation > 0, 1))
    return scales[: len(row.inputs)], scales[len(row.inputs) :]


def measure_labels(
    loader: Loader, group: Group, row: MicroBatch, loss: Loss
) -> list[tuple[int, int] | None]:
    """Each target's lowest and highest class, or None if it holds probabilities."""

    def of_part(part: MicroBatch) -> list[tuple[float, float, bool]]:
        known = (t[t.isfinite() & (t != loss.ignored_label)].double() for t in part.targets)
        return [
            (t.min().item(), t.max().item(), bool((t % 1).any())) if len(t) else (0, 0, False)
            for t in known
        ]

    def merged(a: list[Any], b: list[Any]) -> list[Any]:
        return [(min(x[0], y[0]), max(x[1], y[1]), x[2] or y[2]) for x, y in zip(a, b, strict=True)]

    ranges: list[tuple[int, int] | None] = []
    found = _pass(loader.without_inputs(), group, row, of_part, merged) or []
    for target, (lowest, highest, fractional) in zip(row.targets, found, strict=False):
        if loss.kind == "classes" and lowest >= 0 and not fractional:
            ranges.append((int(lowest), int(highest)))
        elif lowest >= 0 and highest <= 1 and (loss.kind == "binary" or target.numel() > 1):
            ranges.append(None)
        else:
            wanted = "lie between 0 and 1" if loss.kind == "binary" else "be whole numbers from 0"
            raise InputError(
                f"The labels are out of range: they run from {lowest:g} to {highest:g}, and for "
                f"this loss they must {wanted}."
            )
    return ranges


def _moments(values: Tensor, weights: Tensor | None) -> Moments:
    counted = None if weights is None else (spread(weights, values.shape) > 0).cpu().numpy()
    return Moments.of(values.cpu().double().numpy(), counted)


def _pass(
    loader: Loader,
    group: Group,
    row: MicroBatch,
    of_part: Callable[[MicroBatch], T],
    merged: Callable[[T, T], T],
) -> T | None:
    width = sum(math.prod(getattr(v, "shape", ())) for v in (*row.inputs, *row.targets))
    cut_short = False

    def results() -> Iterator[T]:
        nonlocal cut_short
        for part in loader.sample(at_once=max(1, _VALUES_AT_ONCE // max(width, 1))):
            if cut_short := signals.pending_for(_SECONDS_AFTER_SIGNAL):
                return
            yield of_part(part)

    def total(found: Iterator[T]) -> T | None:
        first = next(found, None)
        return None if first is None else reduce(merged, found, first)

    gathered = group.gather(group.run_on_all(lambda: total(results())))
    if any(group.allgather(cut_short)):
        raise Interrupted
    return group.run_on_root(lambda: total(theirs for theirs in gathered if theirs is not None))
