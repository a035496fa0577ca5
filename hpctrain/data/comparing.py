"""Compares a data set with another, a trained model or a run, for hpctrain's own use."""

from collections.abc import Mapping
from contextlib import closing
from fractions import Fraction
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from hpctrain.base.collectives import Communicator, run_on_all
from hpctrain.data.dataset import ShardedDataset, with_reader
from hpctrain.data.fields import Field
from hpctrain.data.order import RULES_BY_VERSION
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.reading import Table
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.windows import Windows
from hpctrain.data.sources.field_metadata import FieldMetadata, as_plain_values, metadata_from
from hpctrain.data.sources.matching import Agreement
from hpctrain.data.sources.paths import identity
from hpctrain.data.sources.scan import scan_files
from hpctrain.data.sources.times import TimeStep

# The stored form of each field's `FieldMetadata`.
Meanings = Mapping[str, Mapping[str, Any]]

MARKS = "w"  # The field in which `pack` gives a missing target the weight 0.
_MARKED = {"y": Field("y"), MARKS: Field(MARKS)}


def metadata_of(data: ShardedDataset, name: str) -> FieldMetadata:
    """Return what the files say that a field means, with the time step of its windows."""
    table = data.reader.table
    if (output := table.outputs.get(name)) is None:  # such as the lengths of a ragged field
        return FieldMetadata()
    step = table.catalog.timeline.step if isinstance(table.catalog, Windows) else None
    if step and (frames := output.field.steps) and not output.field.constant:
        amount, unit, is_even = step.times(frames.step)
        return output.meaning._replace(time_step=(float(amount), unit, bool(is_even)))
    return output.meaning


def meanings_of(data: ShardedDataset) -> dict[str, dict[str, Any]]:
    """Return what the files say that each field means, as plain values that can be stored."""
    found = {name: as_plain_values(metadata_of(data, name)) for name in data.reader.table.outputs}
    return {name: stored for name, stored in found.items() if stored}


def matched(
    data: ShardedDataset, meanings: Meanings, origin: str, comm: Communicator
) -> ShardedDataset:
    """Return the data in the form that `meanings` describe, or refuse it if it disagrees.

    `origin` says whose meanings they are, as in "the training data". Collective.
    """
    table, old = data.reader.table, data.reader.table.catalog
    expected = {name: metadata_from(meanings[name]) for name in table.outputs if name in meanings}
    if all(meaning == metadata_of(data, name) for name, meaning in expected.items()):
        return data
    for name, meaning in expected.items():
        if isinstance(old, Windows) and old.timeline.step:
            step = FieldMetadata(time_step=metadata_of(data, name).time_step)
            where = f"{old.fields[name].path!r} in {old.timeline.step_origin}"
            Agreement(FieldMetadata(time_step=meaning.time_step), origin).match(step, where)
    for (
        name,
        output,
    ) in old.outputs.items():  # Columns that are left open stay as they are.
        meaning = expected.get(name, FieldMetadata())
        expected[name] = meaning._replace(columns=meaning.columns or output.meaning.columns)
    before = old.stored
    stored = Catalog(old.files, old.fields, expected, origin)
    stored.checksums, stored.digests = before.checksums, before.digests
    catalog: Catalog | Windows = stored
    if isinstance(old, Windows):
        catalog = Windows(stored, old.fields, old.series, old.stride)
        for name, meaning in expected.items():
            if meaning.time_step and (frames := old.outputs[name].field.steps):
                amount, unit, is_even = meaning.time_step
                catalog.assumed_step = TimeStep(amount / frames.step, unit, is_even)
    return with_reader(data, data.reader.with_catalog(catalog, _read_alike(before, stored), comm))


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
    mine = (has_packed_gap(file, table.budget) for file in marked[comm.rank :: comm.size])
    return bool(marked) and any(comm.allgather(run_on_all(comm, lambda: any(mine))))


def has_packed_gap(file: str, budget: int) -> bool:
    """Whether a shard that has the weights of `pack` has a missing target."""
    catalog = Catalog(scan_files([file], _MARKED.values()), _MARKED)
    rows = Table(catalog, Selection.first(len(catalog)), catalog.outputs, budget)
    blocks = starmap(rows.read, pairwise(rows.blocks.edges.tolist()))
    return any(((block["y"] == 0) & (block[MARKS] == 0)).any() for block in blocks)


def _parts_of_files(data: ShardedDataset) -> dict[str, Fraction]:
    """Return the fraction of each file's rows that the data holds."""
    catalog = data.reader.table.catalog
    held = np.diff(data.reader.table.selection.positions_of(catalog.file_edges)).tolist()
    files = zip(catalog.files, held, np.diff(catalog.file_edges).tolist(), strict=True)
    return {file.path: Fraction(some, rows) for file, some, rows in files if some}


def _read_alike(first: Catalog, second: Catalog) -> bool:
    """Return whether two catalogs of the same files arrange all their values in the same way."""
    return all(
        ours is theirs or (ours.storage, ours.picks) == (theirs.storage, theirs.picks)
        for (_, one), (_, other) in zip(first.groups, second.groups, strict=True)
        for ours, theirs in zip(one.columns, other.columns, strict=True)
    )


def former_gaps(data: ShardedDataset) -> str | None:
    """Name the first array, and its file, with values that earlier releases took for missing."""
    catalog = data.reader.table.catalog
    arrays = {
        (*(column.home or (file.source, file.path)), column.storage.path): None
        for file, group in catalog.groups
        for field, column in zip(catalog.fields.values(), group.columns, strict=True)
        if field.decode
    }
    for source, path, array in arrays:
        with closing(source(path)) as opened:
            if opened.has_former_gaps(array):
                return f"{array!r} in {path}"
    return None
