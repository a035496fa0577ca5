"""Compares a data set with another, a trained model or a run, for hpctrain's own use."""

import warnings
from collections.abc import Mapping
from fractions import Fraction
from itertools import pairwise, starmap

import numpy as np

from hpctrain.base.collectives import Communicator, run_on_all
from hpctrain.data.dataset import ShardedDataset, with_reader
from hpctrain.data.fields import Field
from hpctrain.data.order import RULES_BY_VERSION
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.windows import Windows
from hpctrain.data.sources.field_metadata import FieldMetadata
from hpctrain.data.sources.paths import identity
from hpctrain.data.sources.scan import scan_files

# For each field that has any: `columns`, `parts` and `categories` as lists, and `units`.
Meanings = Mapping[str, Mapping[str, str | list[str]]]

MARKS = "w"  # The field in which `pack` gives a missing target the weight 0.
_MARKED = {"y": Field("y"), MARKS: Field(MARKS)}


def meanings_of(data: ShardedDataset) -> dict[str, dict[str, str | list[str]]]:
    """Return what the files say that each field means, as plain values that can be stored."""
    return {
        name: {
            key: value if isinstance(value, str) else list(value)
            for key, value in output.meaning._asdict().items()
            if value
        }
        for name, output in data.reader.table.outputs.items()
        if any(output.meaning)
    }


def matched(
    data: ShardedDataset, meanings: Meanings, origin: str, comm: Communicator
) -> ShardedDataset:
    """Return the data with its columns in the order of `meanings`, or refuse if it disagrees.

    `origin` says whose meanings they are, as in "the training data". Collective.
    """
    table, expected = data.reader.table, _expected(data, meanings)
    if all(meaning == table.outputs[name].meaning for name, meaning in expected.items()):
        return data
    kept = {name: output.meaning for name, output in table.catalog.outputs.items()}
    for name, meaning in expected.items():  # Columns that `meanings` leaves open stay as they are.
        expected[name] = meaning._replace(columns=meaning.columns or kept[name].columns)
    old = table.catalog
    stored = Catalog(old.files, old.fields, kept | expected, origin)
    stored.checksums = (old.stored if isinstance(old, Windows) else old).checksums
    if comm.rank == 0:
        for doubt in stored.doubts:
            warnings.warn(doubt, stacklevel=2)
    catalog: Catalog | Windows = stored
    if isinstance(old, Windows):
        catalog = Windows(stored, old.fields, old.series, old.stride)
    has_same_values = isinstance(old, Catalog) and all(
        kept[name].columns in ((), catalog.outputs[name].meaning.columns)
        and kept[name].directions in ((), catalog.outputs[name].meaning.directions)
        for name in table.outputs
    )
    return with_reader(data, data.reader.with_catalog(catalog, has_same_values, comm))


def in_order(data: ShardedDataset, version: int, comm: Communicator) -> ShardedDataset:
    """Return the same rows in that version of the order. Collective."""
    rules = RULES_BY_VERSION[version]
    if rules == data.reader.table.blocks.rules:
        return data
    return with_reader(data, data.reader.with_rules(rules, comm))


def shared_files(data: ShardedDataset, other: ShardedDataset) -> list[str]:
    """Return the files, under any name, from which both data sets take the same rows.

    The two parts of a split share files but no rows, so they give none.
    """
    if {field.path for field in data.fields.values()} != {f.path for f in other.fields.values()}:
        return []
    theirs = {identity(file): part for file, part in _parts_of_files(other).items()}
    return [f for f, part in _parts_of_files(data).items() if part + theirs.get(identity(f), 0) > 1]


def taken_from_outside(data: ShardedDataset, name: str) -> str | None:
    """Return a sentence if some file takes this field's values from outside its own folder.

    Whoever sent the file chose where it points, so such a field is copied only if it was named.
    """
    place = data.reader.table.outputs[name].column
    for file, group in data.reader.table.catalog.groups:
        if outsider := (storage := group.columns[place].storage).outsider:
            return f"{file.path} takes {storage.path!r} from {outsider}, outside its folder."
    return None


def has_packed_gaps(data: ShardedDataset, target: str, comm: Communicator) -> bool:
    """Whether `pack` stored 0 for a missing value of this field. Collective.

    This reads the targets and weights of packed shards that have both, up to the first such 0.
    """
    table = data.reader.table
    place = table.outputs[target].column
    marked = [f.path for f, group in table.catalog.groups if group.columns[place].has_missing_marks]

    def has_gap(file: str) -> bool:
        catalog = Catalog(scan_files([file], _MARKED.values()), _MARKED)
        rows = Table(catalog, Selection.first(len(catalog)), catalog.outputs, table.budget)
        blocks = starmap(rows.read, pairwise(rows.blocks.edges.tolist()))
        return any(((block["y"] == 0) & (block[MARKS] == 0)).any() for block in blocks)

    mine = marked[comm.rank :: comm.size]
    return bool(marked) and any(comm.allgather(run_on_all(comm, lambda: any(map(has_gap, mine)))))


def _parts_of_files(data: ShardedDataset) -> dict[str, Fraction]:
    """Return the fraction of each file's rows that the data holds."""
    catalog = data.reader.table.catalog
    held = np.diff(data.reader.table.selection.positions_of(catalog.file_edges)).tolist()
    files = zip(catalog.files, held, np.diff(catalog.file_edges).tolist(), strict=True)
    return {file.path: Fraction(some, rows) for file, some, rows in files if some}


def _expected(data: ShardedDataset, meanings: Meanings) -> dict[str, FieldMetadata]:
    return {
        name: _meaning(meanings[name]) for name in data.reader.table.outputs if name in meanings
    }


def _meaning(stored: Mapping[str, str | list[str]]) -> FieldMetadata:
    return FieldMetadata(
        columns=tuple(stored.get("columns", ())),
        parts=tuple(stored.get("parts", ())),
        categories=tuple(stored.get("categories", ())),
        units=str(stored.get("units", "")),
        axes=tuple(stored.get("axes", ())),
        directions=tuple(stored.get("directions", ())),
    )
