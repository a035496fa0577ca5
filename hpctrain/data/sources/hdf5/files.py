"""What an HDF5 file holds: a field's datasets, how they lie on disk, and if they can be read."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import h5py
import hdf5plugin  # noqa: F401  (importing it registers its filters)
import numpy as np
from h5py import h5d, h5f, h5p, h5s, h5t, h5z

from hpctrain.data.sources.source import Stars, Storage, natural_key
from hpctrain.errors import InputError, near_choices

# What h5py raises for a damaged file depends on the structure that is damaged.
HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError)

_UNLOCKED = h5p.create(h5p.FILE_ACCESS)
_UNLOCKED.set_file_locking(False, True)
# Each block is read once, so a larger chunk cache would only hold memory.
_UNLOCKED.set_cache(0, 521, 2**20, 0.75)

MAX_DEPTH = 64
_MOST_CHOICES = 2000
MAX_VIRTUAL_DEPTH = 16


def open_file(path: str) -> h5f.FileID:
    """The file closes with its last reference; h5py's `close` takes as long as opening."""
    try:
        try:
            return h5f.open(os.fsencode(path), h5f.ACC_RDONLY, _UNLOCKED)
        except OSError as error:
            if "locking" not in str(error) or "match" not in str(error):
                raise
            # The host program has this file open, and HDF5 wants the same flags from us.
            return h5f.open(os.fsencode(path), h5f.ACC_RDONLY)
    except OSError as error:
        raise InputError(_why_unopened(path, error)) from None


def root_of(file: h5f.FileID) -> h5py.Group:
    return h5py.Group(h5py.h5g.open(file, b"/"))


def open_dataset(file: h5f.FileID, path: str, access: h5p.PropDAID | None = None) -> h5d.DatasetID:
    return h5d.open(file, path.encode(errors="surrogateescape"), access)


def _why_unopened(path: str, error: OSError) -> str:
    reason = str(error)
    if "signature not found" in reason:
        return f"{path} is not an HDF5 file. `hpctrain pack` converts tables and arrays."
    if "truncated" in reason:
        return f"{path} is truncated: it ends before its data does. Copy or write it again."
    if "unable to lock" in reason:
        return f"{path} cannot be locked. Unset HDF5_USE_FILE_LOCKING or set it to FALSE."
    if error.errno:
        return f"Cannot open {path}: {os.strerror(error.errno)}."
    return f"Cannot open {path}: {reason}. It is damaged or still being written."


class Match(NamedTuple):
    """What a field's path leads to, and the rest of the path after a colon."""

    path: str
    member: str
    dataset: h5py.h5d.DatasetID | h5py.Group  # A group is one of openPMD's constant records.


def find(file: h5f.FileID, field: str) -> dict[Stars, Match]:
    """The field's datasets in natural order, keyed by what its stars matched."""
    try:
        return {(): Match(field, "", open_dataset(file, field))}
    except (KeyError, ValueError):
        root = root_of(file)
    colons = [match.start() for match in re.finditer(":", field)]
    for cut in [len(field), *reversed(colons)]:
        names = [name for name in field[:cut].split("/") if name]
        found = {
            stars: Match(path, field[cut + 1 :], node if isinstance(node, h5py.Group) else node.id)
            for stars, path, node in _walk(root, names, (), "")
            if holds_values(node)
        }
        if found:
            return found
    choices = near_choices(field.strip("/"), islice(datasets_in(root), _MOST_CHOICES))
    raise InputError(f"there is no field {field!r}. {choices or 'The file holds no datasets.'}")


def holds_values(node: h5py.HLObject) -> bool:
    """Whether this is a dataset, or a group that stands for one."""
    is_constant_record = isinstance(node, h5py.Group) and {"value", "shape"} <= set(node.attrs)
    return isinstance(node, h5py.Dataset) or is_constant_record


def datasets_in(group: h5py.Group, above: tuple[h5py.Group, ...] = ()) -> Iterator[str]:
    """Every path that leads to values or is a broken link."""
    for name in sorted(group, key=natural_key):
        node = group.get(name)
        if node is None or holds_values(node):
            yield name
        elif isinstance(node, h5py.Group) and node not in above and len(above) < MAX_DEPTH:
            yield from (f"{name}/{path}" for path in datasets_in(node, (*above, group)))


def _walk(
    node: h5py.HLObject, names: list[str], stars: Stars, path: str
) -> Iterator[tuple[Stars, str, h5py.HLObject]]:
    if not names:
        yield stars, path, node
    elif isinstance(node, h5py.Group):
        for name, matched in _children(node, names[0]):
            child = _follow(node, name)
            yield from _walk(child, names[1:], stars + matched, f"{path}/{name}".lstrip("/"))


def _children(group: h5py.Group, wanted: str) -> list[tuple[str, Stars]]:
    if group.id.links.exists(wanted.encode()):
        return [(wanted, ())]
    if "*" not in wanted:
        return []
    pattern = re.compile("(.*)".join(map(re.escape, re.split(r"\*+", wanted))), re.DOTALL)
    names = sorted(group, key=natural_key)
    return [(name, match.groups()) for name in names if (match := pattern.fullmatch(name))]


def _follow(group: h5py.Group, name: str) -> h5py.HLObject:
    try:
        return group[name]
    except (KeyError, RuntimeError) as error:
        link, path = group.get(name, getlink=True), f"{group.name.rstrip('/')}/{name}"
        if isinstance(link, h5py.HardLink):
            raise InputError(f"{path} is damaged ({error}). Copy or write it again.") from None
        target = link.path
        if isinstance(link, h5py.ExternalLink):
            target += f" in the file {link.filename}"
        raise InputError(f"{path} is a link to {target}, which is missing. Restore it.") from None


def describe_storage(
    dataset: h5d.DatasetID, path: str, shard: str, other_files: set[str], depth: int = 0
) -> Storage:
    """Adds to `other_files` each file but `shard` that holds some of the dataset's values."""
    shape = dataset.shape
    if shape is None:  # HDF5's null space
        shape = (0,)
    dtype, is_raw = _numpy_type(dataset.get_type().encode())
    home = os.fsdecode(h5f.get_name(dataset))
    if home != shard:
        other_files.add(home)
    if 0 in shape:
        return Storage(path, shape, dtype, is_raw)
    is_written = dataset.get_storage_size() > 0
    if is_written and (offset := dataset.get_offset()) is not None:
        return Storage(path, shape, dtype, is_raw, offset if is_raw and home == shard else None)
    creation = dataset.get_create_plist()
    layout = creation.get_layout()
    if layout == h5d.VIRTUAL:
        _check_sources(creation, shape, home, shard, other_files, depth)
    elif not is_written:
        raise InputError("was never written: it holds only fill values. Choose another field.")
    if layout != h5d.CHUNKED:
        return Storage(path, shape, dtype, is_raw)
    filters = [creation.get_filter(i) for i in range(creation.get_nfilters())]
    for code, _, _, name in filters:
        if not h5z.filter_avail(code):
            raise InputError(
                f"needs the HDF5 filter {name.decode(errors='replace')} ({code}), which h5py and "
                "hdf5plugin lack. Add its plugin to HDF5_PLUGIN_PATH, or rewrite the file with "
                "gzip in the program that made it."
            )
    codes = tuple(code for code, *_ in filters)
    return Storage(path, shape, dtype, is_raw, None, creation.get_chunk(), codes)


def constant_record(group: h5py.Group, path: str) -> Storage:
    """openPMD stores a column of equal values as a group with the value and a shape."""
    value = np.ravel(group.attrs["value"])[0]
    shape = tuple(int(length) for length in np.ravel(group.attrs["shape"]))
    return Storage(path, shape, np.asarray(value).dtype, is_raw=False, value=value)


@lru_cache(maxsize=256)
def _numpy_type(encoded: bytes) -> tuple[np.dtype, bool]:
    stored = h5t.decode(encoded)
    dtype = stored.dtype
    return dtype, not dtype.hasobject and stored == h5t.py_create(dtype, logical=True)


def _check_sources(
    creation: h5py.h5p.PropDCID,
    shape: tuple[int, ...],
    home: str,
    shard: str,
    other_files: set[str],
    depth: int,
) -> None:
    """HDF5 gives fill values, and no error, for whatever a virtual dataset cannot reach."""
    if depth == MAX_VIRTUAL_DEPTH:
        raise InputError(f"is virtual to a depth of over {depth}. Read its sources directly.")
    covered = np.zeros(shape[:1], bool)
    for i in range(creation.get_virtual_count()):
        name, path = creation.get_virtual_filename(i), creation.get_virtual_dsetname(i)
        region = creation.get_virtual_vspace(i)
        if "%b" in name + path:  # A numbered series: HDF5 ends the dataset where it ends.
            return
        source_file = _source_file(name.replace("%%", "%"), home)
        try:
            (found,) = find(open_file(source_file), path).values()
            source = describe_storage(found.dataset, path, shard, other_files, depth + 1)
            _check_extent(creation, i, source.shape)
        except InputError as error:
            raise InputError(f"is virtual, with a source in {source_file}: {error}") from None
        covered[_rows_of(region)] = True
    if not covered.all():
        raise InputError(
            f"is virtual, and row {np.argmin(covered)} has no source, so it would read as "
            "fill values. Map every row, or read the sources directly."
        )


def _source_file(name: str, home: str) -> str:
    """The places that HDF5 tries, in its order."""
    if name == ".":
        return home
    given, folder = Path(name), Path(home).parent
    relative = given.name if given.is_absolute() else given
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(folder))
    folders: list[str | Path] = [*filter(None, prefixes.split(":")), folder, Path.cwd()]
    places = [given] * given.is_absolute() + [Path(place, relative) for place in folders]
    for place in places:
        if place.exists():
            return str(place.absolute())
    raise InputError(f"is virtual, and its source file {name} is missing. Restore it.")


def _check_extent(creation: h5py.h5p.PropDCID, i: int, shape: tuple[int, ...]) -> None:
    region, source = creation.get_virtual_vspace(i), creation.get_virtual_srcspace(i)
    if _is_unlimited(region):
        return
    if source.get_select_type() == h5s.SEL_ALL:
        fits = np.prod(shape) == region.get_select_npoints()
    else:
        last = source.get_select_bounds()[1]
        fits = len(last) == len(shape) and np.less(last, shape).all()
    if not fits:
        raise InputError(f"its shape, {shape}, does not fit the mapping. Restore it.")


def _is_unlimited(region: h5s.SpaceID) -> bool:
    return _is_regular(region) and any(h5s.UNLIMITED in p for p in region.get_regular_hyperslab())


def _is_regular(region: h5s.SpaceID) -> bool:
    return region.get_select_type() == h5s.SEL_HYPERSLABS and region.is_regular_hyperslab()


def _rows_of(region: h5s.SpaceID) -> np.ndarray | EllipsisType:
    if region.get_select_type() == h5s.SEL_ALL or _is_unlimited(region):
        return ...
    if not _is_regular(region):
        first, last = region.get_select_bounds()
        return np.arange(first[0], last[0] + 1)
    start, stride, count, block = (axes[0] for axes in region.get_regular_hyperslab())
    return (start + stride * np.arange(count)[:, None] + np.arange(block)).ravel()
