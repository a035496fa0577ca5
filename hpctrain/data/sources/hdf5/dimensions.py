"""What HDF5 files say of a dataset's axes, in the ways of netCDF, The Well, PDEBench and `pack`."""

import posixpath
from collections.abc import Sequence

import h5py
import numpy as np

from hpctrain.data.sources.conventions import numbers_in, text_in, texts_of
from hpctrain.data.sources.source import Dimension, Kind

# In a shard of `pack`: pairs of a row and its time. Times count the rows, and skip one where a new
# trajectory starts.
TRAJECTORY_MARKS = "trajectory_marks"

_NO_COORDINATE = "This is a netCDF dimension but not a netCDF variable"


def dimensions_of(root: h5py.Group, path: str) -> tuple[Dimension, ...]:
    """Describe the dataset's axes by the first convention that fits, or return none."""
    dataset = root.get(path)
    if not (isinstance(dataset, h5py.Dataset) and dataset.shape):
        return ()
    for convention in (_of_netcdf, _of_the_well, _of_pdebench, _of_pack):
        if len(found := convention(root, dataset)) == dataset.ndim:
            return tuple(found)
    return ()


def _of_netcdf(_: h5py.Group, dataset: h5py.Dataset) -> Sequence[Dimension]:
    def of_scale(scale: h5py.Dataset) -> Dimension:
        is_bare = text_in(scale.attrs, "NAME").startswith(_NO_COORDINATE)
        path = (scale.name or "").strip("/")
        return Dimension(posixpath.basename(path), coordinate="" if is_bare else path)

    if dataset.is_scale:
        return [of_scale(dataset)]
    if "DIMENSION_LIST" not in dataset.attrs:
        return ()
    return [of_scale(axis[0]) if len(axis) else Dimension(axis.label) for axis in dataset.dims]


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
