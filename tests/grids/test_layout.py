"""The module's own form of the targets."""

import pytest
import torch
from torch.testing import assert_close

from hpctrain.grids.layout import Layout
from hpctrain.models.scaled import Scale

WIND = ("wind", 2, (4, 5, 3), (0, 1))  # two steps of three components, which come last
RAIN = ("rain", 2, (4, 5), (0, 1))


@pytest.mark.parametrize("form", ["channels", "points", "fields"])
def test_the_module_output_of_targets_predicts_those_targets(form):
    torch.manual_seed(0)
    before, wind, rain = (
        torch.randn(6, 2, 4, 5, 3),
        torch.randn(6, 2, 4, 5, 3),
        torch.rand(6, 2, 4, 5),
    )
    before[0, -1, 0, 0] = torch.nan
    mean, deviation = torch.tensor([1.0, 2, 3]), torch.tensor([2.0, 4, 8])
    placed = ([], []) if form == "fields" else ([WIND], [WIND, RAIN])
    layout = Layout(*placed, bases=[0, None], is_pointwise=form == "points", means=[mean])
    scales = [Scale(mean, deviation), None]

    output = layout.module_output((wind, rain), (before,), scales)

    change = (wind - before.where(~before.isnan(), mean)[:, -1:]) / deviation
    channels = torch.cat([change.permute(0, 1, 4, 2, 3).flatten(1, 2), rain], 1)
    points = channels.permute(0, 2, 3, 1).reshape(-1, 8)
    assert_close(output, {"channels": channels, "points": points, "fields": (change, rain)}[form])
    scaled_wind, same_rain = layout.output_fields(output, (before,), scales)
    assert_close((scales[0].undo(scaled_wind), same_rain), (wind, rain))
