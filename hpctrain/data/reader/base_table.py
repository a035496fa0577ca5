"""The base of the two kinds of table: of stored rows, and of windows."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping
from typing import Any, Generic, Self, TypeVar

import numpy as np

from hpctrain.data.batch import Batch, aligned
from hpctrain.data.order import CURRENT_RULES, OrderRules
from hpctrain.data.ragged import Elements
from hpctrain.data.reader.blocks import Blocks
from hpctrain.data.reader.catalog import BatchField, Catalog
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.windows import Windows

C = TypeVar("C", Catalog, Windows)


class BaseTable(ABC, Generic[C]):
    """A selection of rows and fields, with its read plan.

    A table holds no open file, so it can be forked and pickled.
    """

    def __init__(
        self,
        catalog: C,
        selection: Selection,
        outputs: Mapping[str, BatchField],
        budget: int,
        room: int | None = None,
        rules: OrderRules = CURRENT_RULES,
    ) -> None:
        self.catalog: C = catalog
        self.selection = selection
        self.outputs: Mapping[str, BatchField] = outputs
        self.budget, self.room = budget, room or budget
        self.blocks = Blocks.plan(catalog, selection, budget, room, rules)

    def __len__(self) -> int:
        return len(self.selection)

    @property
    def concatenated(self) -> dict[str, Elements]:
        return {name: output.elements for name, output in self.outputs.items() if output.elements}

    def changed(self, **changes: Any) -> Self:
        """Return a table like this one, with other values for some constructor arguments."""
        names = ("catalog", "selection", "outputs", "budget", "room")
        same: dict[str, Any] = {name: getattr(self, name) for name in names}
        same["rules"] = self.blocks.rules
        return type(self)(**same | changes)

    def allocate(self, rows: int, without: Container[str] = ()) -> Batch:
        """Return an empty batch of so many rows, without the fields in `without`."""
        arrays = _arrays(self.outputs, rows, without)
        return Batch(arrays, np.empty(rows, np.int64))

    @abstractmethod
    def read(self, start: int, stop: int) -> Batch:
        """Read the rows at these positions, whatever the budget."""


def _arrays(
    outputs: Mapping[str, BatchField], rows: int, without: Container[str]
) -> dict[str, np.ndarray]:
    return {n: aligned((rows, *o.shape), o.dtype) for n, o in outputs.items() if n not in without}
