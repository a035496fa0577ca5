"""The pages, as Chromium shows them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer, Interrupted, load_model
from hpctrain.report import drawing, speed
from hpctrain.report.run_page import write_run_page
from hpctrain.runs.folder import RunFolder, write_json
from tests import support
from tests.sweeping import BASE, FATED, results, write_sweep
from tests.training import summary

pytestmark = pytest.mark.usefixtures("project")
MARKUP = '</td></script></svg><img src="x.png"><script>document.title = 1</script> $\\x$ & 語'


@pytest.fixture
def page(browser, command):
    def open_page(folder="out", renew=True):
        if renew:
            command("report", folder)
        browser.open(Path(folder, "report.html").absolute())
        return browser

    return open_page


def fit(**settings):
    DistributedTrainer(**BASE | settings).fit()


def headline(shown):
    return dict(zip(shown.texts(".headline dt"), shown.texts(".headline dd"), strict=True))


def clocks(*seconds):
    return [dict(zip(("reading", "computing", "exchanging"), own, strict=True), host=f"node{rank}")
            for rank, own in enumerate(seconds)]  # fmt: skip


def test_fit_leaves_a_page_on_which_markup_is_text(page):
    target, out = "<b>$\\x$ & 語", "<i>run"
    x = np.random.default_rng(0).normal(size=(100, 2))
    support.write_h5(Path("data.h5"), x=x, **{target: x[:, :1] ** 2})
    fit(model=FATED, model_args={"label": MARKUP}, targets=target, out=out)
    shown = page(out, renew=False)
    assert shown.evaluate("document.title") == f"{out} · hpctrain"
    assert shown.texts("img, b, i, script") == []
    settings = dict(shown.rows("#settings tr"))
    assert json.loads(settings["model_args"]) == {"label": MARKUP}
    assert (settings["batch_size"], settings["seed"]) == ("20", "0")
    assert f"Predicted {target}" in shown.texts(".predictions text")
    assert len(shown.texts(".predictions [clip-path] > use")) == 20  # the validation rows
    assert {"Training", "Validation"} <= set(shown.texts("#losses text"))
    assert "Learning rate" in shown.texts("#learning-rate text")
    assert headline(shown)["Validation RMSE"] == f"{summary(out)['valid_rmse']:.4g}"
    assert dict(shown.rows("#versions tr"))["numpy"] == np.__version__
    assert "limits the speed" in shown.texts("#limit")[0]


def test_a_classifier_gets_a_confusion_matrix(page):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(90, 2)), rng.integers(3, size=90)
    support.write_h5(Path("data.h5"), x=x, y=y)
    fit(loss="cross_entropy", valid="data.h5", valid_fraction=0)
    expected = np.zeros((3, 3), int)
    np.add.at(expected, (y, load_model("out")(torch.from_numpy(x)).argmax(1).numpy()), 1)
    rows = page(renew=False).rows("#confusion tr")
    assert [[int(cell or 0) for cell in row[1:]] for row in rows[1:]] == expected.tolist()

    cells = [[label, label, 1000 - label] for label in range(500)] + [[0, 499, 7]]
    write_json(RunFolder("out").comparison, {"data": "validation", "confusion": cells})
    rows = page().rows("#confusion tr")
    assert rows[0][1:] == [*map(str, range(20)), "others"]
    assert (rows[1][-1], rows[-1][-1]) == ("7", str(sum(range(501, 981))))


def test_a_filter_has_no_learning_rate(page):
    fit(optimizer="kalman", hidden=3, epochs=1)
    shown = page(renew=False)
    assert (len(shown.texts("#losses svg")), shown.texts("#learning-rate")) == (1, [])


def test_pages_of_runs_that_have_not_finished(page):
    with pytest.raises(Interrupted):
        fit(model=FATED, max_time="0.0001s")
    shown = page()
    assert (shown.texts("#status"), shown.texts("#losses svg")) == (["interrupted"], [])

    Path("raise-3").touch()
    with pytest.raises(ValueError, match="broke down"):
        fit(model=FATED)
    shown = page()
    assert shown.texts("#status, #error") == ["failed", "ValueError: width 3 broke down"]
    Path("raise-3").unlink()

    seen = []

    def look(*_):
        if not seen and len(RunFolder("out").read_metrics()) == 2:
            write_run_page(Path("out"))
            seen.append(Path("out/summary.json").read_bytes())

    trainer = DistributedTrainer(**BASE, model=FATED, report=False, step_callbacks=[look])
    trainer.fit()
    shown = page(renew=False)
    assert (shown.texts("#status"), headline(shown)["Epochs"]) == (["running"], "2")
    shown = page()
    assert [row[3:] for row in shown.rows("#attempts tr")[1:]] == [
        ["0", "interrupted"], ["1", "failed"], ["1", "finished"],
    ]  # fmt: skip
    assert "Restart" in shown.texts("#losses text")

    Path("out/summary.json").write_bytes(seen[0])  # as a killed job leaves it
    assert page().texts("#status") == ["failed"]


def test_stragglers_among_many_ranks_and_a_long_history(page):
    fit(report=False)
    run, seconds = RunFolder("out"), [(1, 4, 5)] * 512
    seconds[300] = (6, 4, 0)
    changes = {"ranks": 512, "working": 512, "rank_seconds": clocks(*seconds)}
    write_json(run.summary, summary("out") | changes)
    losses = np.random.default_rng(0).lognormal(size=100_000).tolist()
    losses[5:9] = [float("nan"), float("inf"), 1e308, 1e-300]
    first = run.read_metrics()[0]
    run.write_metrics(first | {"train_loss": loss, "valid_loss": loss / 2} for loss in losses)
    shown = page()
    assert Path("out/report.html").stat().st_size < 1_000_000
    assert headline(shown)["Epochs"] == "100,000"
    assert [row[:2] for row in shown.rows("#ranks tr") if "straggler" in row] == [
        ["300", "node300"]
    ]
    assert re.search("rank 300 on node300 .* in reading", shown.texts("#limit")[0])


@pytest.mark.parametrize(
    ("seconds", "others", "words"),
    [
        ([(6, 3, 1), (6, 3, 1)], {}, "Reading the data limits the speed, with 60%"),
        ([(1, 7, 2), (1, 8, 1)], {}, "Computing limits the speed, with 75%"),
        ([(1, 1, 8), (1, 1.5, 7.5)], {}, "Exchanging gradients limits the speed, with 78%"),
        ([(1, 4, 5), (1, 9, 0)], {}, "rank 1 on node1 was busy for 10 s against a typical 5 s"),
        ([(1, 9, 0), (0, 0, 10), (0, 0, 10)], {"working": 1}, "Computing limits"),
        ([(1, 9, 0)], {"train_seconds": 40}, "Work between the steps limits the speed, with 75%"),
        ([(1, 9, 0)], {"train_seconds": 40, "attempts": [{}, {}]}, "Computing limits"),
    ],
)
def test_the_sentence_on_speed(seconds, others, words):
    facts = {"ranks": len(seconds), "train_seconds": 10, "attempts": [{}], **others}
    assert words in speed.limit_sentence(facts | {"rank_seconds": clocks(*seconds)})


def test_thinning_keeps_the_ends_and_each_spike():
    values = np.zeros(100_003)
    values[[17, 50_000, 100_001]] = [9, -9, 9]
    kept = drawing.thinned(values, 100)
    assert len(kept) <= 102
    assert {0, 17, 50_000, 100_001, 100_002} <= set(kept.tolist()) <= set(range(len(values)))


def test_a_failure_to_draw_does_not_fail_the_run(command, capsys):
    Path("out/report.html/taken").mkdir(parents=True)
    fit()
    assert "Cannot draw the report" in capsys.readouterr().err
    assert summary("out")["status"] == "finished"
    assert "out/report.html exists, and is no report" in command("report", "out", status=2)
    assert Path("out/report.html/taken").is_dir()
    assert "absent holds no run or sweep" in command("report", "absent", status=2)


def test_drawing_leaves_the_host_programs_matplotlib_alone():
    fit(report=False)
    program = """
import pathlib, sys, matplotlib
from hpctrain.report.run_page import write_run_page
matplotlib.rcParams.update({"text.usetex": True, "axes.facecolor": "#123456", "backend": "pdf"})
before = dict(matplotlib.rcParams)
assert "#123456" not in write_run_page(pathlib.Path("out")).read_text()
assert dict(matplotlib.rcParams) == before
print(sorted({"matplotlib.pyplot", "torch"} & set(sys.modules)))
"""
    assert support.python("-W", "error", "-c", program).stdout == "[]\n"


def test_the_page_of_a_sweep(page, command):
    space = {"model_args.label": [MARKUP], "model_args.width": [10, 9, 2], "lr": [1e-5, 0.02]}
    write_sweep(space, model=FATED)
    Path("refuse-2").touch()
    command("sweep", "run", "sweep.yaml", "--index", 5, status=1)
    assert page().texts("svg") == []
    command("sweep", "run", "sweep.yaml", status=1)
    command("report", "out/trial-0001")
    shown = page()
    rows = shown.rows("#trials tbody tr")
    assert [int(row[1]) for row in rows] == list(results())
    assert {row[4] for row in rows} == {MARKUP}
    assert "no width 2 today" in rows[-1][-1]
    assert (shown.texts("img"), shown.evaluate("document.title")) == ([], "out · hpctrain")
    assert shown.evaluate("[...document.links].map(link => link.href)") == [
        Path("out/trial-0001/report.html").absolute().as_uri()
    ]
    assert len(shown.texts("[id^=curve-]")) == 4
    assert set(space) <= set(shown.texts("#effects text"))

    def sorted_by(column):
        shown.click(f"#trials th:nth-child({column}) button")
        return shown.texts(f"#trials td:nth-child({column})")

    assert sorted_by(6) == ["2", "2", "9", "9", "10", "10"]
    assert sorted_by(7) == ["1e-05"] * 3 + ["0.02"] * 3
    assert sorted_by(1) == ["1", "2", "3", "4", "", ""]
    assert sorted_by(1) == ["4", "3", "2", "1", "", ""]
    shown.evaluate(
        "document.querySelector('[data-trial=\"2\"]').dispatchEvent(new Event('mouseenter'))"
    )
    assert shown.evaluate("document.querySelector('.pointed').id") == "curve-2"


def test_a_trial_that_diverged_does_not_flatten_the_other_curves(page, command):
    write_sweep({"lr": [0.01, 0.02, 3]}, optimizer="sgd", activation="linear", hidden=[])
    command("sweep", "run", "sweep.yaml")
    assert summary("out/trial-0002")["valid_rmse"] > 1e6
    ticks = [float(text) for text in page().texts("#curves [id^=ytick] text")]
    assert 0.1 < min(ticks) < max(ticks) < 10
