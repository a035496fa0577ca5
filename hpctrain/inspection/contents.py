"""What files hold, for someone who does not know yet which fields to ask for."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.dataset_info import DatasetInfo
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.scan import scan_files


@dataclass
class Entry:
    """A field over all of its files and groups."""

    path: str
    datasets: list[DatasetInfo] = field(default_factory=list)
    column: Column | None = None  # The reader's view of its first dataset, or else:
    problem: str = ""


@dataclass
class Family:
    """Files with the same fields."""

    files: list[str] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)


def survey(files: list[str]) -> tuple[list[Family], list[str]]:
    """Return the families among the files, and a message for each file that cannot be listed."""
    families: dict[frozenset[str], Family] = defaultdict(Family)
    failures = []
    for path in files:
        try:
            found = _arrays(path)
        except InputError as error:
            failures.append(str(error))
            continue
        family = families[frozenset(name for name, _ in found)]
        family.files.append(path)
        for name, info in found:
            entry = family.entries.setdefault(name, Entry(name))
            if info:
                entry.datasets.append(info)
    for family in families.values():
        for entry in family.entries.values():
            _try_reading(entry, family.files[0])
        # Dates are no field, but they are no problem if they have given an axis its times.
        columns = (entry.column for entry in family.entries.values() if entry.column)
        for name in {axis.variable for column in columns for axis in column.axes}:
            if name in family.entries:
                family.entries[name].problem = ""
    return list(families.values()), failures


def _arrays(path: str) -> list[tuple[str, DatasetInfo | None]]:
    with closing(source_of(path)) as file:
        try:
            return list(file.contents())
        except file.errors as error:
            raise InputError(f"{path} is damaged ({error}). Copy or write it again.") from error


def _try_reading(entry: Entry, path: str) -> None:
    is_one_value = any(not info.shape for info in entry.datasets)
    try:
        (file,) = scan_files([path], [Field(entry.path)])
        entry.column = file.groups[0].columns[0]
    except InputError as error:
        if not is_one_value:
            entry.problem = str(error).removeprefix(f"In {path}, ")
