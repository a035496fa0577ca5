"""Puts the predictions of all ranks into their places in the output. Only rank 0 does so."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple

import numpy as np

from hpctrain.base.description import OutputArray, OutputDescription, Variable
from hpctrain.base.errors import RunError
from hpctrain.data.sizing import share
from hpctrain.workflows.output_file import naming
from hpctrain.workflows.output_store import OutputStore
from hpctrain.workflows.predicting import (
    NAMED_ROWS,
    Arrays,
    PredictedRows,
    output_name,
    require_row_shapes,
    warn_of_outside,
)

IDS = "ids"


class Plan(NamedTuple):
    """What is known of the predictions before the first.

    Attributes:
        ranks: The number of ranks that predict some of the rows.
        targets: The targets' names, which the outputs get if there is one output for each.
        applications: How often the model is applied to each row.
        has_aliases: Whether outputs also stand under their own names and their targets'.
    """

    rows: int
    ranks: int
    targets: Sequence[str]
    applications: int
    is_ensemble: bool
    has_aliases: bool = True


class PredictionWriter:
    """Writes predictions into a store as they come."""

    def __init__(self, store: OutputStore, plan: Plan, description: OutputDescription) -> None:
        self._store, self._plan, self._description = store, plan, description
        # The next row of each rank, in each application.
        self._places = [
            [share(plan.rows, rank, plan.ranks).start] * plan.applications
            for rank in range(plan.ranks)
        ]
        self._ids_written = self._rows_outside = 0
        self._first_outside: list[int] = []
        self._first: Arrays = ()
        self._outputs: list[OutputArray] = []
        self._aliases: dict[str, str] = {}

    def create(self, stack: ExitStack) -> None:
        self._store.create(stack)

    def write(self, of_ranks: list[list[PredictedRows]]) -> bool:
        """Write each rank's next predictions, and return whether there were any."""
        for rank, pieces in enumerate(of_ranks):
            by_application = defaultdict(list)
            for piece in pieces:
                self._first = self._first or self._create_outputs(piece)
                require_row_shapes(piece.arrays, self._first)
                by_application[piece.application].append(piece)
                if piece.outside and not piece.application:
                    self._rows_outside += len(piece.outside)
                    self._first_outside = sorted([*self._first_outside, *piece.outside])[
                        :NAMED_ROWS
                    ]
            for application, following in by_application.items():
                self._write_together(rank, application, following)
        return any(of_ranks)

    def write_ids(self, pieces: list[PredictedRows]) -> bool:
        """Write the next ids, and return whether there were any."""
        if pieces:
            values = np.concatenate([piece.arrays[0] for piece in pieces])
            with naming(self._store.out, RunError):
                if not self._ids_written:
                    bare = Variable((self._plan.rows, *values.shape[1:]), values.dtype)
                    self._store.add(self._description.variables([OutputArray(IDS, bare)]))
                self._store[IDS][self._ids_written : self._ids_written + len(values)] = values
            self._ids_written += len(values)
        return bool(pieces)

    def publish(self) -> None:
        with naming(self._store.out, RunError):
            self._store.publish(self._aliases, self._description.attributes)
        warn_of_outside(self._rows_outside, self._first_outside, self._plan.rows)

    def _write_together(self, rank: int, application: int, pieces: list[PredictedRows]) -> None:
        """Write pieces that follow each other as one, since each write has a cost of its own."""
        first = self._places[rank][application]
        rows = slice(first, first + sum(piece.rows for piece in pieces))
        self._places[rank][application] = rows.stop
        with naming(self._store.out, RunError):
            for number, output in enumerate(self._outputs):
                parts = [piece.arrays[number] for piece in pieces]
                values = np.concatenate(parts) if len(parts) > 1 else parts[0]
                self._put(output.name, rows, values, application)

    def _create_outputs(self, first: PredictedRows) -> Arrays:
        """Create the arrays for outputs like these, and return empty arrays of their shapes."""
        plan, names_for = self._plan, self._description.names_for
        kinds = {"prediction": ""} | ({"deviation": "_deviation"} if plan.is_ensemble else {})
        count = len(first.arrays) // len(kinds)
        own_names = names_for(first.names)
        targets = names_for(plan.targets) if len(plan.targets) == count else []
        places = product(kinds.items(), range(count))
        for ((kind, ending), index), values in zip(places, first.arrays, strict=True):
            name, target = output_name(index, kind), index if targets else None
            self._outputs.append(OutputArray(name, self._whole(values), target, bool(ending)))
            if plan.has_aliases:
                for alias in (*own_names[index : index + 1], *targets[index : index + 1]):
                    self._aliases.setdefault(alias + ending, name)
        with naming(self._store.out, RunError):
            self._add_outputs()
        return tuple(values[:0].copy() for values in first.arrays)

    def _whole(self, piece: np.ndarray) -> Variable:
        """Describe the array for all rows and applications of an output."""
        shape = [self._plan.rows, *piece.shape[1:]]
        if self._plan.applications > 1:
            shape[1] *= self._plan.applications
        return Variable(tuple(shape), piece.dtype, piece=piece.shape[1:])

    def _add_outputs(self) -> None:
        self._store.add(self._description.variables(self._outputs))

    def _put(self, name: str, rows: slice, values: np.ndarray, application: int) -> None:
        place = [rows]
        if self._plan.applications > 1:
            steps = values.shape[1]
            place.append(slice(application * steps, (application + 1) * steps))
        self._store[name][tuple(place)] = values
