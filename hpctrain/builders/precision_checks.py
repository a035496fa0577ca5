"""Refuses unscaled data that float32 cannot hold: its size, or the digits in which it varies."""

from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.moments import Moments
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import EVERY, MicroBatch
from hpctrain.loaders.schema import place_of
from hpctrain.loaders.weights import spread
from hpctrain.models.scaled import ScaledModel, Value
from hpctrain.train.describing import shared_schema
from hpctrain.train.passes import one_pass

_FIRST_ROWS = 16
# Rounding harms a column once its errors exceed this share of the column's deviation,
_SHARE_OF_COLUMN = 0.01
# and this share of the largest deviation in its field. So a profile's flat ends do not count.
_SHARE_OF_FIELD = 0.001
_FLOAT64_NOISE = 1e-14  # A column that varies less, relative to its size, is a constant.


class _Rounding(NamedTuple):
    """The moments of a field's values, and of their rounding errors in float32, by column."""

    values: Moments
    errors: Moments
    overflows: bool

    @classmethod
    def of(cls, member: Value, weights: Tensor | None) -> "_Rounding | None":
        """Measure a member, or return None if it is not rounded. Only tables have columns."""
        if not isinstance(member, Tensor) or member.dtype != torch.float64:
            return None
        if member.layout != torch.strided or not member.numel():
            return None
        counted = member.isfinite()
        if weights is not None:
            counted &= spread(weights, member.shape) > 0
        width = member.shape[1] if member.ndim == 2 else 1
        values, known = (one.cpu().reshape(-1, width).numpy() for one in (member, counted))
        errors = values - values.astype(np.float32)
        overflows = bool(np.isinf(errors[known]).any())
        return cls(Moments.of(values, known), Moments.of(errors, known), overflows)

    def is_harmful(self) -> bool:
        deviations, errors = (one.deviation() * one.varies() for one in (self.values, self.errors))
        harmless = np.maximum(_SHARE_OF_COLUMN * deviations, _SHARE_OF_FIELD * deviations.max())
        varies = deviations > _FLOAT64_NOISE * np.abs(self.values.mean)
        return self.overflows or bool((varies & (errors > harmless)).any())


def _joined(first: _Rounding | None, second: _Rounding | None) -> _Rounding | None:
    if not (first and second):
        return first or second
    moments = [first.values, first.errors, second.values, second.errors]
    if first.values.mean.shape != second.values.mean.shape:  # Batches are padded differently.
        moments = [one.pooled((0,)) for one in moments]
    overflows = first.overflows or second.overflows
    return _Rounding(moments[0] + moments[2], moments[1] + moments[3], overflows)


def require_digits(scaled: ScaledModel, loader: Loader, group: Group) -> None:
    """Refuse unscaled fields whose variation float32 would round away. Collective.

    This reads the first rows, and all rows only if those are suspect.
    """
    conversion, roles = loader.batching.conversion, loader.batching.roles
    scales = (*scaled.input_scales, *scaled.target_scales)
    is_all_scaled = all(scales) and len(scales) >= len(roles.inputs) + len(roles.targets)
    if conversion.dtype == torch.float64 or is_all_scaled:
        return
    exact = loader.converting(replace(conversion, exact_inputs=EVERY, exact_targets=EVERY))

    def measure(batch: MicroBatch) -> list[_Rounding | None]:
        members = (
            *zip_longest(batch.inputs, scaled.input_scales[: len(batch.inputs)], ()),
            *zip_longest(batch.targets, scaled.target_scales[: len(batch.targets)], batch.weights),
        )
        return [None if scale else _Rounding.of(one, weights) for one, scale, weights in members]

    def first_rows_are_suspect() -> bool:
        batch = None
        with suppress(NotImplementedError, TypeError):  # An object may have no `sample`.
            batch = next(exact.sample(_FIRST_ROWS, _FIRST_ROWS, whole=True), None)
        return bool(batch and any(one and one.is_harmful() for one in measure(batch)))

    with np.errstate(over="ignore", invalid="ignore"):
        if not group.run_on_root(first_rows_are_suspect):
            return
        schema = shared_schema(loader, group)
        found = one_pass(exact, group, schema, measure, _joined)
        names = _names("input", roles.inputs, len(schema.inputs))
        names += _names("target", roles.targets, len(schema.targets))
        for name, rounding in zip(names, found, strict=True):
            if rounding and rounding.is_harmful():
                raise InputError(
                    f"The {name} is too large, too small or too close to its mean for float32, "
                    "which would round its variation away. Set standardize to true, which scales "
                    "it in float64 first, or set dtype to float64."
                )


def _names(role: str, fields: tuple[str, ...], count: int) -> list[str]:
    if len(fields) == count:
        return [f"{role} {field!r}" for field in fields]
    return [place_of(role, index) for index in range(count)]
