"""The file of predictions, under a hidden name until it is complete. Only rank 0 has one."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np

from hpctrain import atomic
from hpctrain.data.sizing import share
from hpctrain.errors import InputError, RunError
from hpctrain.workflows.output_file import naming
from hpctrain.workflows.predicting import Arrays, Piece, output_name, require_row_shapes

IDS = "ids"


class Draft:
    """An HDF5 file. Each output also gets the name of its target, if there is one for each."""

    _keeps_order = False  # of its datasets, as netCDF asks

    def __init__(
        self, out: Path, rows: int, ranks: int, targets: Sequence[str], applications: int
    ) -> None:
        self._out, self._rows, self._path = out, rows, atomic.partial_name(out)
        self._targets, self._applications = targets, applications
        self._places = [share(rows, rank, ranks).start for rank in range(ranks)]
        self._ids_written = 0
        self._first: Arrays = ()

    def create(self, stack: ExitStack) -> None:
        with naming(self._out, InputError):
            self._out.parent.mkdir(parents=True, exist_ok=True)
            self._file = h5py.File(self._path, "w", locking=False, track_order=self._keeps_order)
        stack.callback(self._discard)
        stack.enter_context(_removed_on_termination(self._path))

    def write(self, of_ranks: list[list[Piece]]) -> bool:
        """Whether any rank had more."""
        for rank, pieces in enumerate(of_ranks):
            for piece in pieces:
                self._first = self._first or self._prepared(piece.arrays)
                require_row_shapes(piece.arrays, self._first)
            if pieces and self._applications == 1:
                joined = zip(*(piece.arrays for piece in pieces), strict=True)
                pieces = [Piece(tuple(map(np.concatenate, joined)))]
            for piece in pieces:
                self._put(rank, piece)
        return any(of_ranks)

    def write_ids(self, pieces: list[Piece]) -> bool:
        """Whether there were any."""
        if pieces:
            values = np.concatenate([piece.arrays[0] for piece in pieces])
            with naming(self._out, RunError):
                if not self._ids_written:
                    dtype = h5py.string_dtype() if values.dtype.hasobject else values.dtype
                    self._add(IDS, (self._rows, *values.shape[1:]), dtype, None)
                self._file[IDS][self._ids_written : self._ids_written + len(values)] = values
            self._ids_written += len(values)
        return bool(pieces)

    def publish(self) -> None:
        with naming(self._out, RunError):
            for index, target in enumerate(self._targets if self._has_targets else ()):
                with suppress(ValueError, OSError):  # the name is taken
                    self._file[self._name_for(target)] = self._file[output_name(index)]
            self._file.flush()
            self._file.close()
            atomic.publish(self._path, self._out)

    def _name_for(self, target: str) -> str:
        return target

    def _add(self, name: str, shape: tuple[int, ...], dtype: np.dtype, target: int | None) -> None:
        self._file.create_dataset(name, shape, dtype)

    def _prepared(self, first: Arrays) -> Arrays:
        """Makes the datasets for outputs like these. Gives their shapes, without their memory."""
        self._has_targets = len(first) == len(self._targets)
        for index, values in enumerate(first):
            shape = [self._rows, *values.shape[1:]]
            if self._applications > 1:
                shape[1] *= self._applications
            with naming(self._out, RunError):
                self._add(
                    output_name(index),
                    tuple(shape),
                    values.dtype,
                    index if self._has_targets else None,
                )
        return tuple(values[:0].copy() for values in first)

    def _put(self, rank: int, piece: Piece) -> None:
        start, rows = self._places[rank], len(piece.arrays[0])
        for index, values in enumerate(piece.arrays):
            place = [slice(start, start + rows)]
            if self._applications > 1:
                steps = values.shape[1]
                place.append(slice(piece.application * steps, (piece.application + 1) * steps))
            with naming(self._out, RunError):
                self._file[output_name(index)][tuple(place)] = values
        if piece.application + 1 == self._applications:
            self._places[rank] += rows

    def _discard(self) -> None:
        self._path.unlink(missing_ok=True)
        with suppress(OSError, RuntimeError):  # on a full disk, closing fails as well
            self._file.close()


@contextmanager
def _removed_on_termination(path: Path) -> Iterator[None]:
    """A job that runs out of time must not leave a large hidden file behind."""

    def remove(number: int, _: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    before = signal.signal(signal.SIGTERM, remove)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
