"""Small fields over time, written by xarray, which also gives the expected values."""

import warnings
from itertools import pairwise

import numpy as np
import xarray as xr

FORMATS = {
    ".nc": lambda data, path, encoding: data.to_netcdf(path, encoding=encoding),
    ".cdf": lambda data, path, encoding: data.to_netcdf(path, engine="scipy", encoding=encoding),
    ".zarr": lambda data, path, encoding: data.to_zarr(path, zarr_format=3, encoding=encoding),
    ".zarr2": lambda data, path, encoding: data.to_zarr(path, zarr_format=2, encoding=encoding),
}


def weather(steps=30, height=6, width=8, seed=0, start="2020-01-01", freq="6h", **calendar):
    """A scalar, a field on two levels, a forcing, a number for each step, and static maps."""
    random = np.random.default_rng(seed)

    def drifting(*shape):
        return random.normal(size=(steps, *shape)).cumsum(0)

    grid, latitude = ("lat", "lon"), np.linspace(60, 10, height)
    return xr.Dataset(
        {
            "t": (("time", *grid), 280 + drifting(height, width), {"units": "K"}),
            "z": (("time", "level", *grid), drifting(2, height, width) * [[[1]], [[50]]]),
            "sun": (("time", *grid), 100 * random.random((steps, height, width))),
            "hour": ("time", random.random(steps)),
            "terrain": (grid, np.random.default_rng(99).uniform(0, 2000, (height, width))),
            "area": ("lat", np.cos(np.radians(latitude))),
        },
        {
            "time": xr.date_range(start, periods=steps, freq=freq, **calendar),
            "level": ("level", [850.0, 500.0], {"positive": "down"}),
            "lat": ("lat", latitude, {"units": "degrees_north"}),
            "lon": ("lon", np.arange(width) * 2.5, {"units": "degrees_east"}),
        },
    )


def save(data, path, encoding=None):
    """In the format that the name ends in. Each file counts time from its own first date."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        FORMATS[path.suffix](data, path, encoding)
    return path


def save_pieces(data, folder, cuts, ending=".nc", encoding=None):
    """Under names that sort against their times."""
    edges = [0, *cuts, data.sizes["time"]]
    for number, (start, stop) in enumerate(pairwise(edges)):
        save(data.isel(time=slice(start, stop)), folder / f"part{99 - number}{ending}", encoding)
    return folder


def windows(values, starts, steps):
    return np.asarray(values)[np.array(starts)[:, None] + np.array(steps)]


def everything(data, **options):
    """All rows of an epoch as one batch, with their numbers under `index`."""
    batches = list(data.batches(options.pop("size", 7), **{"shuffle": False} | options))
    found = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    return found | {"index": np.concatenate([batch.index for batch in batches])}
