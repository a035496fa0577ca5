"""Finding a field's datasets in a file, and explaining why there are none."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import h5py
from h5py import h5f

from hpctrain.data.sources.hdf5.files import open_dataset
from hpctrain.data.sources.paths import natural_key
from hpctrain.errors import InputError, near_choices

MAX_DEPTH = 64
_MOST_CHOICES = 2000


class Found(NamedTuple):
    path: str
    member: str
    dataset: h5py.h5d.DatasetID | h5py.Group  # A group is one of openPMD's constant records.


def find(file: h5f.FileID, field: str) -> dict[tuple[str, ...], Found]:
    """The field's datasets in natural order, keyed by what its stars matched."""
    try:
        return {(): Found(field, "", open_dataset(file, field))}
    except (KeyError, ValueError):
        root = h5py.Group(h5py.h5g.open(file, b"/"))
    colons = [match.start() for match in re.finditer(":", field)]
    for cut in [len(field), *reversed(colons)]:
        names = [name for name in field[:cut].split("/") if name]
        found = {
            stars: Found(path, field[cut + 1 :], node if isinstance(node, h5py.Group) else node.id)
            for stars, path, node in _walk(root, names, (), "")
            if holds_values(node)
        }
        if found:
            return found
    choices = near_choices(field.strip("/"), islice(datasets_in(root), _MOST_CHOICES))
    raise InputError(f"there is no field {field!r}. {choices or 'The file holds no datasets.'}")


def holds_values(node: h5py.HLObject) -> bool:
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
    node: h5py.HLObject, names: list[str], stars: tuple[str, ...], path: str
) -> Iterator[tuple[tuple[str, ...], str, h5py.HLObject]]:
    if not names:
        yield stars, path, node
    elif isinstance(node, h5py.Group):
        for name, matched in _children(node, names[0]):
            child = _follow(node, name)
            yield from _walk(child, names[1:], stars + matched, f"{path}/{name}".lstrip("/"))


def _children(group: h5py.Group, wanted: str) -> list[tuple[str, tuple[str, ...]]]:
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
