"""How a dataset lies on disk, and the checks that it can be read in full."""

import os
from functools import lru_cache
from pathlib import Path

import h5py
import numpy as np
from h5py import h5d, h5f, h5p, h5s, h5t, h5z

from hpctrain.base.errors import InputError
from hpctrain.data.sources.hdf5.files import find, open_file
from hpctrain.data.sources.hdf5.virtual import VirtualMap, is_unlimited, most_open_files, pattern_of
from hpctrain.data.sources.storage import Storage, Unwritten

# The layout of a dataset for whose unwritten chunks HDF5 leaves the reader's memory as it is.
UNFILLED = "unfilled"

_MAX_VIRTUAL_DEPTH = 16


def describe_storage(
    dataset: h5d.DatasetID, path: str, shard: str, other_files: set[str]
) -> Storage:
    """Return a dataset's storage, and add to `other_files` any other file with its values."""
    lenders: set[str] = set()
    storage = _storage(dataset, path, shard, lenders, 0)
    if not lenders:
        return storage
    other_files |= {file for file in lenders if not isinstance(file, _Series)}
    folders = {Path(shard).parent.resolve(), Path(shard).resolve().parent}
    outside = (
        file
        for file in sorted(lenders)
        if isinstance(file, _Series) or folders.isdisjoint(Path(file).resolve().parents)
    )
    return storage._replace(outsider=next(outside, None))


class _Series(str):
    """The name of a numbered series of sources. Only HDF5 knows which files it stands for."""


def _storage(
    dataset: h5d.DatasetID, path: str, shard: str, other_files: set[str], depth: int
) -> Storage:
    shape = dataset.shape
    if shape is None:  # HDF5's null space
        shape = (0,)
    dtype, is_raw = _numpy_type(dataset.get_type().encode())
    home = os.fsdecode(h5f.get_name(dataset))
    is_borrowed = home != shard
    if is_borrowed:
        other_files.add(home)
    if 0 in shape:
        return Storage(path, shape, dtype, is_raw)
    is_written = dataset.get_storage_size() > 0
    if is_written and (offset := dataset.get_offset()) is not None:
        offset = offset if is_raw and not is_borrowed else None
        return Storage(path, shape, dtype, is_raw, offset, is_borrowed=is_borrowed)
    creation = dataset.get_create_plist()
    if creation.get_external_count():  # These are the raw bytes of a file of any kind.
        raise InputError(
            f"has external storage in {os.fsdecode(creation.get_external(0)[0])}, which is never "
            "read. If that file is data, write its values into the HDF5 file."
        )
    layout = creation.get_layout()
    if layout == h5d.VIRTUAL:
        sources = _check_sources(creation, shape, home, shard, other_files, depth)
        return Storage(path, shape, dtype, is_raw, is_borrowed=True, layout=sources)
    if not is_written:
        raise InputError("was never written: it holds only fill values. Choose another field.")
    if layout != h5d.CHUNKED:
        return Storage(path, shape, dtype, is_raw, is_borrowed=is_borrowed)
    filters = [creation.get_filter(i) for i in range(creation.get_nfilters())]
    for code, _, _, name in filters:
        if not h5z.filter_avail(code):
            raise InputError(
                f"needs the HDF5 filter {name.decode(errors='replace')} ({code}), which h5py and "
                "hdf5plugin lack. Add its plugin to HDF5_PLUGIN_PATH, or rewrite the file with "
                "gzip in the program that made it."
            )
    codes = tuple(code for code, *_ in filters)
    chunks = creation.get_chunk()
    is_filled = creation.get_fill_time() != h5d.FILL_TIME_NEVER and creation.fill_value_defined()
    return Storage(
        path,
        shape,
        dtype,
        is_raw,
        chunks=chunks,
        filters=codes,
        is_borrowed=is_borrowed,
        layout=None if is_filled else UNFILLED,
        unwritten=_unwritten(dataset, chunks, dtype, bool(is_filled)),
    )


def _unwritten(
    dataset: h5d.DatasetID, chunks: tuple[int, ...], dtype: np.dtype, is_filled: bool
) -> Unwritten | None:
    """Describe the unwritten end of a dataset, or return None if its last chunk was written."""
    last = tuple((n - 1) // side * side for n, side in zip(dataset.shape, chunks, strict=True))
    if dtype.hasobject or dataset.get_chunk_info_by_coord(last).byte_offset is not None:
        return None
    value = np.zeros(1, dtype)
    if is_filled and not dtype.shape:
        dataset.get_create_plist().get_fill_value(value)
    extent = np.array(dataset.shape)
    if hasattr(dataset, "chunk_iter"):  # which the oldest versions of HDF5 lack
        corner = np.zeros(len(chunks), np.int64)

        def visit(chunk: h5d.StoreInfo) -> None:
            np.maximum(corner, chunk.chunk_offset, out=corner)

        dataset.chunk_iter(visit)
        extent = np.minimum(extent, corner + chunks)
    return Unwritten(value.tobytes(), tuple(extent.tolist()))


def constant_record(group: h5py.Group, path: str) -> Storage:
    """Return the storage of the array that one of openPMD's groups stands for."""
    value = np.ravel(group.attrs["value"])[0]
    shape = tuple(int(length) for length in np.ravel(group.attrs["shape"]))
    return Storage(path, shape, np.asarray(value).dtype, is_raw=False, value=value)


@lru_cache(maxsize=256)
def _numpy_type(encoded: bytes) -> tuple[np.dtype, bool]:
    stored = h5t.decode(encoded)
    dtype = stored.dtype
    return dtype, not dtype.hasobject and stored == h5t.py_create(dtype, logical=True)


def _check_sources(
    creation: h5p.PropDCID,
    shape: tuple[int, ...],
    home: str,
    shard: str,
    other_files: set[str],
    depth: int,
) -> VirtualMap:
    """Check that a virtual dataset reaches all its sources, and return the map of them.

    HDF5 gives fill values, and no error, for whatever it cannot reach.
    """
    if depth == _MAX_VIRTUAL_DEPTH:
        raise InputError(f"is virtual to a depth of over {depth}. Read its sources directly.")
    covered = np.zeros(shape[:1], bool)
    regions = [creation.get_virtual_vspace(i) for i in range(creation.get_virtual_count())]
    files: list[int | None] = []
    for i, region in enumerate(regions):
        name, path = creation.get_virtual_filename(i), creation.get_virtual_dsetname(i)
        if "%b" in name + path:  # A numbered series: HDF5 ends the dataset where it ends.
            files.append(None)
            other_files.add(_Series(name))
            covered[...] = True
            continue
        source_file = _source_file(name.replace("%%", "%"), home)
        try:
            [(_, match)] = find(open_file(source_file), path)
            source = _storage(match.dataset, path, shard, other_files, depth + 1)
            _check_extent(creation, i, source.shape)
            files.append(1 + _files_behind(source))
        except InputError as error:
            raise InputError(f"is virtual, with a source in {source_file}: {error}") from None
        covered[... if is_unlimited(region) or not shape else _rows_of(region)] = True
    if not covered.all():
        raise InputError(
            f"is virtual, and row {np.argmin(covered)} has no source, so it would read as "
            "fill values. Map every row, or read the sources directly."
        )
    return VirtualMap(regions, files)


def _files_behind(source: Storage) -> int:
    """Count the files that a virtual source may open at once, and refuse too many."""
    if not isinstance(source.layout, VirtualMap):
        return 0
    files = source.layout.files_in(tuple(map(range, source.shape)))
    if files > most_open_files() // 2:
        raise InputError(
            f"it is virtual too, over {files:,} files, which is more than can be kept open. "
            "Raise `ulimit -n`, or read it directly."
        )
    return files


def _source_file(name: str, home: str) -> str:
    """Find a virtual dataset's source file in the places that HDF5 tries, in its order."""
    if name == ".":
        return home
    given, folder = Path(name), Path(home).parent
    relative = given.name if given.is_absolute() else given
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(folder))
    folders: list[str | Path] = [*filter(None, prefixes.split(":")), folder, Path.cwd()]
    places = [Path(place, relative) for place in folders]
    if given.is_absolute():
        places.insert(0, given)
    for place in places:
        if place.exists():
            return str(place.absolute())
    raise InputError(f"is virtual, and its source file {name} is missing. Restore it.")


def _check_extent(creation: h5p.PropDCID, i: int, shape: tuple[int, ...]) -> None:
    region, source = creation.get_virtual_vspace(i), creation.get_virtual_srcspace(i)
    if is_unlimited(region):
        return
    if source.get_select_type() == h5s.SEL_ALL:
        fits = np.prod(shape) == region.get_select_npoints()
    else:
        last = source.get_select_bounds()[1]
        fits = len(last) == len(shape) and np.less(last, shape).all()
    if not fits:
        raise InputError(f"its shape, {shape}, does not fit the mapping. Restore it.")


def _rows_of(region: h5s.SpaceID) -> np.ndarray:
    start, stride, count, block = pattern_of(region)[:, 0]
    return (start + stride * np.arange(count)[:, None] + np.arange(block)).ravel()
