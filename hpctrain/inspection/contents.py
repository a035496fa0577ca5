"""What files hold, for someone who does not know yet which fields to ask for."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import h5py
import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.hdf5.dimensions import TRAJECTORY_MARKS
from hpctrain.data.sources.hdf5.files import (
    HDF5_ERRORS,
    MAX_DEPTH,
    holds_values,
    root_of,
)
from hpctrain.data.sources.hdf5.pandas_tables import columns_of, is_pandas_table
from hpctrain.data.sources.hdf5.source import HDF5
from hpctrain.data.sources.hdf5.sparse import sparse_axis, sparse_shape
from hpctrain.data.sources.hdf5.storage import constant_record
from hpctrain.data.sources.paths import natural_key
from hpctrain.data.sources.scan import scan_files
from hpctrain.data.sources.source import Source

# Fewer groups than this with unrelated names are more likely topics than samples.
_MANY_GROUPS = 8
_MOST_COLUMNS = 40
# PyTables' indexes, netCDF's cell edges, and the coordinates of PDEBench and The Well.
_AUXILIARY = re.compile(
    r"(^|/)(_i_|grid/[txyz]$|[txyz]-coordinate$)|_(bnds|bounds)$|^(dimensions|boundary_conditions)/"
)
_FILTER_NAMES = {1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "nbit", 6: "scaleoffset"}
_FILTER_NAMES |= {307: "bzip2", 32001: "blosc", 32004: "lz4", 32015: "zstd"}


class DatasetInfo(NamedTuple):
    """One dataset, or one member of it."""

    shape: tuple[int, ...]
    type: str
    itemsize: int
    chunks: tuple[int, ...] | None = None
    filters: str = ""
    is_from_matlab: bool = False
    is_auxiliary: bool = False  # A coordinate or an index, and so not a sample.
    table: str = ""  # The pandas table of which it is one column.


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
    """The families among the files, and a message for each file that cannot be listed."""
    families: dict[frozenset[str], Family] = defaultdict(Family)
    failures = []
    for path in files:
        try:
            found = _arrays(path)
        except InputError as error:
            failures.append(str(error))
            continue
        except HDF5_ERRORS as error:
            failures.append(f"{path} is damaged ({error}). Copy or write it again.")
            continue
        family = families[frozenset(name for name, _ in found)]
        family.files.append(path)
        for name, info in found:
            entry = family.entries.setdefault(name, Entry(name))
            entry.datasets += [info] if info else []
    for family in families.values():
        for entry in family.entries.values():
            _try_reading(entry, family.files[0])
    return list(families.values()), failures


def _arrays(path: str) -> list[tuple[str, DatasetInfo | None]]:
    with closing(source_of(path)) as file:
        if isinstance(file, HDF5):
            return [
                one for one in _datasets(root_of(file.open()), "", ()) if one[0] != TRAJECTORY_MARKS
            ]
        return [(name, _named_array(file, name)) for name in sorted(file.paths(), key=natural_key)]


def _named_array(file: Source, name: str) -> DatasetInfo | None:
    try:
        found = file.find(name)[()]
    except InputError:
        return None
    storage, names = found.storage, [dimension.name for dimension in file.dimensions(found)]
    is_auxiliary = names == [name.rpartition("/")[2]] or bool(_AUXILIARY.search(name))
    dtype = storage.dtype
    return DatasetInfo(
        storage.shape, _type_name(dtype), dtype.itemsize, storage.chunks, is_auxiliary=is_auxiliary
    )


def _try_reading(entry: Entry, path: str) -> None:
    is_one_value = any(not info.shape for info in entry.datasets)
    try:
        (file,) = scan_files([path], [Field(entry.path)])
        entry.column = file.groups[0].columns[0]
    except InputError as error:
        if not is_one_value:
            entry.problem = str(error).removeprefix(f"In {path}, ")


def _datasets(
    group: h5py.Group, prefix: str, above: tuple[h5py.Group, ...]
) -> Iterator[tuple[str, DatasetInfo | None]]:
    """None stands for a broken link."""
    groups = {}
    for name in sorted(group, key=natural_key):
        try:
            node = group[name]
        except (KeyError, RuntimeError):
            yield prefix + name, None
            continue
        if isinstance(node, h5py.Dataset):
            yield from _members(node, prefix + name)
        elif is_pandas_table(node):
            yield from _table_fields(node, prefix + name)
        elif (axis := sparse_axis(node)) is not None:
            dtype, storage = node["data"].dtype, f"sparse by {'columns' if axis else 'rows'}"
            yield (
                prefix + name,
                DatasetInfo(sparse_shape(node), dtype.name, dtype.itemsize, filters=storage),
            )
        elif holds_values(node):
            record = constant_record(node, name)
            info = DatasetInfo(
                record.shape, record.dtype.name, 0, filters="one value", is_auxiliary=True
            )
            yield prefix + name, info
        elif isinstance(node, h5py.Group) and node not in (*above, group):
            groups[name] = list(node)
    if len(above) < MAX_DEPTH:
        for name, pattern in _patterns(groups).items():
            yield from _datasets(group[name], f"{prefix}{pattern}/", (*above, group))


def _table_fields(table: h5py.Group, path: str) -> Iterator[tuple[str, DatasetInfo]]:
    """A pandas table's columns. If they are many or nameless, its blocks of columns."""
    stored = (
        name for name in sorted(table, key=natural_key) if name.endswith(("_values", "table"))
    )
    datasets = (name for name in stored if isinstance(table[name], h5py.Dataset))
    blocks = dict(item for name in datasets for item in _members(table[name], f"{path}/{name}"))
    try:
        columns = columns_of(table)
    except InputError:
        columns = {}
    if not 0 < len(columns) <= _MOST_COLUMNS:
        yield from blocks.items()
        return
    for name, (block, _) in columns.items():
        info = blocks[block.path_in(path)]
        kind = "time" if block.is_time else "pickled" if block.is_pickled else info.type
        yield (
            f"{path}:{name}",
            info._replace(shape=info.shape[:1], type=kind, is_auxiliary=block.is_time, table=path),
        )


def _patterns(groups: dict[str, list[str]]) -> dict[str, str]:
    """Each group's name, or a pattern if it is one of a series. `groups` gives their contents."""
    # The Well's t0_fields and t1_fields are no series.
    numbered = {name: re.sub(r"[0-9]+(?!_fields$)", "*", name) for name in groups}
    series = Counter(numbered.values())
    sharing = Counter(child for children in groups.values() for child in children)
    if len(series) > 1 and max(sharing.values(), default=0) >= max(_MANY_GROUPS, len(groups) / 2):
        return dict.fromkeys(groups, "*")
    return {name: pattern if series[pattern] > 1 else name for name, pattern in numbered.items()}


def _members(dataset: h5py.Dataset, path: str) -> Iterator[tuple[str, DatasetInfo]]:
    creation = dataset.id.get_create_plist()
    filters = [creation.get_filter(i) for i in range(creation.get_nfilters())]
    names = [_FILTER_NAMES.get(f[0]) or f[3].decode(errors="replace") or str(f[0]) for f in filters]
    filtered = "virtual" if dataset.is_virtual else "+".join(names)
    is_from_matlab = "MATLAB_class" in dataset.attrs
    is_auxiliary = dataset.is_scale or bool(_AUXILIARY.search(path))
    shape = (0,) if dataset.shape is None else dataset.shape
    for member, inner_shape, dtype in _leaves(dataset.dtype, "", ()):
        info = DatasetInfo(
            shape + inner_shape,
            _type_name(dtype),
            dtype.itemsize,
            dataset.chunks,
            filtered,
            is_from_matlab,
            is_auxiliary,
        )
        yield f"{path}:{member[1:]}" if member else path, info


def _leaves(
    dtype: np.dtype, member: str, shape: tuple[int, ...]
) -> Iterator[tuple[str, tuple[int, ...], np.dtype]]:
    shape, dtype = shape + dtype.shape, dtype.base
    if dtype.names is None:
        yield member, shape, dtype
    for name in dtype.names or ():
        yield from _leaves(dtype[name], f"{member}.{name}", shape)


def _type_name(dtype: np.dtype) -> str:
    if h5py.check_string_dtype(dtype):
        return "text"
    if (inner := h5py.check_vlen_dtype(dtype)) is not None:
        return f"lists of {np.dtype(inner).name}"
    return dtype.name + (" big-endian" if dtype.byteorder == ">" else "")
