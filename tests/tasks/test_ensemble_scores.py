"""The scores of an ensemble against scoringrules and numpy, and what is shown of them."""

import re
from collections import defaultdict

import numpy as np
import pytest
import torch
from scoringrules import crps_ensemble
from torch import nn

from hpctrain import DistributedTrainer, InputError
from tests.training import assert_close, metrics, regression, summary
from tests.weather import save, weather, windows

MEMBERS, LEADS, VALID = 4, 3, weather(12, seed=1)


class Wandering(nn.Module):
    """Adds noise to its input, and notes what each input has become since it last trained."""

    def __init__(self):
        super().__init__()
        self.size = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
        self.became = defaultdict(list)

    def forward(self, x):
        y = x + self.size * torch.randn_like(x)
        for before, after in zip(x.tolist(), y.tolist(), strict=True):
            self.became[before[0][0][0]].append(after)
        if self.training:
            self.became.clear()
        return y

    def members_from(self, start):
        """As [members, leads, channels, lat, lon]."""
        leads = [self.became[start][:MEMBERS]]
        while len(leads) < LEADS:
            leads.append([self.became[member[0][0][0]][0] for member in leads[-1]])
        return np.swapaxes(leads, 0, 1)


def forecast(folder, model, fields=("t", "z"), **settings):
    DistributedTrainer(
        model,
        train=save(weather(12), folder / "train.nc"),
        valid=save(VALID, folder / "valid.nc"),
        inputs=list(fields),
        targets=list(fields),
        window=[1, 1],
        grid_axes=[-2, -1],
        standardize=False,
        valid_rollout=LEADS,
        members=MEMBERS,
        loss="crps",
        batch_size=4,
        threads=1,
        out=folder / "run",
        **{"epochs": 1, "report": False} | settings,
    ).fit()
    return folder / "run"


def test_a_run_scores_its_members_as_scoringrules_does(tmp_path, capsys):
    model, starts = Wandering(), range(12 - LEADS)
    (found,) = metrics(forecast(tmp_path, model, weights="area", constants="area"))
    said = capsys.readouterr().out
    drawn = np.array([model.members_from(VALID.t[start, 0, 0].item()) for start in starts])
    for name, members in {"t": drawn[:, :, :, 0], "z": drawn[:, :, :, 1:]}.items():
        true = windows(VALID[name], starts, range(1, LEADS + 1))
        for score, values, power in [
            ("crps", crps_ensemble(true, members, m_axis=1, estimator="fair"), 1),
            ("spread", members.var(1, ddof=1), 0.5),
            ("rmse", (members.mean(1) - true) ** 2, 0.5),
        ]:
            means = np.average(values, axis=-2, weights=VALID.area)
            by_lead = means.reshape(len(starts), LEADS, -1).mean((0, 2))
            assert_close(found[f"valid_{score}_by_lead/{name}"], by_lead**power)
            assert_close(found[f"valid_{score}/{name}"], by_lead.mean() ** power)
        assert f"CRPS/{name}: {found[f'valid_crps/{name}']:.4g}" in said
        assert re.search(rf"^{name} \| .* CRPS by lead: .* Spread by lead: ", said, re.M)
    assert not re.search("^Validation.*(CRPS|spread)|^Epoch.*(CRPS|Spread):", said, re.M)


@pytest.mark.parametrize("fields", [["t"], ["t", "z"]])
def test_the_report_shows_spread_and_members_and_pools_no_units(tmp_path, browser, fields):
    run = forecast(tmp_path, Wandering(), fields, report=True)
    browser.open(run / "report.html")
    headline = dict(zip(browser.texts(".headline dt"), browser.texts(".headline dd"), strict=True))
    crps = f"{summary(run)['valid_crps']:.4g}" if fields == ["t"] else None
    assert headline.get("Validation CRPS") == crps
    for label in ("RMSE of the mean", "Spread", "CRPS"):
        assert browser.texts(".by-lead text").count(label) == len(fields)
    assert "0.89 times" in browser.texts("#calibration")[0]
    assert {"Mean (K)", "Member 0 (K)", "Member 2 (K)"} <= set(browser.texts(".maps text"))


def test_patience_follows_the_crps(tmp_path):
    run = forecast(tmp_path, Wandering(), ["t"], monitor="crps", patience=2, epochs=30, lr=0.3)
    scores = [epoch["valid_crps"] for epoch in metrics(run)]
    assert summary(run)["kept_epoch"] == np.argmin(scores) + 1 == len(scores) - 2


def test_one_member_has_no_crps_to_follow():
    trainer = DistributedTrainer(valid_fraction=0.2, monitor="crps")
    with pytest.raises(InputError, match="needs members of 2 or more"):
        trainer.fit(regression())
