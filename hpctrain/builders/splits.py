"""Turns the settings of a split into the rule for which rows are held out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hpctrain.base.collectives import Communicator
from hpctrain.base.errors import InputError, RowCountError, blaming, near_choices
from hpctrain.base.log import logger
from hpctrain.builders import subjects
from hpctrain.builders.fields import field_for
from hpctrain.data import ShardedDataset, splits
from hpctrain.data.dataset import with_reader
from hpctrain.data.reader.groups import Groups, HoldOut
from hpctrain.data.reader.selection import Selection
from hpctrain.settings.definitions import Settings


def hold_out(settings: Settings, data: object, comm: Communicator) -> HoldOut:
    """Return the rule for a ShardedDataset, or for other data as the user gave it. Collective."""
    groups = None
    if name := settings.split_by:
        with blaming(f"split_by {name}"):
            if isinstance(data, ShardedDataset):
                groups = _groups_in_files(name, data, settings, comm)
            else:
                groups = splits.groups_by_values(_labels_in(data, name), name)
    return HoldOut(
        settings.valid_fraction, settings.split_seed, settings.folds, settings.fold, groups
    )


def split_of_files(
    settings: Settings, data: ShardedDataset, comm: Communicator, has_valid: bool
) -> tuple[ShardedDataset, HoldOut | None]:
    """Return the rows to use, and the rule for those to validate on, if any. Collective.

    Rows that their files mark as `set=test` are never trained on, and `valid_fraction` draws only
    among those without a mark. Folds and other validation data leave the test set unused.
    """
    asked = not has_valid and (settings.valid_fraction or settings.folds)
    if not (marks := subjects.marked_sets(data, comm)):
        return data, hold_out(settings, data, comm) if asked else None
    train, test = marks
    if test.all() or settings.per_rank:
        problem = "All rows are marked set=test" if test.all() else "per_rank cannot split by set="
        raise InputError(f"{problem}. Remove those marks from the training data.")
    if has_valid or settings.folds:
        if test.any():
            if data.rank == 0:
                logger.warning(f"The {test.sum():,} training rows with set=test are left out.")
            data = _narrowed(data, ~test)
        return data, hold_out(settings, data, comm) if asked else None
    held, free = test.copy(), ~(train | test)
    if asked and free.sum() > 1:
        drawn = hold_out(settings, _narrowed(data, free), comm).positions(int(free.sum()))
        held[np.flatnonzero(free)[drawn.rows()]] = True
    elif asked and not test.any() and data.rank == 0:
        logger.warning("The rows are marked set=train, so valid_fraction holds out none.")
    return data, HoldOut(chosen=_where(held), marked=_where(~free)) if held.any() else None


def _where(chosen: np.ndarray) -> Selection:
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return Selection(edges[::2], edges[1::2])


def _narrowed(data: ShardedDataset, kept: np.ndarray) -> ShardedDataset:
    return with_reader(data, data.reader.narrowed(_where(kept)))


def _groups_in_files(
    name: str, data: ShardedDataset, settings: Settings, comm: Communicator
) -> Groups:
    if name in splits.PLACES:
        return splits.groups_by_place(data, name)
    has_windows = any(field.steps for field in data.fields.values())
    frames = range(1) if has_windows and name not in settings.constants else None
    known = data.fields.get(name)
    label = known or field_for(name, frames, settings)
    try:
        # A ragged field is padded, so that each whole row is one label.
        padded = replace(label, concatenate=False, pad=label.pad or label.concatenate)
        return splits.groups_by_field(data, padded, comm)
    except RowCountError as error:
        raise InputError(f"{error} Or name it in constants.") from None


def _labels_in(data: Any, name: str) -> np.ndarray:
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        if name not in data:
            raise InputError(f"The data has no such field. {near_choices(name, map(str, data))}")
        return np.asarray(data[name])
    if (
        not isinstance(data, tuple)
        and hasattr(data, "__getitem__")
        and isinstance(data[0], Mapping)
    ):
        return np.array([_labels_in(data[row], name) for row in range(len(data))])
    raise InputError("It needs files, or a dict of arrays or a Dataset of dicts with that key.")
