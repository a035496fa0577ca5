"""Public data sets, against published figures and plain PyTorch."""

import csv
import json

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain.cli.main import main
from tests.support import ROOT, shared, write_h5
from tests.training import fit_here, flags, summary


@pytest.mark.long
def test_the_job_script_beats_the_published_error_on_power_plant(tmp_path, slurm):
    table = np.loadtxt(ROOT / "docs/examples/power-plant/data.csv", delimiter=",", skiprows=1)
    split = json.loads(shared("data/uci/power-plant/splits.json").read_text())["splits"][0]
    test, train = table[split["test_rows"]], np.delete(table, split["test_rows"], axis=0)
    write_h5(tmp_path / "test.h5", x=test[:, :4], y=test[:, 4])
    for number, rows in enumerate(np.split(train, [1000, 4500])):
        write_h5(tmp_path / "train" / f"{number}.h5", x=rows[:, :4], y=rows[:, 4])
    words = flags(
        train="train", valid="test.h5", hidden=[128, 128], batch_size=128, epochs=200, out="run"
    )
    job = slurm.sbatch("--ntasks-per-node=2", ROOT / "slurm/cpu.sbatch", *words, cwd=tmp_path)
    assert slurm.wait(job, 400) == "COMPLETED"
    found = summary(tmp_path / "run")
    assert (found["ranks"], found["backend"], found["valid_rows"]) == (2, "horovod", 957)
    assert found["valid_rmse"] < split["authors_rmse"]
    assert (
        f"Validation RMSE: {found['valid_rmse']:.4g}" in (tmp_path / f"slurm-{job}.out").read_text()
    )


@pytest.mark.slow
def test_tox21_with_its_missing_labels_reaches_a_plain_loops_loss(tmp_path):
    header, *rows = csv.reader(
        shared("data/deepchem/tox21_descriptors.csv").read_text().splitlines()
    )
    for name, part in {
        "train": [r for i, r in enumerate(rows) if i % 5],
        "valid": rows[::5],
    }.items():
        source = tmp_path / f"{name}.csv"
        source.write_text("\n".join(map(",".join, [header, *part])))
        assert main(["pack", str(source), *flags(out=tmp_path / name, targets=header[17:])]) == 0
    data = {name: tmp_path / name for name in ("train", "valid")}
    fit_here(**data, out=tmp_path / "run", loss="bce", weights="w", epochs=15)

    cells = torch.tensor([[float(cell or "nan") for cell in row[1:]] for row in rows])
    held_out = torch.arange(len(rows)) % 5 == 0
    x, y, known = cells[:, :16], cells[:, 16:].nan_to_num(), ~cells[:, 16:].isnan()
    x = (x - x[~held_out].mean(0)) / x[~held_out].std(0)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 12)
    )
    optimizer, training = torch.optim.Adam(model.parameters()), (~held_out).nonzero()[:, 0]

    def loss_of(picks):
        return nn.BCEWithLogitsLoss()(model(x[picks])[known[picks]], y[picks][known[picks]])

    for _ in range(15):
        for picks in training[torch.randperm(len(training))].split(64):
            optimizer.zero_grad()
            loss_of(picks).backward()
            optimizer.step()
    assert abs(summary(tmp_path / "run")["valid_loss"] / loss_of(held_out).item() - 1) < 0.02
