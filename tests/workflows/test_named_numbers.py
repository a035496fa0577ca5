"""Terms and metrics by flags, and their numbers wherever a run shows any."""

from pathlib import Path

import pytest

from hpctrain import DistributedTrainer, load_model
from tests.support import PROGRAMS
from tests.sweeping import BASE, column, results, write_sweep
from tests.training import flags, metrics, summary

pytestmark = pytest.mark.usefixtures("project")
CODE = PROGRAMS / "objectives.py"
FIT = "<b>fit</b>"
OWN = {"objective": f"{CODE}:terms", "metrics": ["max_error", f"{CODE}:closeness"]}


def fit(command, *words, **settings):
    return command("fit", *flags(**BASE | OWN | settings), "--loss_weights", "calm=0.1", *words)


def test_the_console_the_folder_and_tensorboard_have_each_number(command):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    printed = fit(command, "--tensorboard", report=False, after_update=f"{CODE}:clip")
    last, events = metrics(Path("out"))[-1], EventAccumulator("out/tensorboard").Reload()
    assert last["train_loss"] == pytest.approx(
        last[f"train_loss/{FIT}"] + 0.1 * last["train_loss/calm"]
    )
    shown = {
        "train_loss/calm": "Loss/calm",
        "valid_loss/calm": "Valid. loss/calm",
        f"valid_rmse/{FIT}": f"RMSE/{FIT}",
        "valid_max_error": "Largest error",
        "valid_closeness": "Closeness",
    }
    for key, label in shown.items():
        assert f"| {label}: {last[key]:.4g} |" in printed
        assert summary("out")[key] == last[key]
        assert events.Scalars(key)[-1].value == pytest.approx(last[key])
    assert f"{FIT} | Validation RMSE: {last['valid_rmse']:.4g}" in printed
    assert load_model("out").model.layers[0].weight.abs().max() == 0.1
    assert DistributedTrainer.restore("out").evaluate("data.h5").keys() >= {
        "loss/calm",
        "closeness",
    }
    assert "Wrote 100 rows" in command("predict", *flags(run="out", data="data.h5", out="p.h5"))


def test_the_report_has_a_row_and_a_curve_for_each_term(command, browser):
    fit(command)
    browser.open(Path("out/report.html").absolute())
    headings, *rows = browser.rows("#parts tr")
    table = {row[0]: dict(zip(headings, row, strict=True)) for row in rows}
    assert table[FIT]["Validation RMSE"] == f"{summary('out')[f'valid_rmse/{FIT}']:.4g}"
    assert table["calm"]["Training loss"] == f"{summary('out')['train_loss/calm']:.4g}"
    assert table["calm"]["Validation RMSE"] == ""
    assert browser.texts(".curves h2") == [
        f"Loss of {FIT}", "Loss of calm", "Validation largest error", "Validation closeness",
    ]  # fmt: skip
    assert f"Predicted {FIT}" in browser.texts(".predictions text")
    assert browser.texts("b") == []


def test_check_tries_the_objective_and_the_monitor(command):
    assert "ok   Steps" in command("check", *flags(**BASE | OWN))
    printed = command("check", *flags(**BASE | OWN, monitor="loss/clam"), status=2)
    assert "Did you mean valid_loss/calm" in printed


def test_a_resume_may_change_the_metrics_and_not_the_weights_of_terms(command):
    fit(command, report=False)
    fit(command, epochs=4, metrics="nrmse", report=False)
    assert ["valid_nrmse" in epoch for epoch in metrics(Path("out"))] == [False] * 3 + [True]
    words = flags(**BASE | OWN, loss_weights="calm=2")
    assert "loss_weights was" in command("fit", *words, status=2)


@pytest.mark.parametrize(
    ("ranking", "key", "best"),
    [
        ({"monitor": "closeness", "monitor_mode": "max"}, "valid_closeness", 0),
        (
            {"monitor": "closeness", "monitor_mode": "max", "metric": "loss/calm"},
            "valid_loss/calm",
            1,
        ),
    ],
)
def test_a_sweep_ranks_by_the_monitor_unless_it_has_a_metric(command, ranking, key, best):
    write_sweep({"loss_weights.calm": [0, 20]}, lr=0.01, **OWN, **ranking)
    command("sweep", "run", "sweep.yaml")
    assert next(iter(results())) == best
    assert column(key) == [str(summary(f"out/trial-000{n}")[key]) for n in (0, 1)]
    command("report", "out")


def test_a_sweep_refuses_a_metric_that_its_trials_would_not_measure(command):
    write_sweep({"lr": [0.1]}, metric="roc_auc")
    assert "Add roc_auc to metrics" in command("sweep", "run", "sweep.yaml", status=2)
