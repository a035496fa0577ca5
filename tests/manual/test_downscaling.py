"""The page on downscaling runs as printed, and its members are better than interpolation."""

import numpy as np
import pytest
import xarray as xr

from tests.manual.test_docs import blocks, run_page
from tests.support import ROOT, shared


def rms(values):
    return np.sqrt(np.mean(np.square(np.asarray(values))))


@pytest.mark.long
def test_the_flow_draws_fields_with_the_detail_that_interpolation_lacks(tmp_path):
    (tmp_path / "era5").symlink_to(shared("data/fields/era5"))
    printed = run_page("downscaling.md", tmp_path).splitlines()
    (shown,) = blocks(ROOT / "docs" / "downscaling.md", "console")
    assert set(shown.splitlines()) - {"..."} <= set(printed)

    true = xr.load_dataset(tmp_path / "era5" / "t2m_2019-03-29.nc").t2m
    fine, smooth = xr.load_dataset(tmp_path / "fine.nc"), true[:, ::4, ::4].interp_like(true)
    xr.align(fine, true, join="exact")
    assert rms(fine.t2m - true) < 0.75 * rms(smooth - true)
    assert 0.1 < rms(fine.t2m_deviation) < 0.6
    ours, real, plain = (rms(one.diff("longitude")) for one in (fine.t2m_members, true, smooth))
    assert abs(ours - real) < 0.6 * abs(plain - real)
