"""Puts the predictions of all ranks into their places in the output. Only rank 0 does so."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple

import numpy as np

from hpctrain.base.description import Kind, OutputArray, OutputDescription, Variable
from hpctrain.base.errors import RunError
from hpctrain.base.log import logger
from hpctrain.workflows.output_file import naming
from hpctrain.workflows.output_store import OutputStore
from hpctrain.workflows.predicting import (
    NAMED_ROWS,
    Arrays,
    PredictedRows,
    lead_axis,
    output_name,
    require_row_shapes,
    warn_of_outside,
)

IDS = "ids"


class Plan(NamedTuple):
    """What is known of the predictions before the first.

    Attributes:
        targets: The targets' names, which their outputs get too.
        applications: How often the model is applied to each row.
        kinds: What is written of each output.
        has_aliases: Whether outputs also stand under their targets' names and a named tuple's.
            Those of a mapping always have its names.
    """

    rows: int
    targets: Sequence[str]
    applications: int
    kinds: Sequence[Kind]
    has_aliases: bool = True


class PredictionWriter:
    """Writes predictions into a store as they come."""

    def __init__(self, store: OutputStore, plan: Plan, description: OutputDescription) -> None:
        self._store, self._plan, self._description = store, plan, description
        self._ids_written = self._rows_outside = 0
        self._first_outside: list[int] = []
        self._first: Arrays = ()
        self._outputs: list[OutputArray] = []
        self._aliases: list[tuple[str, str]] = []  # each with the array that it stands for

    def create(self, stack: ExitStack) -> None:
        self._store.create(stack)

    def write(self, of_ranks: list[list[PredictedRows]]) -> bool:
        """Write each rank's next predictions, and return whether there were any."""
        for pieces in of_ranks:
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
                self._write_together(application, following)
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
            for alias, name in dict.fromkeys(self._aliases):
                self._add_alias(alias, name)
            self._store.publish(self._description.attributes)
        warn_of_outside(self._rows_outside, self._first_outside, self._plan.rows)

    def _add_alias(self, alias: str, name: str) -> None:
        if alias == name or self._store.add_alias(alias, name):
            return
        other = f"{name}_{alias.replace('/', '_')}"
        names = f"{name!r} and {other!r}" if self._store.add_alias(other, name) else repr(name)
        logger.warning(
            f"The name {alias!r} is not free in {self._store.out}, so that output is {names}."
        )

    def _write_together(self, application: int, pieces: list[PredictedRows]) -> None:
        """Write pieces that follow each other as one, since each write has a cost of its own."""
        rows = slice(pieces[0].rows.start, pieces[-1].rows.stop)
        with naming(self._store.out, RunError):
            for number, output in enumerate(self._outputs):
                parts = [piece.arrays[number] for piece in pieces]
                values = np.concatenate(parts) if len(parts) > 1 else parts[0]
                self._put(output, rows, values, application)

    def _create_outputs(self, first: PredictedRows) -> Arrays:
        """Create the arrays for outputs like these, and return empty arrays of their shapes."""
        plan, names_for = self._plan, self._description.names_for
        names, by_name, targets = first.meaning
        own_names, target_names = names_for(names), names_for(plan.targets)
        places = product(plan.kinds, enumerate(targets))
        for (kind, (index, target)), values in zip(places, first.arrays, strict=True):
            name, label = output_name(index, kind), names[index] if names else ""
            self._outputs.append(OutputArray(name, self._whole(values, kind), target, kind, label))
            aliases = own_names[index : index + 1] if plan.has_aliases or by_name else []
            if plan.has_aliases and target is not None:
                aliases += target_names[target : target + 1]
            ending = "" if kind == "prediction" else f"_{kind}"
            self._aliases += [(alias + ending, name) for alias in aliases]
        with naming(self._store.out, RunError):
            self._add_outputs()
        return tuple(values[:0].copy() for values in first.arrays)

    def _whole(self, piece: np.ndarray, kind: Kind) -> Variable:
        """Describe the array for all rows and applications of an output."""
        shape = [self._plan.rows, *piece.shape[1:]]
        if self._plan.applications > 1:
            shape[lead_axis(kind)] *= self._plan.applications
        return Variable(tuple(shape), piece.dtype, piece=piece.shape[1:])

    def _add_outputs(self) -> None:
        self._store.add(self._description.variables(self._outputs))

    def _put(self, output: OutputArray, rows: slice, values: np.ndarray, application: int) -> None:
        place = [rows] + [slice(None)] * (values.ndim - 1)
        if self._plan.applications > 1:
            steps = values.shape[axis := lead_axis(output.kind)]
            place[axis] = slice(application * steps, (application + 1) * steps)
        self._store[output.name][tuple(place)] = values
