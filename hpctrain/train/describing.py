"""Gives all ranks one description of a loader's rows, even if some ranks have no rows."""

import math
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.schema import Schema

T = TypeVar("T")


def shared_schema(loader: Loader, group: Group) -> Schema:
    """Return the schema of the lowest rank that has a row. Collective."""

    def describe() -> Schema | None:
        return loader.schema if loader.rows and loader.schema.inputs else None

    return _required(_from_lowest_rank(describe, loader, group))


def first_row(loader: Loader, group: Group) -> MicroBatch:
    """Return the first row of the lowest rank that has one, on the CPU. Collective."""
    return _required(_from_lowest_rank(lambda: _first_row(loader), loader, group))


def values_per_row(schema: Schema, loader: Loader, group: Group) -> int:
    """Count the inputs' and targets' values in a row, or in the first ragged one. Collective."""
    if not any(field.is_ragged for field in schema.fields):
        return sum(math.prod(field.shape) for field in schema.fields)
    row = _from_lowest_rank(lambda: _first_row(loader), loader, group)
    members = (*row.inputs, *row.targets) if row else ()
    return sum(math.prod(getattr(values, "shape", ())) for values in members)


def _first_row(loader: Loader) -> MicroBatch | None:
    if not (batch := next(loader.on_host().sample(1), None)):
        return None
    kept = slice(None if loader.is_ragged else 1)
    return batch.map(lambda v: v[kept].clone() if isinstance(v, Tensor) else v, 1)


def _from_lowest_rank(read: Callable[[], T | None], loader: Loader, group: Group) -> T | None:
    if not loader.batching.per_rank:
        return group.run_on_root(read)
    return next(filter(None, group.allgather(group.run_on_all(read))), None)


def _required(found: T | None) -> T:
    if found is None:
        raise InputError("The training data has no rows.")
    return found
