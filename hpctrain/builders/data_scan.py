"""Looks at the data before training: which fields to scale, and which classes occur."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.named_batch import NamedBatch
from hpctrain.loaders.schema import FieldSchema, Schema
from hpctrain.models.protocols import AdaptsToData
from hpctrain.tasks.losses import LabelRange, Loss
from hpctrain.train.describing import shared_schema
from hpctrain.train.passes import one_pass

Labels = Sequence[LabelRange | None]  # each target's classes, or None if it holds probabilities


def scaled_inputs(inputs: Sequence[FieldSchema], integers_too: bool) -> list[bool]:
    """Return for each input whether its type can be scaled."""
    return [field.is_float or (field.is_real and integers_too) for field in inputs]


def scaled_targets(schema: Schema, loss: Loss) -> list[bool]:
    """Return for each target whether its type and the loss allow scaling it."""
    return [field.is_float and not loss.classifies for field in schema.targets]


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


def show_data_to(
    model: AdaptsToData, adapt: Callable[[Any], None], train: Loader, group: Group
) -> None:
    """Let a model measure each batch, and give `adapt` the sum of the results. Collective."""
    roles, conversion = train.batching.roles, replace(train.batching.conversion, masks=False)
    assert isinstance(model, nn.Module)
    model.cpu()  # where its batches are

    def of_batch(batch: MicroBatch) -> list[Any]:
        names, members = (*roles.inputs, *roles.targets), (*batch.inputs, *batch.targets)
        named = NamedBatch(zip(names, members, strict=False))
        named.note_weights(roles.targets, batch.weights)
        return [model.measure_data(named)]

    with torch.no_grad():
        schema, rows = shared_schema(train, group), train.batching.rows_per_micro_batch
        unmasked = train.converting(conversion)
        (measured,) = one_pass(unmasked, group, schema, of_batch, operator.add, rows)
        group.run_on_all(lambda: adapt(measured))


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
