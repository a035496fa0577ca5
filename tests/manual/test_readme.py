"""The README's three jobs, for one epoch each."""

from pathlib import Path

import h5py
import numpy as np
import xarray as xr

from tests.support import ROOT, shared, write_h5
from tests.training import summary


def test_the_three_jobs(run_here):
    Path("era5").symlink_to(shared("data/fields/era5"))
    for name in ("input.data", "input.nn"):
        Path(name).symlink_to(shared(f"data/atoms/carbon_chain/{name}"))
    table = np.loadtxt("docs/examples/power-plant/data.csv", delimiter=",", skiprows=1)[:200]
    write_h5(Path("new.h5"), x=table[:, :4])
    short = {"hpctrain fit": "hpctrain fit --epochs 1 --report false"}
    short["--rollout 24"] = "--rollout 24 --stride 100"
    run_here(ROOT / "README.md", "# A table", short)

    with h5py.File("prediction.h5") as file:
        assert np.square(file["prediction"][:, 0] - table[:, 4]).mean() < 0.1 * table[:, 4].var()
    with xr.open_dataset("forecast.nc") as forecast:
        assert forecast.t2m.shape[1:] == (24, 33, 49)
        assert 270 < forecast.t2m[:, 0].mean() < 290  # kelvin
    assert summary("potential")["valid_r2/forces"] > 0.5
    exported = {path.name for path in Path("for-lammps").iterdir()}
    assert {"input.nn", "scaling.data", "weights.001.data", "weights.006.data"} <= exported
