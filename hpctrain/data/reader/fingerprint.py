"""A few values that tell one data set from another, wherever its files lie."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hpctrain.base.collectives import Alone, Communicator
from hpctrain.data.batch import Batch
from hpctrain.data.ragged import concatenated
from hpctrain.data.reader.base_table import BaseTable
from hpctrain.data.reader.checksums import ChecksumPass, Checksums
from hpctrain.data.reader.digests import DIGEST_KEY, Fingerprint, checksum, digest, pieces
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.serving import RowsInMemory
from hpctrain.data.reader.splitting import frames_under
from hpctrain.data.reader.window_table import FramePools, WindowTable
from hpctrain.data.sources.columns import TEXT
from hpctrain.data.sources.paths import natural_key

_SAMPLED_RUNS = 16
_BYTES_PER_RUN = 2**14


def fingerprint(table: BaseTable[Any], read: Callable[[int, int], Batch]) -> Fingerprint:
    """Return the table's counts and digests. `read` gives its rows between two positions."""
    catalog, selection = table.catalog, table.selection
    paths = [natural_key(file.path) for file in catalog.files]
    ragged = table.concatenated
    runs = (concatenated(read(start, stop), ragged) for start, stop in _sampled_runs(table))
    fields = (
        f"{name} {'text' if kind.dtype == TEXT else kind.dtype.name} {kind.shape}"
        for name, output in table.outputs.items()
        for kind in [output.elements or output]
    )
    return {
        "rows": len(table),
        "files": len(paths),
        "fields": ", ".join(fields),
        "rows per file": _digest([catalog.file_edges, catalog.trajectory_edges]),
        # Not the names themselves, so that files may be renamed.
        "file order": _digest([np.array(sorted(range(len(paths)), key=paths.__getitem__))]),
        "selected rows": _digest([selection.starts, selection.stops]),
        # Chunks shape the blocks, and so the order, of data that streams.
        "blocks": "in memory" if table.blocks.fits_in_memory else _digest([table.blocks.edges]),
        "sampled values": _digest(array for run in runs for array in run.values()),
    }


def digests_in_memory(table: Table | WindowTable, memory: RowsInMemory | FramePools) -> Fingerprint:
    """Return the digest of every value of the table. A frame of several windows counts once.

    Plain rows also get a checksum for each field, by which runs on other fields can be compared.
    """
    if isinstance(memory, RowsInMemory):
        sums = {name: _checksum_at(memory.rows[name], memory.places) for name in table.outputs}
        fields = {name: f"{one:08x}" for name, one in sums.items()}
        return {DIGEST_KEY: digest(sums.values()), "digests of the fields": fields}
    assert isinstance(table, WindowTable)
    of_frames = (
        _checksum_at(memory[name].values[name], memory[name].frames.positions_of(frames.rows()))
        for frames, names in table.needs(table.selection.rows())
        for name in names
    )
    return {DIGEST_KEY: digest(of_frames)}


def take_checksums(table: Table | WindowTable, comm: Communicator, this_pass: ChecksumPass) -> None:
    """Take the checksum of every block from which the table takes values. Collective."""
    checksums, rows = _checksums_and_stored_rows(table)
    checksums.take(rows, comm, this_pass)


def digest_in_files(table: Table | WindowTable) -> str:
    """Return the digest of every block from which the table takes values."""
    checksums, rows = _checksums_and_stored_rows(table)
    checksums.take(rows, Alone(), ChecksumPass())
    return checksums.digest_of(rows)


def _checksums_and_stored_rows(table: Table | WindowTable) -> tuple[Checksums, Selection]:
    if isinstance(table, Table):
        catalog, rows = table.catalog, table.selection
    else:
        catalog, frames = table.catalog.stored, frames_under(table, Selection.first(len(table)))
        firsts = table.catalog.trajectory_starts(frames.starts)  # Constants are read there.
        rows = Selection.covering(
            np.append(frames.starts, firsts), np.append(frames.stops, firsts + 1)
        )
    catalog.checksums = catalog.checksums or Checksums(catalog)
    return catalog.checksums, rows


def _checksum_at(values: np.ndarray, places: np.ndarray | None) -> int:
    if places is None:
        return checksum(values)
    found = 0
    for some in pieces(values[: len(places)]):
        found = checksum(values.take(places[some], axis=0), found)
    return found


def _sampled_runs(table: BaseTable[Any]) -> list[tuple[int, int]]:
    """Return evenly spread runs from the first row to the last, which cover a small table."""
    rows = len(table)
    outputs, counts_text = table.outputs.values(), table.blocks.counts_text
    row_bytes = sum(o.measured_row_bytes if counts_text else o.row_bytes for o in outputs)
    length = max(1, _BYTES_PER_RUN // (row_bytes or 1))
    if rows <= length * _SAMPLED_RUNS:
        return [(0, rows)]
    starts = (run * (rows - length) // (_SAMPLED_RUNS - 1) for run in range(_SAMPLED_RUNS))
    return [(start, start + length) for start in starts]


def _digest(arrays: Iterable[np.ndarray]) -> str:
    sha = hashlib.sha256()
    for array in arrays:
        if array.dtype == TEXT:
            sha.update(b"[")  # The list as Python writes it, without a copy of all the text.
            for number, row in enumerate(array.tolist()):
                sha.update(f"{', ' if number else ''}{row!a}".encode())
            sha.update(b"]")
            continue
        if array.dtype.char in "gG":  # Long doubles have padding, which holds anything.
            array = array.astype(np.complex128)
        values = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        sha.update(values.reshape(-1).view(np.uint8).data)
    return sha.hexdigest()[:16]
