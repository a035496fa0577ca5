"""Translates between the entries of a run's record and the rows of a catalog."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from hpctrain.base.collectives import Communicator
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.scanning import each_on_one_rank
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.sides import Sides
from hpctrain.data.sources.file_states import signature_of
from hpctrain.data.sources.scan import ScannedFile
from hpctrain.runs.file_record import RecordedFile


def entry_of(file: ScannedFile) -> RecordedFile:
    """Return what a scan tells of a file."""
    has_several = len(file.groups) > 1 or any(group.trajectories > 1 for group in file.groups)
    length = file.groups[0].rows if has_several else 0
    return RecordedFile(file.path, "", file.rows, file.first_row, length)


def entries_of(catalog: Catalog) -> dict[str, tuple[int, RecordedFile]]:
    """Return each file's first row in the catalog, and its entry.

    Where files are joined, one may give several consecutive shards, which are one entry.
    """
    found: dict[str, tuple[int, RecordedFile]] = {}
    for start, file in zip(catalog.file_edges.tolist(), catalog.files, strict=False):
        first, entry = found.get(file.path) or (start, entry_of(file))
        found[file.path] = first, entry._replace(rows=start + file.rows - first)
    return found


def with_side(entry: RecordedFile, start: int, held: Selection) -> RecordedFile:
    """Return the entry of a file that begins at the row `start`, with its part of `held`."""
    return entry._replace(held_out=held.runs_between(start, start + entry.rows).tolist())


def sides_in(catalog: Catalog, earlier: Mapping[str, RecordedFile]) -> Sides:
    """Return the sides that the `earlier` entry of each of the catalog's files gives its rows."""
    known, held = [(0, 0)], [(0, 0)]
    for path, (start, now) in entries_of(catalog).items():
        if (before := earlier.get(path)) is None:
            continue
        shift, stop = start + before.first_row - now.first_row, start + now.rows
        for runs, found in (([[0, before.rows]], known), (before.held_out, held)):
            found += [(max(low + shift, start), min(high + shift, stop)) for low, high in runs]
    return Sides(*(_selection(runs) for runs in (known, held)))


def signatures_of(paths: Sequence[str], comm: Communicator) -> dict[str, str]:
    """Return each file's signature. Collective."""
    return dict(zip(paths, each_on_one_rank(paths, signature_of, comm), strict=True))


def same_files(entries: Iterable[RecordedFile], signatures: Mapping[str, str]) -> dict[str, str]:
    """Return the present path of each entry whose file is among these, under whatever name."""
    counts = Counter(signatures.values())
    by_name = {(one, Path(path).name): path for path, one in signatures.items()}
    unique = {one: path for path, one in signatures.items() if counts[one] == 1}
    found = {}
    for path, signature, *_ in entries:
        here = path if signatures.get(path) == signature else None
        if there := here or by_name.get((signature, Path(path).name)) or unique.get(signature):
            found[path] = there
    return found


def _selection(runs: list[tuple[int, int]]) -> Selection:
    starts, stops = np.array(runs).T
    return Selection.covering(starts[stops > starts], stops[stops > starts])
