"""Predictions for any number of rows, which rank 0 collects in rounds and writes."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from hpctrain.base.description import OutputDescription
from hpctrain.base.errors import InputError
from hpctrain.base.log import logger
from hpctrain.base.units import parse_duration, parse_size
from hpctrain.builders import subjects
from hpctrain.builders.fields import inputs_of, open_shards, trained_shapes
from hpctrain.builders.periods import period_of_starts
from hpctrain.builders.runtime import Runtime
from hpctrain.data import ShardedDataset
from hpctrain.data.sources.formats import has_field
from hpctrain.data.sources.paths import find_files
from hpctrain.distributed.group import Group
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.scaled import ScaledModel
from hpctrain.parallel.lockstep import has_shards
from hpctrain.settings.definitions import Settings
from hpctrain.workflows.hdf5_store import HDF5Store, NetCDFStore
from hpctrain.workflows.loading import Predictor
from hpctrain.workflows.output_file import is_zarr, naming
from hpctrain.workflows.predicting import (
    PredictedRows,
    kinds_of,
    loader_of,
    predictions,
)
from hpctrain.workflows.prediction_writer import IDS, Plan, PredictionWriter
from hpctrain.workflows.ragged_writer import RaggedWriter
from hpctrain.workflows.zarr_store import ZarrStore

_BYTES_PER_ROUND = 16 << 20  # of all ranks together
_BYTES_PER_ARRAY = 200  # what Python adds
_IDS_AT_ONCE = 256


def predict_to_file(
    predictors: Sequence[Predictor],
    runtime: Runtime,
    paths: list[str],
    out: Path,
    ids: str | None,
) -> int:
    """Write the datasets `prediction`, `prediction_2`, ... and `ids`. Returns the row count.

    `ids` is a field, "none", or None for the field of that name if it fits. Collective.
    """
    spec, scaled = predictors[0]
    group, settings = runtime.group, spec.settings
    group.run_on_root(lambda: _require_no_source(out, predictors))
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
    pieces = predictions(predictors, runtime, loader)
    assert isinstance(loader, ShardLoader)
    plan = Plan(len(data), settings.targets, settings.rollout, kinds_of(predictors))
    writer = _writer(out, plan, loader.data, settings, scaled)
    del loader  # Its rows then go with the last prediction, before the ids are read.
    rounds = _in_rounds(pieces, round_bytes // group.size, seconds)
    if any(
        has_shards(one.scaled) for one in predictors
    ):  # All ranks must stop after the same call.
        rounds = ([piece] if piece.rows else [] for piece in pieces)
    group.phase = "predicting"
    with ExitStack() as stack:
        group.run_on_root(lambda: writer.create(stack))
        more = True
        while more:
            of_ranks = group.gather(group.run_on_all(lambda: next(rounds, [])))
            more = group.run_on_root(partial(writer.write, of_ranks or []))
        if ids:
            column = _in_rounds(_values_of(data, ids), round_bytes, seconds)
            while group.run_on_root(lambda: writer.write_ids(next(column, []))):
                pass
        group.run_on_root(writer.publish)
    return len(data)


def _require_no_source(out: Path, predictors: Sequence[Predictor]) -> None:
    """Refuse to replace a file that a run was trained on, even if it holds predictions."""
    with naming(out, InputError):
        if not out.exists():
            return
    for settings in (one.spec.settings for one in predictors):
        fields = (*settings.inputs, *settings.targets)
        beside = [field.partition("::")[0] for field in fields if "::" in field]
        for path in (*settings.train, *settings.valid, *beside):
            files = []
            with suppress(InputError):  # The data need not be there any more.
                files = find_files([path])
            if any(map(out.samefile, files)):
                raise InputError(f"{out} is data of the run. Give --out another name.")


def _writer(
    out: Path, plan: Plan, data: ShardedDataset, settings: Settings, scaled: ScaledModel
) -> PredictionWriter:
    if is_zarr(out) or out.suffix.lower() == ".nc":
        if settings.concatenate:
            raise InputError("Rows of different lengths are written as HDF5. End --out in .h5.")
        store = ZarrStore(out) if is_zarr(out) else NetCDFStore(out)
        return PredictionWriter(store, plan, subjects.cf_description(data, settings, scaled))
    # With an objective, only outputs that are unpacked or fed back are known to be the targets.
    if settings.objective and not (scaled.packs_fields or settings.rollout > 1):
        plan = plan._replace(targets=())
    if data.reader.table.concatenated:
        return RaggedWriter(HDF5Store(out), plan, data)
    # Programs that go through all datasets of a table's predictions must find each only once.
    is_forecast = bool(scaled.layout or settings.window)
    plan = plan._replace(has_aliases=is_forecast or len(plan.kinds) > 1)
    return PredictionWriter(HDF5Store(out), plan, OutputDescription())


def _open(
    paths: list[str], settings: Settings, scaled: ScaledModel, group: Group, ids: str | None
) -> tuple[ShardedDataset, str | None]:
    roles, period = inputs_of(settings, scaled), period_of_starts(settings, paths)

    def opened(*extra: str) -> ShardedDataset:
        shapes = trained_shapes(roles, scaled)
        return open_shards(paths, settings, roles, group, *extra, pad_to=shapes, period=period)

    if ids == "none" or (
        not ids and (settings.window or not group.run_on_root(lambda: _has_ids(paths)))
    ):
        return opened(), None
    if ids:
        return opened(ids), ids
    try:
        data = opened(IDS)
        group.run_on_root(lambda: _require_own_ids(paths))
        return data, IDS
    except InputError as error:
        data = opened()
        if group.rank == 0:
            logger.warning(f"The field {IDS!r} is left out of the predictions. {error}")
        return data, None


def _has_ids(paths: list[str]) -> bool:
    return has_field(find_files(paths)[0], IDS)


def _require_own_ids(paths: list[str]) -> None:
    """Refuse ids that an HDF5 file takes from another file, which only the user may ask to copy."""
    for path in filter(h5py.is_hdf5, find_files(paths)):
        with h5py.File(path, "r", locking=False) as file:
            ids = file.get(IDS)
            if isinstance(ids, h5py.Dataset) and (
                ids.external or ids.is_virtual or ids.file != file
            ):
                raise InputError(
                    f"{path} takes it from another file. To copy it, give --ids {IDS}."
                )


def _values_of(data: ShardedDataset, name: str) -> Iterator[PredictedRows]:
    for batch in data.subset(0, len(data), [name]).batches(_IDS_AT_ONCE, 0, False, rank=0, size=1):
        yield PredictedRows((batch[name],))


def _in_rounds(
    pieces: Iterator[PredictedRows], most_bytes: int, seconds: float
) -> Iterator[list[PredictedRows]]:
    held, size, started = [], 0, time.monotonic()
    for piece in pieces:
        held.append(piece)
        size += sum(map(_bytes_of, piece.arrays))
        if size >= most_bytes or time.monotonic() - started > seconds:
            yield held
            held, size, started = [], 0, time.monotonic()
    yield held


def _bytes_of(array: np.ndarray) -> int:
    texts = sum(map(sys.getsizeof, array.flat)) if array.dtype.hasobject else 0
    return _BYTES_PER_ARRAY + array.nbytes + texts
