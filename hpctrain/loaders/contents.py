"""Checksums of data that is given in Python, in parts that ranks can share."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from hpctrain.base.errors import InputError
from hpctrain.data.reader.digests import checksum, pieces
from hpctrain.loaders.nested import tensors_in
from hpctrain.models.scaled import Value

Part = Callable[[], int]

_PART_BYTES = 2**26
_PART_ITEMS = 4096
_DEEPEST = 40  # A batch may have 32 levels.


def parts_of(data: Value) -> list[Part]:
    """Return functions that each checksum a part of arrays, lists or torch's own Datasets.

    Any other Dataset makes its values by code, and has no parts.
    """
    if isinstance(data, np.ndarray | Tensor):
        runs = pieces(data, _PART_BYTES) if _is_dense(data) else [slice(None)]
        return [partial(_checksum_of_rows, data, rows) for rows in runs]
    if isinstance(data, list | tuple):
        runs = (slice(start, start + _PART_ITEMS) for start in range(0, len(data), _PART_ITEMS))
        return [partial(_checksum_of_rows, data, rows) for rows in runs]
    if type(data) is Subset:
        return [*parts_of(data.dataset), *parts_of(np.asarray(data.indices))]
    if type(data) is dict:
        members = list(data.values())
    elif isinstance(data, TensorDataset):
        members = list(data.tensors)
    else:
        members = data.datasets if isinstance(data, ConcatDataset) else []
    return [part for member in members for part in parts_of(member)]


def file_part(path: Path) -> Part:
    """Return a function that checksums a file's bytes."""

    def checksum_file() -> int:
        found = 0
        with path.open("rb") as file:
            while piece := file.read(2**20):
                found = checksum(np.frombuffer(piece, np.uint8), found)
        return found

    return checksum_file


def _is_dense(values: np.ndarray | Tensor) -> bool:
    return isinstance(values, np.ndarray) or values.layout == torch.strided


def _checksum_of_rows(data: Value, rows: slice) -> int:
    return _checksum(data if rows == slice(None) else data[rows], 0)


def _checksum(value: Value, before: int, depth: int = _DEEPEST) -> int:
    if not depth:
        raise InputError(f"The data is nested more than {_DEEPEST} deep. Does it contain itself?")
    if isinstance(value, Tensor):
        value = value.detach() if _is_dense(value) else value.to_sparse().coalesce().values()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return checksum(value, before)
    if isinstance(value, np.generic | str | bytes | int | float | complex | None):
        return checksum(np.array([value], object), before)
    if isinstance(value, np.ndarray):
        members = list(value.flat)
    elif isinstance(value, Mapping):
        members = [value[key] for key in sorted(value, key=str)]
    else:
        members = list(value) if isinstance(value, list | tuple) else tensors_in(value)
    for member in members:
        before = _checksum(member, before, depth - 1)
    return before
