"""Finds out which files hold which fields, where an archive keeps its variables apart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple, NoReturn

import numpy as np

from hpctrain.base.errors import InputError, listing, near_choices
from hpctrain.data.fields import Field
from hpctrain.data.reader.joining import row_axis_of, row_coordinates
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.indexing import split_index
from hpctrain.data.sources.locating import Locator
from hpctrain.data.sources.scan import ScannedFile, scan_files

# The names of the arrays in each file, by the file's path.
Contents = Mapping[str, frozenset[str]]

_MOST_ARRAYS = 10_000  # A file of simulations may hold a million.
_ARRAYS_TRIED = 100


class FileSet(NamedTuple):
    """Files that all hold the same fields. `places` are the numbers of those among all fields."""

    paths: tuple[str, ...]
    places: list[int]


class Holdings(NamedTuple):
    """Where the fields of a data set lie.

    Attributes:
        varying: The sets of files that hold fields with rows. The one with most files is first.
        static: The constants that lie in files of their own, each as a set of one file.
        unused: The files from which no field is taken.
    """

    varying: list[FileSet]
    static: list[FileSet]
    unused: list[str]


def names_its_axes(path: str) -> bool:
    """Return whether the file's arrays have named axes, as those of netCDF do."""
    with closing(source_of(path)) as file, suppress(InputError, *file.errors):
        names = list(islice(file.paths(), _ARRAYS_TRIED))
        return any(axis.name for axes in _axes_of(path, names) for axis in axes)
    return False


def contents_of(paths: Iterable[str]) -> dict[str, frozenset[str]]:
    """Return the names of each file's arrays. Files with equal names share one set."""
    contents = {}
    known: dict[frozenset[str], frozenset[str]] = {}
    for path in paths:
        with closing(source_of(path)) as file:
            try:
                names = frozenset(islice(file.paths(), _MOST_ARRAYS))
            except file.errors as error:
                raise InputError(f"{path} is damaged ({error}). Copy or write it again.") from error
        contents[path] = known.setdefault(names, names)
    return contents


def holds_any(path: str, fields: Iterable[str]) -> bool:
    """Return whether the file has an array for any of these paths of fields."""
    with closing(source_of(path)) as file:
        for field in fields:
            parts = split_index(field)
            for name in (field, parts[0]) if parts else (field,):
                with suppress(InputError, *file.errors):
                    return bool(file.find(name))
    return False


def holdings_of(contents: Contents, fields: list[Field]) -> Holdings | None:
    """Share the fields out among sets of files, or return None if there is nothing to share.

    Two fields with rows must lie in the same files or in none that are the same. Otherwise some
    file simply lacks a field, and that is reported.
    """
    files_with: dict[str, list[str]] = defaultdict(list)
    for path, names in contents.items():
        for name in names:
            files_with[name].append(path)
    holders = [tuple(files_with.get(_array_name(field, files_with), ())) for field in fields]
    with_rows = {holders[n]: None for n, f in enumerate(fields) if holders[n] and not f.constant}
    if not with_rows or all(len(paths) in (0, len(contents)) for paths in holders):
        return None

    varying: list[FileSet] = []
    owners: dict[str, FileSet] = {}
    for paths in sorted(with_rows, key=len):
        if owners.keys().isdisjoint(paths):
            varying.append(FileSet(paths, []))
            owners |= dict.fromkeys(paths, varying[-1])
    varying.sort(key=lambda one: -len(one.paths))
    static = []
    for place, (field, paths) in enumerate(zip(fields, holders, strict=True)):
        if not paths:
            _require_special(field, files_with)
            varying[0].places.append(place)
            continue
        # A coordinate, for example, lies in the files of every variable.
        held = set(paths)
        touched = {id(owners[path]): owners[path] for path in paths if path in owners}.values()
        whole = [one for one in touched if held.issuperset(one.paths)]
        apart = [path for path in paths if path not in owners]
        if whole and (field.constant or len(whole) == len(touched)):
            max(whole, key=lambda one: len(one.paths)).places.append(place)
        elif field.constant and apart:
            static.append(FileSet((_only_file(field, apart),), [place]))
        else:
            _report_lack(next(p for one in touched for p in one.paths if p not in held), [field])
    used = owners.keys() | {one.paths[0] for one in static}
    return Holdings(varying, static, [path for path in contents if path not in used])


def require_other_variables(
    unused: list[str], contents: Contents, fields: list[Field], used: list[ScannedFile]
) -> None:
    """Report an unused file as lacking a field, unless it holds another variable of the archive.

    The files of another variable hold an array that the used files do not. That array is static,
    or covers some of the same period.
    """
    groups = [group for file in used for group in file.groups if group.rows]
    axes = [axis for group in groups if (axis := row_axis_of(group))]
    theirs = frozenset().union(*{contents[file.path] for file in used})
    wanted = {_array_name(field, theirs) for field in fields if not field.constant}
    wanted -= {axis.name for axis in axes}
    alike = defaultdict(list)
    for path in unused:
        alike[contents[path]].append(path)
    for names, paths in alike.items():
        own = sorted(names - theirs)[:_ARRAYS_TRIED]
        if names & wanted or not (axes and _lies_beside(paths, own, axes)):
            _report_lack(paths[0], fields)


def _lies_beside(paths: list[str], names: list[str], used_axes: list[Axis]) -> bool:
    """Return whether these arrays are static, or cover a part of the range of `used_axes`."""
    scale, _ = row_coordinates(used_axes[0])
    used = np.concatenate([v for s, v in map(row_coordinates, used_axes) if s == scale])
    starts_before = ends_after = False
    for path in paths:
        axes = [axis for axes in _axes_of(path, names) for axis in axes if axis.name]
        rows = [axis for axis in axes if axis.kind == "time" or axis.key == used_axes[0].key]
        known = [axis for axis in rows if axis.values is not None and len(axis.values)]
        if not known:
            return bool(axes) and not rows
        its_scale, values = row_coordinates(known[0])
        if len(paths) == len(values) == 1:  # Static fields often have one nominal time.
            return True
        starts_before |= values.min() <= used.max()
        ends_after |= values.max() >= used.min()
        if starts_before and ends_after:
            return its_scale == scale
    return False


def _axes_of(path: str, names: Iterable[str]) -> Iterator[tuple[Axis, ...]]:
    """Yield the axes of each of these arrays that can be read."""
    locator = Locator(reads_times=True)
    with closing(source_of(path)) as file:
        for name in names:
            with suppress(InputError, *file.errors):
                yield next(iter(locator.locate(file, Field(name)).values())).axes


def _array_name(field: Field, names: Mapping[str, object] | frozenset[str]) -> str:
    """Return the name of the field's array, without any slice."""
    path = field.path.strip("/")
    parts = None if path in names else split_index(path)
    return parts[0] if parts else path


def _require_special(field: Field, files_with: Mapping[str, object]) -> None:
    """Refuse a field that no file lists, unless it is a pattern, a member or in a named file."""
    name = _array_name(field, files_with)
    if "*" not in name and ":" not in name:
        raise InputError(
            f"None of the files has a field {name!r}. {near_choices(name, sorted(files_with))}"
        )


def _only_file(field: Field, paths: list[str]) -> str:
    if len(paths) > 1:
        raise InputError(
            f"The constant {field.path!r} lies in several files: {listing(paths, 3)}. Leave out "
            f"all but one, or name that one, as in '{paths[0]}::{field.path}'."
        )
    return paths[0]


def _report_lack(path: str, fields: list[Field]) -> NoReturn:
    """Raise the error of a scan, which names the missing field and offers similar ones."""
    scan_files([path], fields)
    raise InputError(f"{path} does not hold its fields as the other files do. Leave it out.")
