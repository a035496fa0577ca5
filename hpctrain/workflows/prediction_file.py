"""Predictions for any number of rows, which rank 0 collects in rounds and writes to HDF5."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from hpctrain import atomic
from hpctrain.builders.fields import inputs_of, open_shards, trained_shapes
from hpctrain.builders.runtime import Runtime
from hpctrain.data import ShardedDataset
from hpctrain.data.sizing import share
from hpctrain.data.sources.paths import find_files
from hpctrain.distributed.group import Group
from hpctrain.errors import InputError, RunError
from hpctrain.log import logger
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.run_spec import RunSpec
from hpctrain.settings.schema import Settings
from hpctrain.units import parse_duration, parse_size
from hpctrain.workflows.output_file import naming
from hpctrain.workflows.predicting import (
    Arrays,
    loader_of,
    output_name,
    predictions,
    require_row_shapes,
)

IDS = "ids"
_BYTES_PER_ROUND = 16 << 20  # of all ranks together
_BYTES_PER_ARRAY = 200  # what Python adds
_IDS_AT_ONCE = 256


def predict_to_file(
    spec: RunSpec,
    runtime: Runtime,
    scaled: ScaledModel,
    paths: list[str],
    out: Path,
    ids: str | None,
) -> int:
    """Write the datasets `prediction`, `prediction_2`, ... and `ids`. Returns the row count.

    `ids` is a field, "none", or None for the field of that name if it fits. Collective.
    """
    group, settings = runtime.group, spec.settings
    data, ids = _open(paths, settings, scaled, group, ids)
    if not len(data):
        raise InputError("The data has no rows to predict.")
    loader = loader_of(
        spec, runtime, scaled, data.subset(0, len(data), inputs_of(settings, scaled).inputs)
    )
    # A round is in memory several times over: as computed, as sent, as received and as joined.
    round_bytes = min(_BYTES_PER_ROUND, parse_size(settings.memory_budget) // 16)
    # Ranks that have finished wait for each round, and must not take the others for stalled.
    seconds = min(10, parse_duration(settings.stall_timeout) / 4 or 10)
    pieces = predictions(spec, runtime, scaled, loader)
    del loader  # Its rows then go with the last prediction, before the ids are read.
    rounds = _in_rounds(pieces, round_bytes // group.size, seconds)
    group.phase = "predicting"
    with ExitStack() as stack:
        draft = _Draft(out, len(data), runtime.working)
        group.run_on_root(lambda: draft.create(stack))
        more = True
        while more:
            of_ranks = group.gather(group.run_on_all(lambda: next(rounds, [])))
            more = group.run_on_root(partial(draft.write, of_ranks or []))
        if ids:
            column = _in_rounds(_values_of(data, ids), round_bytes, seconds)
            while group.run_on_root(lambda: draft.write_ids(next(column, []))):
                pass
        group.run_on_root(draft.publish)
    return len(data)


def _open(
    paths: list[str], settings: Settings, scaled: ScaledModel, group: Group, ids: str | None
) -> tuple[ShardedDataset, str | None]:
    roles = inputs_of(settings, scaled)

    def opened(*extra: str) -> ShardedDataset:
        shapes = trained_shapes(roles, scaled)
        return open_shards(paths, settings, roles, group, *extra, pad_to=shapes)

    if ids == "none" or (
        not ids and (settings.window or not group.run_on_root(lambda: _has_ids(paths)))
    ):
        return opened(), None
    try:
        return opened(ids or IDS), ids or IDS
    except InputError as error:
        if ids:
            raise
        data = opened()
        if group.rank == 0:
            logger.warning(f"The field {IDS!r} is left out of the predictions. {error}")
        return data, None


def _has_ids(paths: list[str]) -> bool:
    # If the file cannot be opened, the reader says why.
    with suppress(OSError), h5py.File(find_files(paths)[0], locking=False) as file:
        return isinstance(file.get(IDS), h5py.Dataset)
    return False


def _values_of(data: ShardedDataset, name: str) -> Iterator[Arrays]:
    for batch in data.subset(0, len(data), [name]).batches(_IDS_AT_ONCE, 0, False, rank=0, size=1):
        yield (batch[name],)


def _in_rounds(pieces: Iterator[Arrays], most_bytes: int, seconds: float) -> Iterator[list[Arrays]]:
    held, size, started = [], 0, time.monotonic()
    for piece in pieces:
        held.append(piece)
        size += sum(map(_bytes_of, piece))
        if size >= most_bytes or time.monotonic() - started > seconds:
            yield held
            held, size, started = [], 0, time.monotonic()
    yield held


def _bytes_of(array: np.ndarray) -> int:
    texts = sum(map(sys.getsizeof, array.flat)) if array.dtype.hasobject else 0
    return _BYTES_PER_ARRAY + array.nbytes + texts


class _Draft:
    """The file under a hidden name, until it is complete. Only rank 0 uses it."""

    def __init__(self, out: Path, rows: int, ranks: int) -> None:
        self._out, self._rows, self._path = out, rows, atomic.partial_name(out)
        self._places = [share(rows, rank, ranks).start for rank in range(ranks)]
        self._ids_written = 0
        self._first: Arrays = ()

    def create(self, stack: ExitStack) -> None:
        with naming(self._out, InputError):
            self._out.parent.mkdir(parents=True, exist_ok=True)
            self._file = h5py.File(self._path, "w", locking=False)
        stack.callback(self._discard)
        stack.enter_context(_removed_on_termination(self._path))

    def write(self, of_ranks: list[list[Arrays]]) -> bool:
        """Whether any rank had more."""
        for rank, pieces in enumerate(of_ranks):
            for piece in pieces:
                self._first = self._first or piece
                require_row_shapes(piece, self._first)
            for index, arrays in enumerate(zip(*pieces, strict=True)):
                self._put(output_name(index), self._places[rank], np.concatenate(arrays))
            if pieces:
                self._places[rank] += sum(len(piece[0]) for piece in pieces)
        return any(of_ranks)

    def write_ids(self, pieces: list[Arrays]) -> bool:
        """Whether there were any."""
        if pieces:
            values = np.concatenate([ids for (ids,) in pieces])
            self._put(IDS, self._ids_written, values)
            self._ids_written += len(values)
        return bool(pieces)

    def publish(self) -> None:
        with naming(self._out, RunError):
            self._file.flush()
            self._file.close()
            atomic.publish(self._path, self._out)

    def _put(self, name: str, start: int, values: np.ndarray) -> None:
        with naming(self._out, RunError):
            if name not in self._file:
                dtype = h5py.string_dtype() if values.dtype.hasobject else values.dtype
                self._file.create_dataset(name, (self._rows, *values.shape[1:]), dtype)
            self._file[name][start : start + len(values)] = values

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
