"""The file of predictions, under a hidden name until it is complete. Only rank 0 has one."""

import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from hpctrain.base import atomic
from hpctrain.base.errors import InputError, RunError
from hpctrain.data.sizing import share
from hpctrain.workflows.output_file import naming, require_replaceable
from hpctrain.workflows.predicting import (
    NAMED_ROWS,
    Arrays,
    PredictedRows,
    output_name,
    require_row_shapes,
    warn_of_outside,
)

IDS = "ids"
_OWN_NAME = re.compile(rf"(prediction|deviation|lengths)(_\d+)?|{IDS}")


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


class OutputDataset(NamedTuple):
    """One dataset of the file, with its further names and the target that it predicts."""

    name: str
    aliases: list[str]
    target: int | None


class PredictionWriter:
    """Writes predictions to an HDF5 file. Subclasses write netCDF and ragged outputs."""

    _keeps_order = False  # whether the file records its datasets' order, as netCDF needs

    def __init__(self, out: Path, plan: Plan) -> None:
        self._out, self._plan = out, plan
        self._places = [share(plan.rows, rank, plan.ranks).start for rank in range(plan.ranks)]
        self._ids_written = self._rows_outside = 0
        self._first_outside: list[int] = []
        self._first: Arrays = ()
        self._outputs: list[OutputDataset] = []

    def create(self, stack: ExitStack) -> None:
        self._require_replaceable()
        with naming(self._out, InputError):
            self._out.parent.mkdir(parents=True, exist_ok=True)
            self._path = atomic.new_draft(self._out)
            stack.callback(self._path.unlink, missing_ok=True)
            self._file = h5py.File(self._path, "w", locking=False, track_order=self._keeps_order)
        stack.callback(self._close)
        stack.enter_context(_removed_on_termination(self._path))

    def write(self, of_ranks: list[list[PredictedRows]]) -> bool:
        """Write each rank's next predictions, and return whether there were any."""
        for rank, pieces in enumerate(of_ranks):
            for piece in pieces:
                self._first = self._first or self._create_datasets(piece)
                require_row_shapes(piece.arrays, self._first)
                if piece.outside and not piece.application:
                    self._rows_outside += len(piece.outside)
                    self._first_outside = sorted([*self._first_outside, *piece.outside])[
                        :NAMED_ROWS
                    ]
            if pieces and self._plan.applications == 1:
                joined = zip(*(piece.arrays for piece in pieces), strict=True)
                pieces = [
                    PredictedRows(
                        tuple(map(np.concatenate, joined)), 0, sum(p.rows for p in pieces)
                    )
                ]
            for piece in pieces:
                rows = slice(self._places[rank], self._places[rank] + piece.rows)
                with naming(self._out, RunError):
                    for output, values in zip(self._outputs, piece.arrays, strict=True):
                        self._put(output.name, rows, values, piece.application)
                if piece.application + 1 == self._plan.applications:
                    self._places[rank] = rows.stop
        return any(of_ranks)

    def write_ids(self, pieces: list[PredictedRows]) -> bool:
        """Write the next ids, and return whether there were any."""
        if pieces:
            values = np.concatenate([piece.arrays[0] for piece in pieces])
            with naming(self._out, RunError):
                if not self._ids_written:
                    dtype = h5py.string_dtype() if values.dtype.hasobject else values.dtype
                    self._add(IDS, (self._plan.rows, *values.shape[1:]), dtype, None)
                self._file[IDS][self._ids_written : self._ids_written + len(values)] = values
            self._ids_written += len(values)
        return bool(pieces)

    def publish(self) -> None:
        with naming(self._out, RunError):
            for output in self._outputs:
                for alias in output.aliases:
                    with suppress(ValueError, OSError):  # the name is taken
                        self._file[alias] = self._file[output.name]
            self._file.flush()
            self._file.close()
            self._require_replaceable()
            atomic.publish(self._path, self._out)
        warn_of_outside(self._rows_outside, self._first_outside, self._plan.rows)

    def _require_replaceable(self) -> None:
        require_replaceable(self._out, "an earlier file of predictions", _holds_only_predictions)

    def _name_for(self, target: str) -> str:
        return target

    def _add(self, name: str, shape: tuple[int, ...], dtype: np.dtype, target: int | None) -> None:
        self._file.create_dataset(name, shape, dtype)

    def _create_datasets(self, first: PredictedRows) -> Arrays:
        """Create the datasets for outputs like these, and return empty arrays of their shapes."""
        plan = self._plan
        kinds = {"prediction": ""} | ({"deviation": "_deviation"} if plan.is_ensemble else {})
        count = len(first.arrays) // len(kinds)
        targets = list(map(self._name_for, plan.targets)) if len(plan.targets) == count else []
        for (kind, ending), index in product(kinds.items(), range(count)):
            names = dict.fromkeys([*first.names[index : index + 1], *targets[index : index + 1]])
            aliases = [name + ending for name in names if plan.has_aliases]
            self._outputs.append(
                OutputDataset(output_name(index, kind), aliases, index if targets else None)
            )
        with naming(self._out, RunError):
            for output, values in zip(self._outputs, first.arrays, strict=True):
                self._add_output(output, values)
        return tuple(values[:0].copy() for values in first.arrays)

    def _add_output(self, output: OutputDataset, like: np.ndarray) -> None:
        shape = [self._plan.rows, *like.shape[1:]]
        if self._plan.applications > 1:
            shape[1] *= self._plan.applications
        self._add(output.name, tuple(shape), like.dtype, output.target)

    def _put(self, name: str, rows: slice, values: np.ndarray, application: int) -> None:
        place = [rows]
        if self._plan.applications > 1:
            steps = values.shape[1]
            place.append(slice(application * steps, (application + 1) * steps))
        self._file[name][tuple(place)] = values

    def _close(self) -> None:
        with suppress(OSError, RuntimeError):  # on a full disk, closing fails as well
            self._file.close()


def _holds_only_predictions(path: Path) -> bool:
    """Whether a writer could have made this file, and nobody has added to it since."""
    with suppress(OSError, KeyError, RuntimeError), h5py.File(path, "r", locking=False) as file:
        if set(file.attrs) - {"_NCProperties"} or output_name(0) not in file:
            return False
        members = dict(_members(file))
        if not all(isinstance(one, h5py.Dataset) and not one.chunks for one in members.values()):
            return False
        # A dataset is equal to its aliases.
        own = {one for name, one in members.items() if _OWN_NAME.fullmatch(name)}
        attached = {name for one in own for name in _coordinates_of(one)}
        return all(one in own or one.is_scale or name in attached for name, one in members.items())
    return False


def _members(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dataset with its path, as an alias may have slashes. Links are not followed."""
    for name in group:
        link = group.get(name, getlink=True)
        member = group[name] if isinstance(link, h5py.HardLink) else link
        if isinstance(member, h5py.Group) and len(member):
            yield from _members(member, f"{prefix}{name}/")
        else:
            yield prefix + name, member


def _coordinates_of(dataset: h5py.Dataset) -> list[str]:
    names = dataset.attrs.get("coordinates", "")
    return (names.decode(errors="replace") if isinstance(names, bytes) else str(names)).split()


@contextmanager
def _removed_on_termination(path: Path) -> Iterator[None]:
    """Remove the unfinished file on SIGTERM, so that a job out of time leaves nothing behind."""

    def remove(number: int, _: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    before = signal.signal(signal.SIGTERM, remove)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
