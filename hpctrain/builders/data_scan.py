"""Passes over the data before training: for its shapes and its labels."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY, MicroBatch
from hpctrain.loaders.schema import Schema
from hpctrain.models.scaled import Value, Values
from hpctrain.tasks.losses import LabelRange, Loss
from hpctrain.train.passes import one_pass

T = TypeVar("T")
Labels = Sequence[LabelRange | None]  # each target's classes, or None if it holds probabilities

_MOST_GUESSED_CLASSES = 20


def shared_schema(loader: Loader, group: Group) -> Schema:
    """Return the schema of the lowest rank that has a row, on all ranks. Collective."""

    def describe() -> Schema | None:
        return loader.schema if loader.rows and loader.schema.inputs else None

    return _from_lowest_rank(describe, loader, group)


def first_row(loader: Loader, group: Group) -> MicroBatch:
    """Return the first row of the lowest rank that has one, on the CPU. Collective."""

    def read() -> MicroBatch | None:
        if not (batch := next(loader.sample(1), None)):
            return None
        kept = slice(None if loader.is_ragged else 1)
        return batch.map(lambda v: v[kept].cpu().clone() if isinstance(v, Tensor) else v, 1)

    return _from_lowest_rank(read, loader, group)


def _from_lowest_rank(read: Callable[[], T | None], loader: Loader, group: Group) -> T:
    if not loader.batching.per_rank:
        found = group.run_on_root(read)
    else:
        found = next(filter(None, group.allgather(group.run_on_all(read))), None)
    if found is None:
        raise InputError("The training data has no rows.")
    return found


def scaled_inputs(inputs: Values, integers_too: bool) -> list[bool]:
    return [_is_real(values) and (values.is_floating_point() or integers_too) for values in inputs]


def _is_real(values: Value) -> bool:
    return isinstance(values, Tensor) and not values.is_complex()


def scaled_targets(row: MicroBatch, loss: Loss) -> list[bool]:
    return [_is_real(v) and v.is_floating_point() and not loss.classifies for v in row.targets]


def without_labels(
    wanted: list[bool], loader: Loader, group: Group, row: MicroBatch, loss: Loss
) -> list[bool]:
    """Return `wanted` without the targets whose values look like labels. Collective.

    A user's loss or objective does not say whether it takes labels, so the values must.
    """
    if not any(wanted):
        return wanted
    conversion = loader.batching.conversion

    def extent_of(exact: Tensor) -> _Extent:
        rounded = exact.to(conversion.dtype)  # which forgives labels their last digits
        values = torch.where(rounded == 0, exact, rounded)  # but tiny values are not the label 0
        return _Extent.of(values.where(rounded.isfinite(), exact), loss.ignored_label)

    def of_batch(batch: MicroBatch) -> list[_Extent]:
        pairs = zip(batch.targets, wanted, strict=True)
        return [extent_of(values) if is_wanted else _Extent() for values, is_wanted in pairs]

    exact = loader.without_inputs().converting(replace(conversion, exact_targets=EVERY))
    extents = one_pass(exact, group, row, of_batch, _Extent.joined)
    return [w and not extent.are_labels() for w, extent in zip(wanted, extents, strict=True)]


def survey_labels(loss: Loss, train: Loader, valid: Loader | None, group: Group) -> Labels:
    """Refuse labels that no classifier takes, and find which classes occur."""
    if not loss.classifies:
        return []
    row = first_row(train, group)
    found = [_labels(loader, group, row, loss) for loader in (train, valid) if loader]
    return [
        max(filter(None, ranges), key=lambda labels: labels.highest) if all(ranges) else None
        for ranges in zip(*filter(None, found), strict=True)
    ]


def show_data_to(model: Any, train: Loader, group: Group) -> None:
    """A new model may measure each batch, and adapt to the sum of what it has measured."""
    roles, conversion = train.batching.roles, replace(train.batching.conversion, masks=False)

    def of_batch(batch: MicroBatch) -> list[Any]:
        names, members = (*roles.inputs, *roles.targets), (*batch.inputs, *batch.targets)
        return [model.measure_data(dict(zip(names, members, strict=False)))]

    on_cpu = train.changed(conversion=conversion, device=torch.device("cpu"))
    with torch.no_grad():
        row, rows = first_row(train, group), train.batching.rows_per_micro_batch
        (measured,) = one_pass(on_cpu, group, row, of_batch, operator.add, rows)
        group.run_on_all(lambda: model.adapt_to_data(measured))


class _Extent(NamedTuple):
    """The range of a target's values, and whether any is not a whole number."""

    lowest: float = math.inf
    highest: float = -math.inf
    has_fractions: bool = False

    @classmethod
    def of(cls, target: Tensor, ignored: int) -> "_Extent":
        known = target[target.isfinite() & (target != ignored)].double()
        if not len(known):
            return cls()
        return cls(known.min().item(), known.max().item(), bool((known % 1).any()))

    def are_labels(self) -> bool:
        """Return whether the values look like probabilities, signs or classes."""
        if self.has_fractions:
            return self.lowest >= 0 and self.lowest + 0.5 < self.highest <= 1
        return self.lowest in (-1, 0) and self.highest <= _MOST_GUESSED_CLASSES

    def joined(self, other: "_Extent") -> "_Extent":
        lowest, highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        return _Extent(lowest, highest, self.has_fractions or other.has_fractions)


def _labels(loader: Loader, group: Group, row: MicroBatch, loss: Loss) -> Labels:
    def of_batch(batch: MicroBatch) -> list[_Extent]:
        return [_Extent.of(target, loss.ignored_label) for target in batch.targets]

    extents = one_pass(loader.without_inputs(), group, row, of_batch, _Extent.joined)
    ranges: list[LabelRange | None] = []
    for target, extent in zip(row.targets, extents, strict=False):
        lowest, highest, has_fractions = extent if extent != _Extent() else _Extent(0, 0)
        if loss.kind == "classes" and lowest >= 0 and not has_fractions:
            ranges.append(LabelRange(int(lowest), int(highest)))
        elif lowest >= 0 and highest <= 1 and (loss.kind == "binary" or target.numel() > 1):
            ranges.append(None)
        else:
            wanted = "lie between 0 and 1" if loss.kind == "binary" else "be whole numbers from 0"
            raise InputError(
                f"The labels are out of range: they run from {lowest:g} to {highest:g}, and for "
                f"this loss they must {wanted}."
            )
    return ranges
