"""Archives of many netCDF files and many fields: opening them, reading them, and a forecast."""

import shutil
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import xarray as xr

from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from tests.benchmarks.measure import Ratio, interleave, seconds
from tests.training import fit_here, flags

FILES, FIELDS, STEPS, GRID = 1000, 10, 4, (16, 32)
# What xarray's manual advises for files that are known to share their other coordinates.
UNCHECKED = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}


def names_of(count):
    return [f"v{number}" for number in range(count)]


def write(folder, names, count):
    """Write consecutive files as copies of the first, since only their times need to differ."""
    values = np.random.default_rng(0).standard_normal((STEPS, *GRID), "f4")
    axes = {
        "time": ("time", np.arange(STEPS), {"units": "hours since 2000-01-01"}),
        "lat": ("lat", np.linspace(-60, 60, GRID[0]), {"units": "degrees_north"}),
        "lon": ("lon", np.linspace(0, 310, GRID[1]), {"units": "degrees_east"}),
    }
    folder.mkdir(exist_ok=True)
    files = [folder / f"{names[0]}_{number:04}.nc" for number in range(count)]
    data = xr.Dataset({name: (tuple(axes), values, {"units": "K"}) for name in names}, axes)
    data.to_netcdf(files[0], engine="netcdf4")
    for number, path in enumerate(files[1:], 1):
        with h5py.File(shutil.copyfile(files[0], path), "r+") as file:
            file["time"][:] = number * STEPS + np.arange(STEPS)
    return files


def write_apart(folder, names, count):
    return [path for name in names for path in write(folder, [name], count)]


def opened(files, names):
    return ShardedDataset(files, [Field(name, steps=range(2)) for name in names], series=True)


def read(files, names):
    data = opened(files, names)
    assert sum(len(batch.index) for batch in data.batches(16)) == len(data)


def opening(name, files, **combining):
    names = names_of(FIELDS)

    def with_xarray():
        xr.open_mfdataset(files, engine="netcdf4", **UNCHECKED, **combining).close()

    ours, theirs = seconds(partial(opened, files, names)), seconds(with_xarray)
    return Ratio(f"Opening {name}, against open_mfdataset", [ours], [theirs], "s", at_most=1)


def growth(name, large, small, repeats=3):
    times = interleave(
        {"large": partial(seconds, large), "small": partial(seconds, small)}, repeats
    )
    return Ratio(name, times["large"], times["small"], "s", at_most=12)


def forecaster(folder, files, names):
    """Return a function that writes a forecast of these fields as netCDF."""
    run = folder / f"run{len(names)}"
    fit_here(
        train=files,
        inputs=names,
        targets=names,
        window=[1, 1],
        series=True,
        grid_axes=[0, 1],
        epochs=0,
        threads=1,
        out=run,
    )

    def forecast():
        assert main(["predict", *flags(run=run, data=files, rollout=4, out=run / "out.nc")]) == 0

    return forecast


def run(folder: Path) -> list[Ratio]:
    few, many = names_of(FIELDS), names_of(10 * FIELDS)
    together = write(folder / "together", few, FILES)
    apart = write_apart(folder / "apart", few, FILES // FIELDS)
    wide, wide_apart = write(folder / "wide", many, 4), write_apart(folder / "wide apart", many, 2)
    xr.open_mfdataset(together[:2], **UNCHECKED).close()  # Neither side is timed for its imports.
    read(together[:2], few)
    return [
        opening(
            f"{FILES:,} files of {FIELDS} variables",
            together,
            combine="nested",
            concat_dim="time",
            join="override",
        ),
        opening(f"{FILES:,} files of one variable each", apart),
        growth(
            "Reading 10 times the files",
            partial(read, together[: FILES // 10], few),
            partial(read, together[: FILES // 100], few),
        ),
        growth(
            "Reading 10 times the fields",
            partial(read, wide, many),
            partial(read, together[:4], few),
        ),
        growth(
            "Reading 10 times the fields, in files of their own",
            partial(read, wide_apart, many),
            partial(read, wide_apart[: 2 * FIELDS], few),
        ),
        growth(
            "Writing a forecast of 10 times the fields",
            forecaster(folder, wide, many),
            forecaster(folder, together[:4], few),
        ),
    ]
