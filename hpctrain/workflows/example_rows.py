"""Inputs to trace an export with, and to check it on."""

from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain._comm import Alone
from hpctrain.builders.fields import fitted_roles, inputs_of, open_shards, trained_lengths
from hpctrain.builders.fitness import require_fitting_inputs
from hpctrain.builders.models import dtype_of
from hpctrain.errors import InputError
from hpctrain.loaders.micro_batch import Conversion
from hpctrain.models.scaled import InputSpec, Scale, ScaledModel
from hpctrain.settings.schema import Settings

ROWS = 24


class Examples(NamedTuple):
    inputs: tuple[Tensor, ...]  # of ROWS rows each
    made_up: bool


def example_rows(scaled: ScaledModel, settings: Settings, paths: list[str] | None) -> Examples:
    if paths:
        return Examples(_read(scaled, settings, paths), made_up=False)
    if not scaled.columns:
        raise InputError("The run has not recorded its inputs' shapes. Give some rows with --data.")
    random = torch.Generator().manual_seed(0)
    pairs = zip_longest(scaled.columns, scaled.input_scales)
    return Examples(tuple(_made_up(*pair, random) for pair in pairs), made_up=True)


def _read(scaled: ScaledModel, settings: Settings, paths: list[str]) -> tuple[Tensor, ...]:
    roles = inputs_of(settings, scaled)
    data = open_shards(paths, settings, roles, Alone(), pad_to=trained_lengths(roles, scaled))
    if not len(data):
        raise InputError("The data has no rows to take examples from.")
    batch = next(iter(data.subset(0, ROWS).batches(ROWS, shuffle=False)))
    conversion = Conversion(dtype_of(scaled.model))
    inputs = conversion.tensors(fitted_roles(roles, data).split(batch)).inputs
    require_fitting_inputs(scaled, inputs)
    return tuple(values[torch.arange(ROWS) % len(values)] for values in inputs)


def _made_up(column: InputSpec, scale: Scale | None, random: torch.Generator) -> Tensor:
    """Within a deviation of the mean, or else between 0 and 1, which few models refuse."""
    dtype = getattr(torch, column.dtype)
    values = torch.rand(ROWS, *column.shape, generator=random, dtype=torch.float64)
    if scale:
        values = scale.undo(2 * values - 1)
    return (values if dtype.is_floating_point or dtype.is_complex else values.round()).to(dtype)
