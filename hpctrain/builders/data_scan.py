"""Looks at the data before training: which fields to scale, and which classes occur."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY, MicroBatch
from hpctrain.loaders.schema import FieldSchema, Schema
from hpctrain.models.protocols import AdaptsToData
from hpctrain.tasks.losses import LabelRange, Loss
from hpctrain.train.describing import shared_schema
from hpctrain.train.passes import one_pass

Labels = Sequence[LabelRange | None]  # each target's classes, or None if it holds probabilities

_MOST_GUESSED_CLASSES = 20


def scaled_inputs(inputs: Sequence[FieldSchema], integers_too: bool) -> list[bool]:
    """Return for each input whether its type can be scaled."""
    return [field.is_float or (field.is_real and integers_too) for field in inputs]


def scaled_targets(schema: Schema, loss: Loss) -> list[bool]:
    """Return for each target whether its type and the loss allow scaling it."""
    return [field.is_float and not loss.classifies for field in schema.targets]


def without_labels(
    wanted: list[bool], loader: Loader, group: Group, schema: Schema, loss: Loss
) -> list[bool]:
    """Return `wanted` without the targets whose values look like labels. Collective.

    A user's loss or objective does not say whether it takes labels, so the values must.
    """
    if not any(wanted):
        return wanted
    conversion = loader.batching.conversion

    def extent_of(exact: Tensor) -> _Extent:
        rounded = exact.to(conversion.dtype)  # A label may be off in its last digits.
        # A tiny value that rounds to 0 is not the label 0.
        values = torch.where(rounded == 0, exact, rounded)
        return _Extent.of(values.where(rounded.isfinite(), exact), loss.ignored_label)

    def of_batch(batch: MicroBatch) -> list[_Extent]:
        pairs = zip(batch.targets, wanted, strict=True)
        return [extent_of(values) if is_wanted else _Extent() for values, is_wanted in pairs]

    exact = loader.without_inputs().converting(replace(conversion, exact_targets=EVERY))
    extents = one_pass(exact, group, schema, of_batch, _Extent.joined)
    return [w and not extent.are_labels() for w, extent in zip(wanted, extents, strict=True)]


def survey_labels(loss: Loss, train: Loader, valid: Loader | None, group: Group) -> Labels:
    """Refuse labels that no classifier takes, and find which classes occur."""
    if not loss.classifies:
        return []
    schema = shared_schema(train, group)
    found = [_labels(loader, group, schema, loss) for loader in (train, valid) if loader]
    return [
        max(filter(None, ranges), key=lambda labels: labels.highest) if all(ranges) else None
        for ranges in zip(*filter(None, found), strict=True)
    ]


def show_data_to(model: AdaptsToData, train: Loader, group: Group) -> None:
    """Let a new model measure each batch, and adapt to the sum of the results. Collective."""
    roles, conversion = train.batching.roles, replace(train.batching.conversion, masks=False)

    def of_batch(batch: MicroBatch) -> list[Any]:
        names, members = (*roles.inputs, *roles.targets), (*batch.inputs, *batch.targets)
        return [model.measure_data(dict(zip(names, members, strict=False)))]

    on_cpu = train.changed(conversion=conversion, device=torch.device("cpu"))
    with torch.no_grad():
        schema, rows = shared_schema(train, group), train.batching.rows_per_micro_batch
        (measured,) = one_pass(on_cpu, group, schema, of_batch, operator.add, rows)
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


def _labels(loader: Loader, group: Group, schema: Schema, loss: Loss) -> Labels:
    def of_batch(batch: MicroBatch) -> list[_Extent]:
        return [_Extent.of(target, loss.ignored_label) for target in batch.targets]

    extents = one_pass(loader.without_inputs(), group, schema, of_batch, _Extent.joined)
    ranges: list[LabelRange | None] = []
    for target, extent in zip(schema.targets, extents, strict=False):
        lowest, highest, has_fractions = extent if extent != _Extent() else _Extent(0, 0)
        may_be_probabilities = loss.kind == "binary" or math.prod(target.entry_shape) > 1
        if loss.kind == "classes" and lowest >= 0 and not has_fractions:
            ranges.append(LabelRange(int(lowest), int(highest)))
        elif lowest >= 0 and highest <= 1 and may_be_probabilities:
            ranges.append(None)
        else:
            wanted = "lie between 0 and 1" if loss.kind == "binary" else "be whole numbers from 0"
            raise InputError(
                f"The labels are out of range: they run from {lowest:g} to {highest:g}, and for "
                f"this loss they must {wanted}."
            )
    return ranges
