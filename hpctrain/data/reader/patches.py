"""Patches that are read straight from the files, so that only their chunks are decoded."""

import math
from functools import partial
from itertools import groupby

import numpy as np

from hpctrain.data.batch import Batch, aligned
from hpctrain.data.grids import Crop
from hpctrain.data.reader.catalog import BatchField, StoredRun
from hpctrain.data.reader.reading import read_from, unreadable
from hpctrain.data.reader.window_table import WindowTable
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.source import Source
from hpctrain.data.sources.storage import Box


def reading_patches_pays(table: WindowTable, crop: Crop) -> bool:
    """Return whether patches take fewer bytes to read than whole frames, which windows share."""
    groups = [group for _, group in table.catalog.groups if group.rows]
    outputs = table.outputs.items()
    if not all(
        (column := group.columns[o.column]).is_box
        and column.row_shape == o.frame_shape
        and not o.gives_lengths
        for group in groups
        for _, o in outputs
    ):
        return False
    apart = sum(_bytes_read(groups[0].columns[o.column], name, o, crop) for name, o in outputs)
    return apart < table.catalog.row_bytes()


def read_patches(table: WindowTable, rows: np.ndarray, crop: Crop, corners: np.ndarray) -> Batch:
    """Read the patch at each of `corners` from the frames of these windows."""
    batch, wanted, places = Batch({}, rows), [], corners.tolist()
    for name, output, frames in table.frames(rows):
        shape = crop.shape_of(name, output.frame_shape)
        batch[name] = aligned((*frames.shape, *shape), output.dtype)
        patches = batch[name].reshape(len(rows), -1, 1, *shape)
        for row, its_frames in enumerate(frames.reshape(len(rows), -1).tolist()):
            box = crop.box(name, output.frame_shape, places[row])
            wanted += [
                (frame, output.column, box, out)
                for frame, out in zip(its_frames, patches[row], strict=True)
            ]
    wanted.sort(key=lambda one: one[0])
    frames = np.array([frame for frame, *_ in wanted])
    stored = table.catalog.stored
    located = zip(stored.locate(frames, np.ones_like(frames)), wanted, strict=True)
    for _, in_one_file in groupby(located, lambda pair: pair[0].file.path):
        pairs = list(in_one_file)
        scanned, its_frames = pairs[0][0].file, [frame for _, (frame, *_) in pairs]
        is_sound = partial(stored.vouches_for, scanned, [np.array(its_frames)])
        read_from(scanned, partial(_read_boxes, pairs), is_sound)
    return batch


def _read_boxes(
    pairs: list[tuple[StoredRun, tuple[int, int, Box, np.ndarray]]], file: Source
) -> None:
    for place, (_, number, box, out) in pairs:
        column = place.group.columns[number]
        holder = file.companion(*column.home) if column.home else file
        try:
            out[...] = column.values(file, place.trajectory, place.rows, box)
        except holder.errors as error:
            raise unreadable(holder, column, place.rows, error) from error


def _bytes_read(column: Column, name: str, output: BatchField, crop: Crop) -> float:
    """Estimate the bytes read for one window's patch. Without chunks, whole lines are read."""
    shape, patch = output.frame_shape, crop.shape_of(name, output.frame_shape)
    chunks = column.storage.chunks
    tile = (
        [chunks[axis] for axis in column.inner_axes]
        if chunks
        else [*[1] * (len(shape) - 1), *shape[-1:]]
    )
    covered = math.prod(min(n, p + t - 1) for n, p, t in zip(shape, patch, tile, strict=True))
    frames = len(output.field.steps or range(1)) * column.rows_per_chunk
    return covered * frames * output.dtype.itemsize
