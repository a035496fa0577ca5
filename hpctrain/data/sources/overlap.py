"""Finds out whether two fields take some of the same stored values, whatever they are called."""

from contextlib import closing
from pathlib import Path

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.indexing import View, sliced
from hpctrain.data.sources.locating import Located, Locator
from hpctrain.data.sources.source import Found, Source
from hpctrain.data.sources.storage import Storage


def shares_values(path: str, field: Field, other: Field, after: int) -> bool:
    """Return whether `field` takes a value of a file that `other` has after its first few rows.

    A field that the file lacks shares nothing.
    """
    with closing(source_of(path)) as file:
        ours, theirs = _arrays(file, field), _arrays(file, other)
        for stars, two in theirs.items():
            one = ours.get(stars) or next(iter(ours.values()), None)
            if one is None or not _is_same_array(path, one, two):
                continue
            later = _later_rows(two.found.storage, other, after)
            pairs = zip(_places(one.found.storage), _places(later), strict=True)
            if _share_a_member(one.found, two.found) and all(np.isin(*p).any() for p in pairs):
                return True
    return False


def _arrays(file: Source, field: Field) -> dict[tuple[str, ...], Located]:
    try:
        return Locator(False).locate(file, field)
    except InputError:
        return {}


def _is_same_array(path: str, one: Located, two: Located) -> bool:
    files = [located.home[1] if located.home else path for located in (one, two)]
    first, second = (_whole(located.found.storage) for located in (one, two))
    if first.shape != second.shape or not Path(files[0]).samefile(files[1]):
        return False
    with closing(source_of(files[0])) as file:
        return file.are_one_array(first.path, second.path)


def _share_a_member(one: Found, two: Found) -> bool:
    """Return whether two fields of one array take the same member or column of it."""
    return one.member == two.member and (None in (one.pick, two.pick) or one.pick == two.pick)


def _whole(storage: Storage) -> Storage:
    return _whole(storage.layout.whole) if isinstance(storage.layout, View) else storage


def _places(storage: Storage) -> list[np.ndarray]:
    """Return the places that a slice takes along each axis of the whole array."""
    places = [np.arange(length) for length in storage.shape]
    while isinstance(view := storage.layout, View):
        kept = iter(places)
        places = [
            np.array([side]) if isinstance(side, int) else np.array(side, int)[next(kept)]
            for side in view.places
        ]
        storage = view.whole
    return places


def _later_rows(storage: Storage, field: Field, after: int) -> Storage:
    axes = list(range(len(storage.shape)))
    if field.trajectory_axis is not None and -len(axes) <= field.trajectory_axis < len(axes):
        del axes[field.trajectory_axis]
    items = [slice(None)] * len(storage.shape)
    if -len(axes) <= field.row_axis < len(axes):
        items[axes[field.row_axis]] = slice(after, None)
    return sliced(storage, items)
