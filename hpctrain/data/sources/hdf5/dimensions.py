"""What HDF5 files say of a dataset's axes, in the ways of netCDF, The Well, PDEBench and `pack`."""

import posixpath
from collections.abc import Sequence

import h5py
import numpy as np
from h5py import h5a, h5d, h5ds, h5f, h5g, h5i

from hpctrain.data.sources.conventions import numbers_in, text_in, texts_of
from hpctrain.data.sources.hdf5.attributes import read_attribute
from hpctrain.data.sources.hdf5.files import open_dataset, root_of
from hpctrain.data.sources.source import Dimension, Kind

# In a shard of `pack`: pairs of a row and its time. Times count the rows, and skip one where a new
# trajectory starts.
TRAJECTORY_MARKS = "trajectory_marks"

_NO_COORDINATE = "This is a netCDF dimension but not a netCDF variable"


Scales = dict[int, Dimension]  # The dimension scales that were met in a file, by their addresses.


def dimensions_of(file: h5f.FileID, path: str, scales: Scales) -> tuple[Dimension, ...]:
    """Describe the dataset's axes by the first convention that fits, or return none."""
    try:
        identifier = open_dataset(file, path)
    except (KeyError, ValueError):  # a group that stands for an array
        return ()
    if not (rank := identifier.rank):
        return ()
    # A dataset behind an external link has the addresses of another file.
    is_own = identifier.fileno == file.fileno
    if len(found := _of_netcdf(identifier, rank, scales if is_own else {})) == rank:
        return tuple(found)
    root, dataset = root_of(file), h5py.Dataset(identifier)
    for convention in (_of_the_well, _of_pdebench, _of_pack):
        if len(found := convention(root, dataset)) == dataset.ndim:
            return tuple(found)
    return ()


def _of_netcdf(dataset: h5d.DatasetID, rank: int, scales: Scales) -> Sequence[Dimension]:
    def of_scale(identifier: h5d.DatasetID) -> Dimension:
        if (address := h5g.get_objinfo(identifier).objno[0]) not in scales:
            has_name = h5a.exists(identifier, b"NAME")
            named = {"NAME": read_attribute(identifier, "NAME")} if has_name else {}
            is_bare = text_in(named, "NAME").startswith(_NO_COORDINATE)
            path = (h5i.get_name(identifier) or b"").decode(errors="surrogateescape").strip("/")
            scales[address] = Dimension(posixpath.basename(path), None, "" if is_bare else path)
        return scales[address]

    if h5ds.is_scale(dataset):
        return [of_scale(dataset)]
    if not h5a.exists(dataset, b"DIMENSION_LIST"):
        return ()
    firsts = [
        h5ds.iterate(dataset, number, lambda scale: scale)
        if h5ds.get_num_scales(dataset, number)
        else None
        for number in range(rank)
    ]
    return [
        Dimension(h5py.Dataset(dataset).dims[number].label) if first is None else of_scale(first)
        for number, first in enumerate(firsts)
    ]


def _of_the_well(root: h5py.Group, dataset: h5py.Dataset) -> Sequence[Dimension]:
    """Read The Well's axes: trajectory, time and space where the field varies, then components."""
    flags = {name: dataset.attrs.get(f"{name}_varying") for name in ("sample", "time", "dim")}
    if flags["sample"] is None or not isinstance(group := root.get("dimensions"), h5py.Group):
        return ()
    space = texts_of(group.attrs.get("spatial_dims", ()))
    if dataset.parent == group and (name := posixpath.basename(dataset.name)) in space:
        space, flags["dim"] = (name,), True
    axes: list[tuple[str, Kind]] = []
    if flags["sample"]:
        axes.append(("trajectory", "trajectory"))
    if flags["time"]:
        axes.append(("time", "time"))
    if flags["dim"] is not None:
        axes += [(name, "space") for name in space]
    found = [
        Dimension(name, kind, f"dimensions/{name}" if name in group else "") for name, kind in axes
    ]
    return found + [Dimension()] * (dataset.ndim - len(found))


def _of_pdebench(_: h5py.Group, dataset: h5py.Dataset) -> Sequence[Dimension]:
    """Read PDEBench's axes.

    Each trajectory is a group with `grid/t`, or all lie along an axis beside `t-coordinate`.
    """
    group = dataset.parent
    for pattern, leading in (("grid/{}", []), ("{}-coordinate", [Dimension("trajectory")])):
        if pattern.format("t") not in group:
            continue
        nodes = {name: group.get(pattern.format(name)) for name in "txyz"}
        known = {n: c for n, c in nodes.items() if isinstance(c, h5py.Dataset) and c.ndim == 1}
        if "t" not in known:
            continue
        sides, (times, *space) = dataset.shape[len(leading) :], map(len, known.values())
        # Some of its files list one more time than they hold.
        if space and list(sides[1 : len(known)]) == space and times - sides[0] in (0, 1):
            found = leading + [Dimension(n, coordinate=c.name.strip("/")) for n, c in known.items()]
            return found + [Dimension()] * (dataset.ndim - len(found))
    return ()


def _of_pack(root: h5py.Group, dataset: h5py.Dataset) -> Sequence[Dimension]:
    marks = root.attrs.get(TRAJECTORY_MARKS, root.get(TRAJECTORY_MARKS))
    if marks is None:
        return ()
    rows, times = numbers_in({"": marks}, "").reshape(-1, 2).T
    shifts = np.repeat(times - rows, np.diff(rows, append=len(dataset)))
    first = Dimension(kind="", packed_times=np.arange(len(dataset)) + shifts)
    return [first] + [Dimension()] * (dataset.ndim - 1)
