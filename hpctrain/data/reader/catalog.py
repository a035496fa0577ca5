"""All shards as one table: its fields, and which file holds which rows."""

import copy
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpctrain.base.collectives import Communicator, run_on_root
from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field, lengths_name
from hpctrain.data.ragged import COUNT, Elements
from hpctrain.data.reader.orienting import Matcher
from hpctrain.data.reader.scanning import scan_shards
from hpctrain.data.sizing import edges_of
from hpctrain.data.sources.columns import TEXT, Column
from hpctrain.data.sources.field_metadata import UNKNOWN, FieldMetadata
from hpctrain.data.sources.locating import home_of
from hpctrain.data.sources.paths import Paths, find_files, identity
from hpctrain.data.sources.scan import RowGroup, ScannedFile
from hpctrain.data.sources.source import require_unchanged

if TYPE_CHECKING:
    from hpctrain.data.reader.checksums import Checksums
    from hpctrain.data.reader.file_digests import FileDigests

_Groups = list[tuple[ScannedFile, RowGroup]]

_BYTES_PER_TEXT = 80  # A short string, and the pointer to it.


class BatchField(NamedTuple):
    """A field as batches give it, whatever the single shards hold."""

    field: Field
    column: int  # Its place in each group's columns.
    frame_shape: tuple[int, ...]
    dtype: np.dtype
    gives_lengths: bool = False
    meaning: FieldMetadata = UNKNOWN
    text_bytes: int = 0  # The size of a typical string, and of the pointer to it.
    elements: Elements | None = None  # Of a concatenated field, whose rows are held as objects.
    is_padded: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        steps = self.field.steps
        return self.frame_shape if steps is None else (len(steps), *self.frame_shape)

    @property
    def row_bytes(self) -> int:
        """The size of one row, if all text is taken to be short."""
        if self.elements:
            return self.elements.row_bytes
        each = _BYTES_PER_TEXT if self.dtype == TEXT else self.dtype.itemsize
        return math.prod(self.shape) * each

    @property
    def measured_row_bytes(self) -> int:
        """The size of one row with its real text. The frames of a window count as one string."""
        return max(self.row_bytes, math.prod(self.frame_shape) * self.text_bytes)


class StoredRun(NamedTuple):
    """A run of rows within one trajectory of one file, counted from the trajectory's start."""

    file: ScannedFile
    group: RowGroup
    trajectory: int
    rows: range


class Catalog:
    """The stored rows, numbered through files, then groups, then trajectories.

    Attributes:
        doubts: Warnings of rows that were left out.
        other_grid: A sentence, if some files hold a field at different coordinates.
        checksums: The checksums of its blocks, once some have been taken.
        digests: What stands in for those checksums where files may still be added or extended.
        chunk_rows: The rows of a chunk, by group and column.
    """

    checksums: "Checksums | None" = None
    digests: "FileDigests | None" = None

    def __init__(
        self,
        files: list[ScannedFile],
        fields: Mapping[str, Field],
        expected: Mapping[str, FieldMetadata] | None = None,
        origin: str = "",
    ) -> None:
        """Match the files to each other, and to the meanings that `origin` has `expected`."""
        self.files, self.fields = files, fields
        known = [(expected or {}).get(name, UNKNOWN) for name in fields]
        matcher = Matcher(list(fields.values()), known, origin)
        self.groups = list(_matched(files, list(fields.values()), matcher))
        self.doubts: list[str] = []
        if (join := files[0].join) and join.warning:
            self.doubts.append(join.warning)
        self.other_grid = matcher.other_grid
        self._meanings = matcher.meanings
        self._count(_counts_of(self.groups), np.array([len(file.groups) for file in files]))
        self.outputs = dict(self._outputs(self.groups))

    def __len__(self) -> int:
        return int(self.group_edges[-1])

    @property
    def stored(self) -> "Catalog":
        """The catalog of the stored rows, as `Windows` has one."""
        return self

    def of_files(self, files: list[ScannedFile], kept: int = 0) -> "Catalog":
        """Return a catalog of files that are matched already. The first `kept` are all of this one.

        The work in Python is then only for the other files.
        """
        other, new = copy.copy(self), [(f, group) for f in files[kept:] for group in f.groups]
        counts, sizes = _counts_of(new), np.array([len(file.groups) for file in files[kept:]])
        other.files, other.groups, other.checksums = files, new, None
        for name in ("trajectory_edges", "places"):
            vars(other).pop(name, None)
        other.outputs = dict(self._outputs(new))
        if kept:
            other.groups = self.groups + new
            other.places = self.places | {f.path: n for n, f in enumerate(files[kept:], kept)}
            counts, sizes = np.vstack([self._counts, counts]), np.append(self._group_counts, sizes)
            is_mean = any(output.elements or output.text_bytes for output in self.outputs.values())
            if is_mean or other.outputs != self.outputs:
                other.outputs = dict(self._outputs(other.groups))
        other._count(counts, sizes)
        return other

    def matched_files(self) -> list[ScannedFile]:
        """Return the files with their columns in the agreed form."""
        groups = (group for _, group in self.groups)
        return [f._replace(groups=tuple(islice(groups, len(f.groups)))) for f in self.files]

    @cached_property
    def places(self) -> dict[str, int]:
        """The number of each file, by its path."""
        return {file.path: place for place, file in enumerate(self.files)}

    @property
    def given_paths(self) -> list[str]:
        """The files that were given. Where they were joined, those are more than the shards."""
        join = self.files[0].join
        return list(join.paths) if join else [file.path for file in self.files]

    @property
    def file_edges(self) -> np.ndarray:
        return self.group_edges[edges_of(self._group_counts)]

    @cached_property
    def trajectory_edges(self) -> np.ndarray:
        return edges_of(np.repeat(self.trajectory_rows, self.trajectories))

    def trajectory_starts(self, first: int, last: int) -> np.ndarray:
        """Return the rows after `first`, up to `last`, that start a trajectory of their group."""
        number = self.group_edges.searchsorted(first, "right") - 1
        rows = self.trajectory_rows[number]
        return np.arange(first + rows - (first - self.group_edges[number]) % rows, last + 1, rows)

    def locate(self, firsts: np.ndarray, counts: np.ndarray) -> list[StoredRun]:
        """Return where some runs of rows are stored. No run may cross a trajectory's end."""
        numbers = self.group_edges.searchsorted(firsts, "right") - 1
        in_group = firsts - self.group_edges[numbers]
        trajectories, rows = np.divmod(in_group, self.trajectory_rows[numbers])
        runs = np.array([numbers, trajectories, rows, counts]).T
        places = []
        for number, trajectory, row, count in runs.tolist():
            file, group = self.groups[number]
            places.append(StoredRun(file, group, trajectory, range(row, row + count)))
        return places

    def vouches_for(self, file: ScannedFile, rows: Iterable[np.ndarray]) -> bool:
        """Return whether rows that were just read are known to be unchanged.

        See `Checksums.vouches_for`. Without checksums, a touched file counts as changed.
        """
        if self.digests:
            return self.digests.vouches_for(file)
        if self.checksums:
            return self.checksums.vouches_for(file, rows)
        require_unchanged(file.stamps)
        return True

    def _count(self, counts: np.ndarray, group_counts: np.ndarray) -> None:
        self._counts, self._group_counts = counts, group_counts
        self.trajectories, self.trajectory_rows = counts[:, 0], counts[:, 1]
        self.chunk_rows = counts[:, 2:]
        self.group_edges = edges_of(self.trajectories * self.trajectory_rows)

    def _outputs(self, every: _Groups) -> Iterator[tuple[str, BatchField]]:
        # An empty shard often has some other shape, such as (0,), which does no harm.
        groups = [(file, group) for file, group in every if group.rows] or every[:1]
        fields, lengths = self.fields, {}
        for place, (name, field) in enumerate(fields.items()):
            kinds: dict[tuple[object, ...], tuple[str, Column]] = {}
            for file, group in groups:
                column = group.columns[place]
                kinds.setdefault((column.row_shape, column.dtype), (file.path, column))
            examples = list(kinds.values())
            if examples[0][1].gives_lengths:
                yield name, BatchField(field, place, (), COUNT, gives_lengths=True)
                continue
            shape, is_padded = _common_shape(field, examples)
            dtype = _common_type(examples)
            text_bytes = _typical_text(groups, place) if dtype == TEXT and not field.constant else 0
            meaning = self._meanings[place]
            if field.concatenate:
                elements = Elements(shape[1:], dtype, _mean_length(groups, place))
                yield name, BatchField(field, place, (), TEXT, meaning=meaning, elements=elements)
                continue
            output = BatchField(field, place, shape, dtype, meaning=meaning, text_bytes=text_bytes)
            yield name, output._replace(is_padded=is_padded)
            if is_padded and lengths_name(name) not in fields:
                measure = replace(field, path=lengths_name(field.path))
                lengths[lengths_name(name)] = BatchField(
                    measure, place, (), COUNT, gives_lengths=True
                )
        yield from lengths.items()


def scan_together(
    paths: Paths, fields: Mapping[str, Field], comm: Communicator, reads_times: bool = False
) -> list[ScannedFile]:
    """Scan the files, each on one rank only, and give all ranks the result. Collective."""
    found = run_on_root(comm, lambda: _shards(find_files(paths), fields))
    files = scan_shards(found, list(fields.values()), comm, reads_times)
    if any(len(file.stamps) > 1 for file in files):
        run_on_root(comm, lambda: _refuse_borrowed_rows(files))
    return files


def _counts_of(groups: _Groups) -> np.ndarray:
    """Return a line for each group: its trajectories, their rows, and each column's chunk rows."""
    lines = [(g.trajectories, g.rows, *(c.rows_per_chunk for c in g.columns)) for _, g in groups]
    return np.array(lines, np.int64)


def _shards(files: list[str], fields: Mapping[str, Field]) -> list[str]:
    """Return the files without those that only hold constants, which may lie in the same folder."""
    homes = {identity(home) for f in fields.values() if (home := home_of(f.path, files[0]))}
    if not homes:
        return files
    return [file for file in files if identity(file) not in homes] or files


def _matched(
    files: list[ScannedFile], fields: list[Field], matcher: Matcher
) -> Iterator[tuple[ScannedFile, RowGroup]]:
    """Yield each group with its columns in the agreed form."""

    def origin(place: int) -> str:
        column = group.columns[place]
        path = column.storage.path if "*" in fields[place].path else fields[place].path
        return f"{path!r} in {column.home[1] if column.home else file.path}"

    for file in files:
        for group in file.groups:
            # An empty group's metadata does not count.
            columns = matcher.matched(group.columns, origin) if group.rows else group.columns
            is_unchanged = all(map(operator.is_, columns, group.columns))
            yield file, group if is_unchanged else group._replace(columns=tuple(columns))


def _refuse_borrowed_rows(files: list[ScannedFile]) -> None:
    """Refuse a file whose rows come from another given file, as a virtual dataset's may."""
    given = {identity(file.path): file.path for file in files}
    for file in files:
        with_rows = (c for group in file.groups for c in group.columns if c.row_axis is not None)
        if not all(column.storage.is_borrowed for column in with_rows):
            continue
        for stamp in file.stamps[1:]:
            if (source := given.get(identity(stamp.path), file.path)) != file.path:
                raise InputError(
                    f"{file.path} takes its rows from {source}, which is given too, so they "
                    "would repeat. Give either it or its sources."
                )


def _typical_text(groups: _Groups, place: int) -> int:
    rows = [group.rows * group.trajectories for _, group in groups]
    sizes = [group.columns[place].text_bytes for _, group in groups]
    return 8 + sum(map(operator.mul, rows, sizes)) // max(1, sum(rows))


def _mean_length(groups: _Groups, place: int) -> float:
    rows = [group.rows * group.trajectories for _, group in groups]
    lengths = [group.columns[place].mean_length for _, group in groups]
    return sum(map(operator.mul, rows, lengths)) / max(1, sum(rows))


def _common_type(examples: list[tuple[str, Column]]) -> np.dtype:
    by_kind = {column.dtype == TEXT: (path, column) for path, column in examples}
    if len(by_kind) > 1:
        (text_file, column), (number_file, _) = by_kind[True], by_kind[False]
        raise InputError(
            f"The field {column.storage.path!r} holds text in {text_file} but numbers in "
            f"{number_file}. Leave out the field or one of the files."
        )
    return np.result_type(*{column.dtype for _, column in examples})


def _common_shape(field: Field, examples: list[tuple[str, Column]]) -> tuple[tuple[int, ...], bool]:
    """Return the shape of one row over all files, and whether rows are padded to it."""
    first_file, first = examples[0]
    may_pad = field.pad or field.concatenate or first.is_ragged or "*" in field.path
    for file, column in examples:
        a, b = first.row_shape, column.row_shape
        only_lengths_differ = len(a) == len(b) and a[1:] == b[1:]
        if a != b and not (may_pad and only_lengths_differ):
            remedy = (
                "If rows differ in length, pad the field or concatenate it."
                if only_lengths_differ
                else ""
            )
            raise InputError(
                f"Rows of {first.storage.path!r} in {first_file} have the shape {a}, but rows of "
                f"{column.storage.path!r} in {file} have {b}. {remedy or 'Leave one of them out.'}"
            )
    shapes = {column.row_shape for _, column in examples}
    shape = max(shapes)
    if (field.pad or field.concatenate) and not shape:
        how = "padded" if field.pad else "concatenated"
        raise InputError(f"The field {field.path!r} has one value per row, so it cannot be {how}.")
    if not isinstance(field.pad, bool):
        if shape[0] > field.pad:
            raise InputError(
                f"The field {field.path!r} has a row of length {shape[0]}, "
                f"which is more than the {field.pad} that it is padded to."
            )
        shape = (field.pad, *shape[1:])
    return shape, bool(field.pad) or first.is_ragged or len(shapes) > 1
