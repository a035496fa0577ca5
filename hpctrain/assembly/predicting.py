"""Predictions of a trained network, with the rows shared among the ranks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from hpctrain import atomic
from hpctrain.assembly.feeds import Feeder
from hpctrain.assembly.fields import layout_of, open_shards
from hpctrain.assembly.jobs import require_columns
from hpctrain.assembly.machine import Machine
from hpctrain.assembly.networks import dtype_of
from hpctrain.assembly.plan import Plan
from hpctrain.data import ShardedDataset
from hpctrain.data.paths import find_files
from hpctrain.data.sizing import share
from hpctrain.errors import InputError, RunError
from hpctrain.models.network import Network, as_tuple
from hpctrain.train.batch_sources import BatchFeed
from hpctrain.train.evaluation import Forward
from hpctrain.train.feed import Feed
from hpctrain.train.parts import Conversion, Layout

Arrays = tuple[np.ndarray, ...]

_BYTES_PER_ROUND = 32 << 20  # what rank 0 takes in from all ranks before it writes
_IDS = "ids"


def predict(plan: Plan, machine: Machine, network: Network, data: Any) -> Arrays:
    """All predictions on every rank, or with `per_rank` each rank's own. Collective."""
    feed, group = _feed(plan, machine, network, data), machine.group
    # Ranks would interleave the rows of an object's own batches, so each takes them all.
    alone = isinstance(feed, BatchFeed) or plan.settings.per_rank
    pieces = group.each(lambda: list(_predictions(plan, machine, network, feed, alone)))
    if not alone:
        pieces = [piece for theirs in group.allgather(pieces) for piece in theirs]
    if not pieces:
        raise InputError("The data has no rows to predict.")
    return tuple(np.concatenate(arrays) for arrays in zip(*pieces, strict=True))


def predict_to_file(
    plan: Plan, machine: Machine, network: Network, paths: list[str], out: Path, ids: str | None
) -> int:
    """Write the datasets `prediction`, `prediction_2`, ... and `ids`. Returns the row count."""
    group, settings = machine.group, plan.settings
    ids = group.first(lambda: _ids_field(paths, out, ids, bool(settings.window)))
    layout = layout_of(settings, with_targets=False)
    data = open_shards(paths, settings, layout, group, *filter(None, [ids]))
    if not len(data):
        raise InputError("The data has no rows to predict.")
    inputs = data.subset(0, len(data), layout.inputs)
    feed = _feed(plan, machine, network, inputs)
    mine = _in_rounds(_predictions(plan, machine, network, feed), _BYTES_PER_ROUND // group.size)
    places = [share(len(data), rank, machine.working).start for rank in range(machine.working)]
    try:
        with ExitStack() as stack:
            file = group.each(lambda: None if group.rank else _create(stack, out))
            while group.bcast(
                _write(file, group.gather(group.each(lambda: next(mine, []))), places, len(data))
            ):
                pass
            if file is not None and ids:
                _copy_ids(data, ids, file)
    except OSError as error:
        raise RunError(
            f"Cannot write {out}: {os.strerror(error.errno) if error.errno else error}."
        ) from None
    return len(data)


def _feed(plan: Plan, machine: Machine, network: Network, data: Any) -> Feed:
    names = tuple(plan.settings.inputs)
    if len(network.columns) > len(names):  # trained on a tuple of unnamed inputs
        names = tuple(f"input {number}" for number in range(len(network.columns)))
    conversion = Conversion(dtype_of(network.model))
    return Feeder(plan, machine, conversion, Layout(names)).for_one_pass(data)


def _predictions(
    plan: Plan, machine: Machine, network: Network, feed: Feed, whole: bool = False
) -> Iterator[Arrays]:
    forward = Forward(network.to(machine.device), machine.device, plan.settings.precision)
    for part in feed.sample(None, forward.rows_at_once(), whole):
        require_columns(network, part.inputs)
        with forward.evaluating():
            outputs = network.unscale(as_tuple(forward(part.inputs)))
        if not all(torch.is_tensor(o) and o.shape[:1] == (part.rows,) for o in outputs):
            raise InputError(
                "To predict, the model must return tensors with a row for each input row."
            )
        yield tuple(
            (o.float() if o.dtype == torch.bfloat16 else o).detach().cpu().numpy() for o in outputs
        )


def _in_rounds(pieces: Iterator[Arrays], most_bytes: int) -> Iterator[list[Arrays]]:
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += sum(array.nbytes + 200 for array in piece)
        if size >= most_bytes:
            yield held
            held, size = [], 0
    yield held


def _ids_field(paths: list[str], out: Path, ids: str | None, has_windows: bool) -> str | None:
    files = find_files(paths)
    if out.exists() and any(map(out.samefile, files)):
        raise InputError(f"{out} is one of the input files. Write the predictions elsewhere.")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file, such as {out / 'prediction.h5'}.")
    if ids or has_windows or not h5py.is_hdf5(files[0]):
        return ids
    try:
        with h5py.File(files[0], locking=False) as file:
            return _IDS if isinstance(file.get(_IDS), h5py.Dataset) else None
    except OSError:  # the reader says what is wrong with it
        return None


def _create(stack: ExitStack, out: Path) -> h5py.File:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        partial = stack.enter_context(atomic.replacing(out))
        return stack.enter_context(h5py.File(partial, "w", locking=False))
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {os.strerror(error.errno) if error.errno else error}."
        ) from None


def _write(file: Any, of_ranks: list[list[Arrays]] | None, places: list[int], rows: int) -> bool:
    """Whether any rank had more. `places` holds each rank's next row."""
    for rank, pieces in enumerate(of_ranks or []):
        for number, arrays in enumerate(zip(*pieces, strict=True), 1):
            name = "prediction" if number == 1 else f"prediction_{number}"
            if name not in file:
                file.create_dataset(name, (rows, *arrays[0].shape[1:]), arrays[0].dtype)
            if any(array.shape[1:] != file[name].shape[1:] for array in arrays):
                raise InputError("The model's output changes its shape from batch to batch.")
            values = np.concatenate(arrays)
            file[name][places[rank] : places[rank] + len(values)] = values
        if pieces:
            places[rank] += len(values)
    return any(of_ranks or [])


def _copy_ids(data: ShardedDataset, name: str, file: h5py.File) -> None:
    is_text = data.dtypes[name].kind in "OSUT"
    dtype = h5py.string_dtype() if is_text else data.dtypes[name]
    target = file.create_dataset(_IDS, (len(data), *data.shapes[name]), dtype)
    for batch in data.subset(0, len(data), [name]).batches(1 << 16, shuffle=False, rank=0, size=1):
        values = batch[name].astype(object) if is_text else batch[name]
        target[batch.index[0] : batch.index[0] + len(values)] = values
