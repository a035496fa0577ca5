"""Recognises data that is given as whole arrays, data frames or nested lists of numbers."""

from collections.abc import Mapping
from numbers import Number

import numpy as np
import torch

_MOST_ARRAYS = 16


def lists_as_arrays(data: object) -> object:
    """Turn nested lists of numbers into arrays, so that they are not taken for several members."""
    if isinstance(data, tuple):
        return tuple(map(lists_as_arrays, data))
    if hasattr(data, "to_numpy"):
        values = data.to_numpy()
        return data if _is_data_frame(data) and values.dtype.kind in "fiubc" else values
    first = data
    while isinstance(first, list) and first:
        first = first[0]
    if first is data or not isinstance(first, Number | np.bool_):
        return data
    try:
        return np.array(data)
    except ValueError:  # of uneven shape, as are pairs of input and target
        return data


def _is_data_frame(data: object) -> bool:
    return hasattr(data, "to_numpy") and hasattr(data, "columns")


def are_arrays(data: object) -> bool:
    """Return whether the data is whole arrays. A list may be a data set of pairs instead."""
    if isinstance(data, list):
        return len(data) <= _MOST_ARRAYS and all(hasattr(member, "shape") for member in data)
    return isinstance(data, tuple | Mapping | np.ndarray | torch.Tensor) or _is_data_frame(data)
