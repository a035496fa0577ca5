"""Shuffled epochs of windows over compressed fields that are four times the budget."""

import warnings
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import h5py
import numpy as np
import psutil
import xarray as xr
from torch.utils.data import DataLoader, Dataset

from hpctrain.base.collectives import Alone
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.forecasting import croppable, cropped, frame_shape_of
from hpctrain.data.grids import Crop, Grid
from tests.benchmarks.measure import Ratio, interleave, seconds
from tests.benchmarks.reading import copies
from tests.support import ROOT, python, write_h5
from tests.training import fit_here, flags

BUDGET, BATCH = "64MiB", 16
FILES, STEPS, SIDE = 4, 1024, 128
WINDOW = {"x": Field("u", steps=range(4)), "y": Field("u", steps=range(4, 5))}

PEAK = """
import re
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""
EPOCH = f"""
import sys
from hpctrain.data import Field, ShardedDataset
fields = {{"x": Field("u", steps=range(4)), "y": Field("u", steps=range(4, 5))}}
for batch in ShardedDataset(sys.argv[1], fields, memory_budget="{BUDGET}").batches({BATCH}):
    pass
{PEAK}"""
COMMAND = f"import sys\nfrom hpctrain.cli.main import main\nassert main(sys.argv[1:]) == 0\n{PEAK}"


def smooth_fields(steps, side):
    """Rounded, as models often write them, so that they compress."""
    noise = np.random.default_rng(0).standard_normal((steps, side, side), "f4")
    return (280 + noise.cumsum(1).cumsum(2) / side).round(2)


class OneReadPerWindow(Dataset):
    """Each worker opens the files for itself."""

    def __init__(self, files, open_field):
        self.files, self.open_field, self.fields = files, open_field, None

    def __len__(self):
        return len(self.files) * (STEPS - 4)

    def __getitem__(self, row):
        self.fields = self.fields or list(map(self.open_field, self.files))
        file, step = divmod(row, STEPS - 4)
        window = np.asarray(self.fields[file][step : step + 5])
        return window[:4], window[4:]


def in_hdf5(path):
    return h5py.File(path)["u"]


def in_zarr(path):
    return xr.open_zarr(path, chunks=None, consolidated=False).u.variable


def loader_rate(files, open_field, workers, batches=40):
    """A part of an epoch, once the workers have started and their queues have been emptied."""
    loader = iter(DataLoader(OneReadPerWindow(files, open_field), BATCH, True, num_workers=workers))
    list(islice(loader, 2 + 2 * workers))
    return batches * BATCH / seconds(lambda: sum(map(len, islice(loader, batches))))


def our_rate(files, readers):
    data = ShardedDataset(files, WINDOW, memory_budget=BUDGET)
    assert data.streams
    return len(data) / seconds(lambda: sum(map(len, data.batches(BATCH, readers=readers))))


def mebibytes_read(data):
    before = psutil.Process().io_counters().read_chars
    sum(map(len, data.batches(BATCH)))
    return [(psutil.Process().io_counters().read_chars - before) / 2**20]


def write(folder, values, chunks):
    options = {"chunks": chunks, "compression": "gzip", "shuffle": True}
    return copies(write_h5(folder.with_suffix(".h5"), options, u=values), folder, FILES)


def speed(folder, values, files):
    stores = [folder / f"{number}.zarr" for number in range(FILES)]
    for store in stores:
        with warnings.catch_warnings(action="ignore"):
            data = xr.Dataset({"u": (("time", "y", "x"), values)})
            data.to_zarr(store, encoding={"u": {"chunks": (1, SIDE, SIDE)}})
    ways = {"h5py": (files, in_hdf5), "xarray": (stores, in_zarr)}
    contenders = {
        (n, w): partial(loader_rate, *way, w) for n, way in ways.items() for w in (0, 1, 2)
    }
    contenders |= {
        (n, r): partial(our_rate, f, r)
        for n, f in (("HDF5", files), ("Zarr", stores))
        for r in (0, 2)
    }
    rates = interleave(contenders, 3)
    for name, figures in rates.items():
        print(f"  {name}: {median(figures):,.0f} windows/s")

    def best(*names):
        return max((figures for key, figures in rates.items() if key[0] in names), key=median)

    peer = best("h5py", "xarray")
    return [
        Ratio("Windows against the faster DataLoader", best("HDF5"), peer, "rows/s", at_least=4),
        Ratio("The same without reader threads", rates["HDF5", 0], peer, "rows/s"),
        Ratio(
            "Windows from Zarr against xarray", best("Zarr"), best("xarray"), "rows/s", at_least=3.5
        ),
    ]


def crops(folder):
    files = write(folder / "tiled", smooth_fields(STEPS // 4, 2 * SIDE), (1, 32, 32))
    ratios = []
    for name, steps, target in [
        ("Rows", None, 1 / 3),
        ("Windows of 1 + 1", range(2), 1 / 3),
        ("Windows of 4 + 1", range(5), 1 / 3),
    ]:
        whole = ShardedDataset(files, Field("u", steps=steps), memory_budget=BUDGET)
        crop = Crop(Grid.of({"u": frame_shape_of(whole, "u")}, [0, 1], ["u"]), (SIDE // 2,) * 2)
        read = mebibytes_read(cropped(croppable(whole, Alone()), crop)), mebibytes_read(whole)
        ratios.append(
            Ratio(f"{name}: bytes of crops against whole fields", *read, "MiB", at_most=target)
        )
    return ratios


def peaks(folder, files):
    def peak(*words):
        return [float(python("-c", *words, timeout=600).stdout.split()[-1])]

    longer = copies(files[0], folder / "longer", 10 * FILES)[0].parent
    values = smooth_fields(220, SIDE)
    few = write_h5(folder / "few.h5", u=values, sun=values[::-1])
    fit_here(
        train=few,
        inputs=["u", "sun"],
        targets="u",
        window=[4, 1],
        grid_axes=[0, 1],
        residual=True,
        epochs=0,
        out=folder / "run",
        model=f"{ROOT}/docs/examples/forecaster.py:net",
        model_args="channels_in=8",
        batch_size=4,
        memory_budget="8MiB",
    )
    predict = ["predict", *flags(run=folder / "run", data=few, stride=2, out=folder / "out.nc")]
    rollouts = [peak(COMMAND, *predict, "--rollout", count) for count in (200, 20)]
    epochs = peak(EPOCH, longer), peak(EPOCH, files[0].parent)
    return [
        Ratio("Peak memory at 10 times the steps", *epochs, "MiB", at_most=1.1),
        Ratio("Peak memory of a rollout 10 times as long", *rollouts, "MiB", at_most=1.1),
    ]


def run(folder: Path) -> list[Ratio]:
    values, ratios = smooth_fields(STEPS, SIDE), []
    for steps in (8, 1):
        files = write(folder / f"chunks{steps}", values, (steps, SIDE, SIDE))
        read = mebibytes_read(ShardedDataset(files, WINDOW, memory_budget=BUDGET))
        stored = [sum(path.stat().st_size for path in files) / 2**20]
        name = f"Bytes read against those stored, {steps} step(s) a chunk"
        ratios.append(Ratio(name, read, stored, "MiB", at_most=1.3))
    return [*speed(folder, values, files), *ratios, *crops(folder), *peaks(folder, files)]
