"""Lists all fields of an HDF5 file, with one pattern for each series of groups."""

import re
from collections import Counter
from collections.abc import Iterator

import h5py
import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.conventions import text_in
from hpctrain.data.sources.dataset_info import DatasetInfo, is_auxiliary_name, type_name
from hpctrain.data.sources.hdf5.dimensions import TRAJECTORY_MARKS
from hpctrain.data.sources.hdf5.files import MAX_DEPTH, holds_values
from hpctrain.data.sources.hdf5.pandas_tables import columns_of, is_pandas_table
from hpctrain.data.sources.hdf5.sparse import sparse_axis, sparse_shape
from hpctrain.data.sources.hdf5.storage import constant_record
from hpctrain.data.sources.source import natural_key

# Fewer groups than this with unrelated names are more likely topics than samples.
_MANY_GROUPS = 8
_MOST_COLUMNS = 40
_FILTER_NAMES = {1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "nbit", 6: "scaleoffset"}
_FILTER_NAMES |= {307: "bzip2", 32001: "blosc", 32004: "lz4", 32015: "zstd"}


def contents_of(root: h5py.Group) -> Iterator[tuple[str, DatasetInfo | None]]:
    """Yield the path and the description of each field, or None for a broken link."""
    return (one for one in _datasets(root, "", ()) if one[0] != TRAJECTORY_MARKS)


def top_arrays_of(root: h5py.Group) -> Iterator[tuple[str, np.dtype]]:
    """Yield the name and type of each dataset with rows, or sparse matrix, that is in no group."""
    for name in sorted(root.keys() - {TRAJECTORY_MARKS}, key=natural_key):
        if isinstance(node := root.get(name), h5py.Dataset) and node.shape:
            yield name, node.dtype
        elif sparse_axis(node) is not None:
            yield name, np.dtype(float)


def _datasets(
    group: h5py.Group, prefix: str, above: tuple[h5py.Group, ...]
) -> Iterator[tuple[str, DatasetInfo | None]]:
    groups = {}
    for name in sorted(group, key=natural_key):
        try:
            node = group[name]
        except (KeyError, RuntimeError):
            yield prefix + name, None
            continue
        if isinstance(node, h5py.Dataset):
            if not _is_bare_dimension(node):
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


def _is_bare_dimension(dataset: h5py.Dataset) -> bool:
    """Return whether netCDF-4 made this dataset for a dimension that has no variable."""
    return dataset.is_scale and "not a netCDF variable" in text_in(dataset.attrs, "NAME")


def _table_fields(table: h5py.Group, path: str) -> Iterator[tuple[str, DatasetInfo]]:
    """Yield a pandas table's columns, or its blocks if the columns are many or nameless."""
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
    """Return each group's name, or a pattern if it is in a series. `groups` has their contents."""
    # The Well's t0_fields and t1_fields are no series.
    numbered = {name: re.sub(r"[0-9]+(?!_fields$)", "*", name) for name in groups}
    series = Counter(numbered.values())
    sharing = Counter(child for children in groups.values() for child in children)
    if len(series) > 1 and max(sharing.values(), default=0) >= max(_MANY_GROUPS, len(groups) / 2):
        return dict.fromkeys(groups, "*")
    return {name: pattern if series[pattern] > 1 else name for name, pattern in numbered.items()}


def _members(dataset: h5py.Dataset, path: str) -> Iterator[tuple[str, DatasetInfo]]:
    """Describe a dataset, or each member of a compound one."""
    creation = dataset.id.get_create_plist()
    filters = [creation.get_filter(i) for i in range(creation.get_nfilters())]
    names = [_FILTER_NAMES.get(f[0]) or f[3].decode(errors="replace") or str(f[0]) for f in filters]
    filtered = "virtual" if dataset.is_virtual else "+".join(names)
    is_from_matlab = "MATLAB_class" in dataset.attrs
    is_auxiliary = dataset.is_scale or is_auxiliary_name(path)
    shape = (0,) if dataset.shape is None else dataset.shape
    for member, inner_shape, dtype in _leaves(dataset.dtype, "", ()):
        info = DatasetInfo(
            shape + inner_shape,
            type_name(dtype),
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
