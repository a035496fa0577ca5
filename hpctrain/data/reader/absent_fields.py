"""Stands in for an optional field in the files that lack it, as if they held NaN or empty text."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.reader.holdings import holds_any
from hpctrain.data.sources.columns import TEXT, Column
from hpctrain.data.sources.scan import RowGroup, ScannedFile, scan_files
from hpctrain.data.sources.storage import Storage

_Columns = dict[Field, Column]


def scan_what_is_there(
    paths: Iterable[str], fields: list[Field], reads_times: bool
) -> list[ScannedFile]:
    """Scan files without the optional fields that they lack, unless nothing would be left."""
    files = []
    for path in paths:
        absent = [f for f in fields if f.optional and not holds_any(path, [f.path])]
        if all(field.constant or field in absent for field in fields):
            absent = []
        (file,) = scan_files([path], [f for f in fields if f not in absent], reads_times)
        files.append(file._replace(absent=tuple(field.path for field in absent)))
    return files


def with_stand_ins(files: Sequence[ScannedFile], fields: list[Field]) -> list[ScannedFile]:
    """Give those files a column for every field, or return none if some field is in no file."""

    def named(file: ScannedFile, group: RowGroup) -> _Columns:
        present = (f for f in fields if not (f.optional and f.path in file.absent))
        return dict(zip(present, group.columns, strict=True))

    examples: dict[Field, _Columns] = {}
    for file in reversed(files):
        for columns in (named(file, group) for group in file.groups if group.rows):
            examples |= dict.fromkeys(columns, columns)
    if len(examples) < len(set(fields)):
        return []

    def filled(file: ScannedFile, group: RowGroup) -> RowGroup:
        own = named(file, group)
        columns = (own.get(f) or _stand_in(f, examples[f], own, group.rows, file) for f in fields)
        return group._replace(columns=tuple(columns))

    return [file._replace(groups=tuple(filled(file, one) for one in file.groups)) for file in files]


def warning_of_absent(files: Sequence[ScannedFile]) -> str:
    """Return a sentence for each optional field that some files lack."""
    counts = Counter(path for file in files for path in file.absent)
    return " ".join(
        f"{count:,} of {len(files):,} files, such as "
        f"{next(file.path for file in files if path in file.absent)}, have no {path!r}, so it "
        "counts as missing there."
        for path, count in counts.items()
    )


def _stand_in(
    field: Field, example: _Columns, own: _Columns, rows: int, file: ScannedFile
) -> Column:
    """Return a column of missing values, of the form that the field has among `example`."""
    like = example[field]
    dtype = TEXT if like.dtype == TEXT else np.promote_types(like.dtype, np.float32)
    row_shape, shape, end_to_end = like.row_shape, (rows, *like.row_shape), None
    if like.is_ragged:
        twins = [one for f, one in own.items() if f in example and _run_alike(example[f], like)]
        if not (twins and (end_to_end := twins[0].end_to_end)):
            raise InputError(
                f"{file.path} has no {field.path!r}, and no other field tells how long its rows "
                "would be. Store NaN for it there, or leave the file out."
            )
        row_shape = (twins[0].row_shape[0], *row_shape[1:])
        shape = (int(end_to_end.marks[-1]), *row_shape[1:])
    value = np.bytes_(b"") if dtype == TEXT else np.full(1, np.nan, dtype)[0]
    storage = Storage(like.storage.path, shape, dtype, is_raw=False, value=value)
    return Column(
        storage, 0, None, rows, row_shape, dtype, end_to_end=end_to_end, meaning=like.meaning
    )


def _run_alike(first: Column, second: Column) -> bool:
    """Whether two columns lie end to end, with the same longest row and sums of lengths."""
    if not (first.end_to_end and second.end_to_end):
        return False
    marks = first.end_to_end.marks, second.end_to_end.marks
    return first.row_shape[0] == second.row_shape[0] and np.array_equal(*marks)
