"""Notices data that float32 cannot hold: its size, or the digits in which it varies."""

import warnings

import numpy as np
import torch

from hpctrain.loaders.micro_batch import FieldRoles, MicroBatch
from hpctrain.log import logger
from hpctrain.models.scaled import Member

# From this ratio of mean to deviation on, float32 rounds values by a hundredth of the deviation.
_LOSSY_RATIO = 0.01 * 2**24
_FLOAT32 = np.finfo(np.float32)
_FEWEST_ROWS = 4  # to tell a column's deviation from


def warn_of_lost_digits(raw: MicroBatch, converted: MicroBatch, roles: FieldRoles) -> None:
    for role, names, given, rounded in (
        ("input", roles.inputs, raw.inputs, converted.inputs),
        ("target", roles.targets, raw.targets, converted.targets),
    ):
        for index, (before, after) in enumerate(zip(given, rounded, strict=True)):
            is_rounded = getattr(after, "dtype", None) in (
                torch.float32,
                torch.bfloat16,
                torch.half,
            )
            if is_rounded and (loss := _what_is_lost(before)):
                name = repr(names[index]) if len(names) == len(given) else index + 1
                logger.warning(f"The {role} {name} {loss}, or use --dtype float64.")


def _what_is_lost(member: Member) -> str | None:
    """Words for it, with a first remedy."""
    values = member.numpy(force=True) if getattr(member, "dtype", None) is torch.float64 else member
    if not isinstance(values, np.ndarray) or values.dtype.char not in "dgilqILQ":
        return None
    is_table = values.ndim == 2 and len(values) >= _FEWEST_ROWS
    values = (values if is_table else values.reshape(-1, 1)).astype(np.float64)
    sizes = np.nan_to_num(np.abs(values), posinf=0).max(0, initial=0)
    if (((sizes > 0) & (sizes < _FLOAT32.tiny)) | (sizes > _FLOAT32.max)).any():
        return "lies outside the range of the model's type. Store it in other units"
    with warnings.catch_warnings(action="ignore"):  # of columns that are all NaN
        mean, deviation = np.abs(np.nanmean(values, 0)), np.nanstd(values, 0)
    # A constant column has a deviation of a few roundings of float64.
    if ((deviation > 1e-14 * mean) & (mean > _LOSSY_RATIO * deviation)).any():
        return (
            "varies so little around its mean that the model's type rounds much of that away. "
            "Set standardize to true, which subtracts the mean first"
        )
    return None
