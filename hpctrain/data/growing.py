"""Adds files to an open data set without scanning its own files again, for hpctrain's own use."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpctrain.base.collectives import Alone
from hpctrain.base.errors import InputError, TooLittleData
from hpctrain.data.dataset import ShardedDataset, with_reader
from hpctrain.data.reader.catalog import BatchField, Catalog
from hpctrain.data.reader.holdings import holds_any
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.timed_files import timed_files
from hpctrain.data.reader.timeline import in_time_order
from hpctrain.data.reader.windows import Windows
from hpctrain.data.sources.field_metadata import FieldMetadata
from hpctrain.data.sources.scan import ScannedFile

_ORIGIN = "the training data"


class Fit(NamedTuple):
    """What a new file must have in common with the earlier ones, beyond its fields.

    Attributes:
        example: One of the first files, as it was scanned.
        meanings: What each field means, where more is known than the earlier files say.
        one_shape: Whether padded rows may be no longer than the earlier ones.
        one_grid: Whether the points of a grid must be the same.
        more_fields: The paths of fields that it must hold, though they are not read with it.
    """

    example: ScannedFile
    meanings: Mapping[str, FieldMetadata]
    one_shape: bool
    one_grid: bool
    more_fields: Sequence[str]


def scan_new_file(data: ShardedDataset, path: str) -> ScannedFile | None:
    """Scan a file for the fields of the data. Return None if it has no rows in the period."""
    stored = data.reader.table.catalog.stored
    paths = [path]
    if any(field.optional for field in stored.fields.values()):
        # An absent field takes its shape from a file that has it.
        example = next((file.path for file in stored.files if not file.absent), path)
        paths = list(dict.fromkeys([example, path]))
    try:
        files = timed_files(paths, stored.fields, Alone(), period=data.period)
    except TooLittleData:
        return None
    if files[0].join:
        raise InputError(f"{path} does not hold all the fields.")
    return next((file for file in files if file.path == path and file.rows), None)


def matched_file(data: ShardedDataset, file: ScannedFile, fit: Fit) -> ScannedFile:
    """Return a file with its fields in the form of the data, or refuse it if they disagree."""
    stored = data.reader.table.catalog.stored
    expected = {name: output.meaning for name, output in stored.outputs.items()} | {**fit.meanings}
    own = Catalog([fit.example, file], stored.fields, expected, _ORIGIN)
    if fit.one_grid and own.other_grid:
        raise InputError(own.other_grid)
    for name, ours in own.outputs.items():
        if (theirs := stored.outputs.get(name)) is None or not _fits(ours, theirs, fit.one_shape):
            raise InputError(
                f"Rows of {ours.field.path!r} are {_in_words(ours)} in {file.path}, and "
                f"{_in_words(theirs) if theirs else 'absent'} in {_ORIGIN}."
            )
    for path in fit.more_fields:
        if not holds_any(file.path, [path]):
            raise InputError(f"{file.path} has no field {path!r}.")
    return own.matched_files()[1]


def with_files(
    data: ShardedDataset, files: Sequence[ScannedFile], read_before: Sequence[ShardedDataset] = ()
) -> ShardedDataset:
    """Return all rows of the data's files and of these matched ones, or refuse times that clash.

    A file that the data has already takes the place of its earlier self. Otherwise new files come
    last, or in a series where their times belong. Rows that `read_before` hold are not read again.
    """
    table, stored = data.reader.table, data.reader.table.catalog.stored
    old = table.catalog
    is_series = isinstance(old, Windows) and old.series
    if is_series or any(file.path in stored.places for file in files):
        every = list({file.path: file for file in (*stored.matched_files(), *files)}.values())
        stored, read_before = stored.of_files(in_time_order(every) if is_series else every), ()
    else:
        stored = stored.of_files([*stored.files, *files], kept=len(stored.files))
    catalog: Catalog | Windows = stored
    if isinstance(old, Windows):
        catalog = Windows(stored, old.fields, old.series, old.stride)
        before, now = old.timeline.step, catalog.timeline.step
        if before and now and not now.matches(before):
            raise InputError(f"The time step would change from {before} to {now}.")
    whole = table.changed(
        catalog=catalog, selection=Selection.first(len(catalog)), outputs=catalog.outputs, room=None
    )
    return with_reader(data, data.reader.of_table(whole, [part.reader for part in read_before]))


def rows_from(data: ShardedDataset, paths: Sequence[str]) -> ShardedDataset:
    """Return the rows or windows of whole data that take any value from these files."""
    catalog = data.reader.table.catalog
    places = np.array([catalog.stored.places[path] for path in paths])
    edges = catalog.stored.file_edges
    starts, stops = edges[places], edges[places + 1]
    if isinstance(catalog, Windows):
        starts = catalog.before(np.maximum(starts - catalog.span + 1, 0))
        stops = catalog.before(stops)
    return with_reader(data, data.reader.narrowed(Selection.covering(starts, stops)))


def _fits(ours: BatchField, theirs: BatchField, one_shape: bool) -> bool:
    new, old = ours.elements or ours, theirs.elements or theirs
    are_floats = new.dtype.kind == old.dtype.kind == "f"
    if not (are_floats or np.result_type(new.dtype, old.dtype).kind == old.dtype.kind):
        return False
    if ours.elements or ours.frame_shape == theirs.frame_shape:
        return new.shape == old.shape
    a, b = ours.frame_shape, theirs.frame_shape
    is_padded = theirs.is_padded and len(a) == len(b) and a[1:] == b[1:]
    return is_padded and (a[0] <= b[0] or not one_shape)


def _in_words(output: BatchField) -> str:
    if output.elements:
        return f"{output.elements.dtype} of shape {(-1, *output.elements.shape)}"
    return f"{output.dtype} of shape {output.frame_shape}"
