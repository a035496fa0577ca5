"""Opening HDF5 files read-only and without locks, and finding a field's datasets in them."""

import os
import posixpath
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import h5py
import hdf5plugin  # noqa: F401  (importing it registers its filters)
from h5py import h5d, h5f, h5l, h5p

from hpctrain.base.errors import InputError, near_choices
from hpctrain.data.sources.hdf5.pandas_tables import is_pandas_table
from hpctrain.data.sources.hdf5.sparse import sparse_axis
from hpctrain.data.sources.source import Stars, natural_key

# What h5py raises for a damaged file depends on the structure that is damaged.
HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError)

_UNLOCKED = h5p.create(h5p.FILE_ACCESS)
_UNLOCKED.set_file_locking(False, True)
# Each block is read once, so a larger chunk cache would only hold memory.
_UNLOCKED.set_cache(0, 521, 2**20, 0.75)

MAX_DEPTH = 64
_MOST_CHOICES = 2000


def open_file(path: str) -> h5f.FileID:
    """Open a file, which closes with its last reference. h5py's `close` is as slow as opening."""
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
    """The dataset that a field's path leads to, and the rest of the path after a colon."""

    path: str
    member: str
    dataset: h5py.h5d.DatasetID | h5py.Group  # A group that `holds_values`.


def find(file: h5f.FileID, field: str) -> Iterator[tuple[Stars, Match]]:
    """Yield the field's datasets in natural order, one at a time, as each may hold a file open."""
    try:
        dataset = open_dataset(file, field)
    except (KeyError, ValueError):
        root = root_of(file)
    else:
        yield (), Match(field, "", dataset)
        return
    colons = [match.start() for match in re.finditer(":", field)]
    for cut in [len(field), *reversed(colons)]:
        names = [name for name in field[:cut].split("/") if name]
        is_found = False
        for stars, path, node in _walk(root, names, (), ""):
            if holds_values(node):
                is_found = True
                target = node if isinstance(node, h5py.Group) else node.id
                yield stars, Match(path, field[cut + 1 :], target)
        if is_found:
            return
    choices = near_choices(field.strip("/"), islice(datasets_in(root), _MOST_CHOICES))
    raise InputError(f"there is no field {field!r}. {choices or 'The file holds no datasets.'}")


def holds_values(node: h5py.HLObject) -> bool:
    """Whether this is a dataset, or a group that stands for an array or a table."""
    if not isinstance(node, h5py.Group):
        return isinstance(node, h5py.Dataset)
    return is_constant_record(node) or is_pandas_table(node) or sparse_axis(node) is not None


def is_constant_record(group: h5py.Group) -> bool:
    """Return whether this is openPMD's column of equal values: a group with a value and a shape."""
    return "value" in group.attrs and "shape" in group.attrs


def datasets_in(group: h5py.Group, above: tuple[h5py.Group, ...] = ()) -> Iterator[str]:
    """Yield every path that leads to values or is a broken link."""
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
    found = {name: match.groups() for name in names if (match := pattern.fullmatch(name))}
    return [(name, stars) for name, stars in found.items() if _alias_of(group, name) not in found]


def _alias_of(group: h5py.Group, name: str) -> str | None:
    """Return the neighbour that a link such as `latest` stands for, so it is not read twice."""
    links, encoded = group.id.links, name.encode(errors="surrogateescape")
    if links.get_info(encoded).type != h5l.TYPE_SOFT:
        return None
    target = posixpath.normpath(posixpath.join(group.name, os.fsdecode(links.get_val(encoded))))
    parent, other = posixpath.split(target)
    return other if parent == group.name and other != name else None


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
