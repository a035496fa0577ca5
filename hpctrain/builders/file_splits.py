"""Splits open files into training and validation rows, at first and whenever they grow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from hpctrain.base.collectives import Communicator
from hpctrain.base.errors import TooLittleData
from hpctrain.builders.fields import fitted_roles
from hpctrain.builders.periods import period_of
from hpctrain.builders.splits import split_of_files
from hpctrain.data import ShardedDataset
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.groups import HoldOut
from hpctrain.data.reader.period_rows import frames_in
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.sides import Sides, held_out_after
from hpctrain.data.reader.splitting import frames_under, held_out_rows
from hpctrain.data.splits import apart_from, split_off
from hpctrain.loaders.framing import Framing
from hpctrain.loaders.micro_batch import FieldRoles
from hpctrain.settings.definitions import Settings

# Gives the sides that some of a catalog's rows have already, if any have. Collective.
EarlierSides = Callable[[Catalog], Sides | None]


class Split(NamedTuple):
    """The two parts of the data, and the stored rows that are not trained on."""

    train: ShardedDataset
    valid: ShardedDataset | None
    held: Selection


@dataclass(frozen=True)
class FileSplitter:
    """Applies a run's settings for validation to its files. Every method is collective.

    Attributes:
        has_valid: Whether validation data is given apart from the training data.
    """

    settings: Settings
    framing: Framing
    roles: FieldRoles
    comm: Communicator
    has_valid: bool

    @property
    def validates_on_part_of_train(self) -> bool:
        """Whether the validation rows are among those that the training files are opened with."""
        return not (self.has_valid or (self.settings.valid_period and self.settings.period))

    def split(
        self, whole: ShardedDataset, valid: ShardedDataset | None, earlier: EarlierSides
    ) -> Split:
        """Split the data by its marks and the settings. `valid` is any that is open already."""
        has_valid = self.has_valid or valid is not None
        train, rule = split_of_files(self.settings, whole, self.comm, has_valid)
        if rule:
            return self._by_rule(train, rule, earlier)
        if valid is not None and self.settings.valid_period:
            train = apart_from(train, valid)
        return Split(train, valid, _untrained(train, None if len(train) < len(whole) else _NONE))

    def split_grown(
        self, whole: ShardedDataset, valid: ShardedDataset | None, earlier: Sides
    ) -> Split:
        """Split data that has grown. `valid` is the validation data so far."""
        period = period_of(self.settings, "valid_period", self.settings.train)
        if not (period and self.validates_on_part_of_train):
            own = None if self.validates_on_part_of_train else valid
            return self.split(whole, own, lambda _: earlier)
        train, _ = split_of_files(self.settings, whole, self.comm, has_valid=True)
        in_period = frames_in(whole.reader.table.catalog.stored, period)
        return self._by_rule(train, HoldOut(stored_rows=in_period), lambda _: None)

    def _by_rule(self, data: ShardedDataset, rule: HoldOut, earlier: EarlierSides) -> Split:
        longer = self.framing.validation_rows(data, fitted_roles(self.roles, data))
        longer, table = data if longer is None else longer, data.reader.table
        if (sides := earlier(table.catalog.stored)) is None:
            held = held_out_rows(table, rule)
        else:
            held = held_out_after(sides, table, longer.reader.table, rule)
            rule = HoldOut(stored_rows=held)
        if sides and not len(held):
            raise TooLittleData(
                "The model has been trained on all of these rows, or the others are too few, so "
                f"none is left for validation. {TO_VALIDATE_ANYWAY}"
            )
        train, valid = split_off(data, rule, self.comm, longer)
        return Split(train, valid, _untrained(train, held))


TO_VALIDATE_ANYWAY = (
    "Add new files, or give valid. To validate on rows that were trained on, copy that run's "
    "model.pt to another folder, and give the copy as init_from."
)
_NONE = Selection.first(0)


def _untrained(train: ShardedDataset, held: Selection | None) -> Selection:
    """Select the stored rows that are not trained on. For windows, `held` says so if it is known.

    A frame that no window takes yet may still be meant for training.
    """
    table = train.reader.table
    if not any(field.steps for field in train.fields.values()):
        return table.selection.complement(len(table.catalog))
    if held is not None:
        return held
    used = frames_under(train.reader.windows, Selection.first(len(train)))
    return used.complement(len(table.catalog.stored))
