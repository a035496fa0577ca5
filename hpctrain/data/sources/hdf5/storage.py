"""How a dataset lies on disk, and the checks that it can be read in full."""

import os
from functools import lru_cache
from pathlib import Path
from types import EllipsisType

import h5py
import numpy as np
from h5py import h5d, h5f, h5s, h5t, h5z

from hpctrain.data.sources.hdf5.files import find, open_file
from hpctrain.data.sources.source import Storage
from hpctrain.errors import InputError

MAX_VIRTUAL_DEPTH = 16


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
