"""Splits of a data set by groups of rows and into folds, for hpctrain's own use."""

import hashlib
from collections.abc import Iterable

import numpy as np

from hpctrain.base.collectives import Communicator, run_on_all, run_on_root
from hpctrain.base.errors import InputError
from hpctrain.data.dataset import ShardedDataset, with_reader
from hpctrain.data.fields import Field
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.extents import Extents
from hpctrain.data.reader.groups import Groups, HoldOut
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.splitting import positions_outside
from hpctrain.data.reader.timed_files import timed_files
from hpctrain.data.reader.windows import Windows
from hpctrain.data.sizing import share
from hpctrain.data.sources.paths import identity, natural_key

PLACES = ("file", "group")
_LABEL = "the label of a split"
_LABELS_AT_ONCE = 4096
_MOST_LABELS = 200


def split_off(
    data: ShardedDataset, rule: HoldOut, comm: Communicator, longer: ShardedDataset | None = None
) -> tuple[ShardedDataset, ShardedDataset]:
    """Return the rest and the held-out part, which has the windows of `longer`. Collective."""
    longer = data if longer is None else longer
    rest, held_out = data.reader.split(rule, comm, longer.reader, data.rank == 0)
    return with_reader(data, rest), with_reader(longer, held_out)


def apart_from(data: ShardedDataset, other: ShardedDataset) -> ShardedDataset:
    """Return the rows that take no frame of the period of `other`, if the two share any file."""
    ours, theirs = (
        {identity(f.path) for f in one.reader.table.catalog.files} for one in (data, other)
    )
    if other.period is None or ours.isdisjoint(theirs):
        return data
    return with_reader(
        data, data.reader.narrowed(positions_outside(data.reader.table, other.period))
    )


def groups_by_place(data: ShardedDataset, place: str) -> Groups:
    """Group the rows by file, or else by trajectory or match of a pattern."""
    catalog = data.reader.table.catalog
    if place == "file":
        edges = catalog.file_edges
    elif isinstance(catalog, Windows):
        edges = catalog.before(catalog.stored.trajectory_edges)
    else:
        edges = catalog.trajectory_edges
    return Groups.between(data.reader.table.selection.positions_of(edges), place)


def groups_by_field(data: ShardedDataset, label: Field, comm: Communicator) -> Groups:
    """Group the rows by the values of a field, which need not be among the data's. Collective."""
    return _groups_of(_labels_of(data, label, comm), label.path, comm)


def rows_by_label(data: ShardedDataset, label: Field, comm: Communicator) -> dict[str, Selection]:
    """Return the positions of the rows for each value of a field, in natural order. Collective."""
    labels = _labels_of(data, label, comm)
    groups = _groups_of(labels, label.path, comm)
    firsts = groups.edges[np.unique(groups.numbers, return_index=True)[1]].tolist()
    if len(firsts) > _MOST_LABELS:
        raise InputError(f"It has {len(firsts):,} values. Choose a field of up to {_MOST_LABELS}.")

    def text_at(row: int) -> str:
        (batch,) = labels.subset(row, row + 1).batches(1, 0, False, rank=0, size=1)
        return " ".join(map(str, batch[_LABEL].ravel().tolist()))

    texts = run_on_root(comm, lambda: list(map(text_at, firsts)))
    order = sorted(range(len(texts)), key=lambda number: natural_key(texts[number]))
    return {texts[number]: groups.positions(np.array([number])) for number in order}


def _labels_of(data: ShardedDataset, label: Field, comm: Communicator) -> ShardedDataset:
    """Return the same rows, with the label as their only field. Collective."""
    table, catalog = data.reader.table, data.reader.table.catalog
    fields = {**catalog.fields, _LABEL: label}
    before = catalog.stored
    places, paths = before.places, before.given_paths
    if before.digests:  # The files may have grown since they were scanned.
        paths = Extents(paths, {file.path: file.rows for file in before.files}, data.period)
    files = timed_files(paths, fields, comm, period=data.period)
    stored = Catalog(sorted(files, key=lambda file: places.get(file.path, -1)), fields)
    if len(stored) != len(before) or [file.path for file in stored.files] != list(places):
        raise InputError(
            f"The files of {label.path!r} cover other periods than those of the data, or are cut "
            "into more. Add it to the inputs, or split by another field."
        )
    if isinstance(catalog, Windows):
        wider: Catalog | Windows = Windows(stored, fields, catalog.series, catalog.stride)
    else:
        wider = stored
    of_labels = table.changed(catalog=wider, outputs={_LABEL: wider.outputs[_LABEL]})
    return with_reader(data, data.reader.of_table(of_labels))


def _groups_of(labels: ShardedDataset, name: str, comm: Communicator) -> Groups:
    mine = share(len(labels), comm.rank, comm.size)
    batches = labels.subset(mine.start, mine.stop).batches(
        _LABELS_AT_ONCE, 0, False, rank=0, size=1
    )
    runs = comm.allgather(run_on_all(comm, lambda: _runs((b[_LABEL] for b in batches), mine.start)))
    return _of_runs(runs, len(labels), name)


def groups_by_values(values: np.ndarray, name: str) -> Groups:
    """Group the rows by a label for each."""
    return _of_runs([_runs([values], 0)], len(values), name)


def _of_runs(runs: list[tuple[list[int], list[bytes]]], rows: int, name: str) -> Groups:
    starts = np.array([start for some, _ in runs for start in some], np.int64)
    labels = np.array([label for _, some in runs for label in some])
    return Groups.by_labels(starts, labels, rows, f"value of {name!r}")


def _runs(pieces: Iterable[np.ndarray], first: int) -> tuple[list[int], list[bytes]]:
    """Return where each run of equal labels starts, and a digest of each run's label."""
    starts, labels = [], []
    for piece in filter(len, pieces):
        rows = piece.reshape(len(piece), -1)
        if (rows != rows).any():
            raise InputError("A label is missing. Give every row one.")
        changes = np.flatnonzero(np.append(True, (rows[1:] != rows[:-1]).any(1)))
        starts += (first + changes).tolist()
        texts = (ascii(label).encode() for label in rows[changes].tolist())
        labels += [hashlib.blake2b(text, digest_size=12).digest() for text in texts]
        first += len(rows)
    return starts, labels
