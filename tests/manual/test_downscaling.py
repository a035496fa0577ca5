"""The page on downscaling runs as printed, and its members are better than interpolation."""

import numpy as np
import pytest
import xarray as xr

from tests.manual.pages import run_page, shown
from tests.support import shared


def rms(values):
    return np.sqrt(np.mean(np.square(np.asarray(values))))


def test_one_epoch_gives_the_lines_and_fields_of_the_page(run_here, tmp_path):
    (tmp_path / "era5").symlink_to(shared("data/fields/era5"))
    changes = {"--epochs 4": "--epochs 1 --report false", "--members 8": "--members 2"}
    printed = run_here("downscaling.md", changes=changes).splitlines()
    assert set(shown("downscaling.md")) <= set(printed)
    fine = xr.load_dataset("fine.nc")
    assert fine.t2m_members.shape == (72, 2, 33, 49)
    assert rms(fine.t2m - fine.t2m_members.mean("realization")) < 1e-3 < rms(fine.t2m_deviation)


@pytest.mark.long
def test_the_flow_draws_fields_with_the_detail_that_interpolation_lacks(tmp_path):
    (tmp_path / "era5").symlink_to(shared("data/fields/era5"))
    printed = run_page("downscaling.md", tmp_path).splitlines()
    assert set(shown("downscaling.md")) <= set(printed)

    true = xr.load_dataset(tmp_path / "era5" / "t2m_2019-03-29.nc").t2m
    fine, smooth = xr.load_dataset(tmp_path / "fine.nc"), true[:, ::4, ::4].interp_like(true)
    xr.align(fine, true, join="exact")
    assert rms(fine.t2m - true) < 0.75 * rms(smooth - true)
    assert 0.1 < rms(fine.t2m_deviation) < 0.6
    ours, real, plain = (rms(one.diff("longitude")) for one in (fine.t2m_members, true, smooth))
    assert abs(ours - real) < 0.6 * abs(plain - real)
