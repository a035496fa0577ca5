"""`predict` on one rank and on several."""

import contextlib
import io
import signal
import tracemalloc

import h5py
import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer
from hpctrain.cli.main import main
from tests.ranks import on_ranks
from tests.support import PROGRAMS, hpctrain, write_h5
from tests.training import assert_close, fit_here, flags, regression

MODELS = PROGRAMS / "exportable.py"
SIZES = (1201, 0, 1, 2500, 37)
X, Y = regression(sum(SIZES))
NAMES = np.array([f"molécule {row}" for row in range(len(X))], h5py.string_dtype())
CASES = {
    "in memory": {},
    "streamed": {"memory_budget": "16KiB", "workers": 2},
    "capped": {"parallel_processes": 2, "ids": "number"},
    "without ids": {"ids": "none"},
}


def predicted(status=0, **options):
    """What this rank prints as errors."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert main(["predict", *flags(**options)]) == status, errors.getvalue()
    return errors.getvalue()


def by_hand(run, x):
    """The two outputs of the linear model in `folder`, from its weights and numpy alone."""
    weight, bias = torch.load(run / "model.pt", weights_only=True)["weights"].values()
    scaled = (x - X.mean(0)) / X.std(0, ddof=1) @ weight.numpy().T + bias.numpy()
    targets = np.column_stack([Y, X[:, 0] + 50])
    values = scaled * targets.std(0, ddof=1) + targets.mean(0)
    return values[:, :2], values[:, 2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, edges = tmp_path_factory.mktemp("predict"), np.cumsum([0, *SIZES])
    for number, size in enumerate(SIZES):
        rows = slice(edges[number], edges[number + 1])
        write_h5(
            folder / "shards" / f"part{number * 4}.h5",  # 12 sorts after 8
            {"compression": "gzip"} if size % 2 else None,
            x=X[rows], ids=NAMES[rows], number=np.arange(len(X), dtype="u2")[rows],
        )  # fmt: skip
    write_h5(folder / "two.h5", x=X[:2])
    write_h5(folder / "late_nan.h5", x=np.vstack([X, [np.nan] * 3]))
    train = write_h5(folder / "train.h5", x=X, y=Y, z=X[:, 0] + 50)
    common = {"train": train, "epochs": 1, "dtype": "float64", "batch_size": 500}
    fit_here(**common, out=folder / "run", targets=["y", "z"], hidden=[])
    fit_here(**common, out=folder / "own", model=f"{MODELS}:Line")
    return folder


def predict_every_case(folder, out):
    for name, options in CASES.items():
        predicted(run=folder / "run", data=folder / "shards", out=out / name, **options)
    predicted(run=folder / "run", data=folder / "two.h5", out=out / "two")
    predicted(run=folder / "run", data=folder / "two.h5", out=out / "failed")
    failure = predicted(
        1, run=folder / "own", model=f"{MODELS}:RefusesNan", data=folder / "late_nan.h5",
        out=out / "failed",
    )  # fmt: skip
    refusal = predicted(2, run=folder / "run", data=folder / "two.h5", out=folder / "two.h5" / "a")
    return failure, refusal, DistributedTrainer.restore(folder / "run").predict(folder / "shards")


@pytest.mark.filterwarnings("ignore:.*shuffled reading will be slow")
@pytest.mark.parametrize("ranks", [1, 3])
def test_rows_come_in_input_order_with_their_ids(folder, tmp_path, ranks):
    arguments = predict_every_case, folder, tmp_path
    results = on_ranks(ranks, *arguments) if ranks > 1 else [predict_every_case(folder, tmp_path)]
    expected = by_hand(folder / "run", X)
    files = {name: h5py.File(tmp_path / name) for name in (*CASES, "two")}
    for name, file in files.items():
        rows = 2 if name == "two" else len(X)
        assert_close(file["prediction"][:], expected[0][:rows])
        assert_close(file["prediction_2"][:], expected[1][:rows])
    for name in ("in memory", "streamed"):
        assert list(files[name]["ids"].asstr()) == list(NAMES)
    assert files["capped"]["ids"].dtype == "u2"
    assert list(files["capped"]["ids"]) == list(range(len(X)))
    assert list(files["without ids"]) == ["prediction", "prediction_2"]
    for _, _, from_python in results:
        assert_close(np.column_stack(from_python), np.column_stack(expected))

    failure, refusal, _ = results[0]
    assert failure.endswith(f"error: {'on rank 2: ' * (ranks > 1)}ValueError: a row is NaN\n")
    assert refusal.startswith("hpctrain: error: Cannot write")
    assert not any(failure or refusal for failure, refusal, _ in results[1:])
    assert (tmp_path / "failed").read_bytes() == (tmp_path / "two").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {*files, "failed"}


def predict_with_peak(options):
    tracemalloc.start()
    predicted(**options)
    return tracemalloc.get_traced_memory()[1]


def test_ranks_write_more_than_they_hold(tmp_path):
    x = np.random.default_rng(0).normal(size=(60_001, 1)).astype("f4")
    train = write_h5(tmp_path / "train.h5", x=x[:10], y=x[:10] * np.ones(1000))
    fit_here(train=train, out=tmp_path / "run", epochs=1, hidden=[], standardize=False)
    data, out = write_h5(tmp_path / "data.h5", x=x), tmp_path / "out.h5"
    peaks = on_ranks(3, predict_with_peak, {"run": tmp_path / "run", "data": data, "out": out})
    assert max(peaks) < out.stat().st_size / 3
    weight, bias = torch.load(tmp_path / "run" / "model.pt", weights_only=True)["weights"].values()
    assert_close(
        h5py.File(out)["prediction"][:, -1], x[:, 0] * weight[-1].item() + bias[-1].item(), 1e-5
    )
    out.unlink()


def test_a_terminated_job_leaves_no_file(folder, tmp_path):
    words = flags(run=folder / "own", model=f"{MODELS}:TerminatedByNan", out=tmp_path / "out.h5")
    hpctrain("predict", *words, "--data", folder / "late_nan.h5", status=-signal.SIGTERM)
    assert not list(tmp_path.iterdir())


def test_ids_that_do_not_fit_are_left_out_unless_asked_for(folder, tmp_path):
    data = write_h5(tmp_path / "data.h5", x=X[:5], ids=[1, 2])
    options = {"run": folder / "run", "data": data, "out": tmp_path / "out.h5"}
    assert "'ids' is left out" in predicted(**options)
    assert list(h5py.File(options["out"])) == ["prediction", "prediction_2"]
    assert "ids" in predicted(2, **options, ids="ids")


@pytest.mark.parametrize("way", ["storage", "link", "virtual"])
def test_ids_that_lie_in_another_file_are_not_copied_unasked(folder, tmp_path, way):
    other, numbers = tmp_path / "other.h5", np.arange(5, dtype="u1")
    with h5py.File(write_h5(tmp_path / "data.h5", x=X[:5]), "r+") as file:
        if way == "storage":
            other.write_bytes(numbers.tobytes())
            file.create_dataset("ids", (5,), "u1", external=[(str(other), 0, 5)])
        elif way == "link":
            file["ids"] = h5py.ExternalLink(str(write_h5(other, salary=numbers)), "salary")
        else:
            layout = h5py.VirtualLayout((5,), "u1")
            layout[:] = h5py.VirtualSource(write_h5(other, salary=numbers), "salary", (5,))
            file.create_virtual_dataset("ids", layout)
    out = tmp_path / "out.h5"
    assert "'ids' is left out" in predicted(run=folder / "run", data=tmp_path / "data.h5", out=out)
    assert "ids" not in h5py.File(out)


def test_only_earlier_predictions_are_replaced(folder, tmp_path):
    options = {"run": folder / "run", "data": folder / "two.h5"}
    for name in ("again.h5", "again.nc", "extended.h5", "annotated.h5", "taught.h5") * 2:
        predicted(**options, out=tmp_path / name)
    with h5py.File(tmp_path / "extended.h5", "r+") as file:
        file["measured"] = Y[:2]
    with h5py.File(tmp_path / "annotated.h5", "r+") as file:
        file.attrs["note"] = "for the paper"
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link.h5").symlink_to(write_h5(tmp_path / "data.h5", x=X[:2], y=Y[:2]))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("extended.h5", "annotated.h5", "notes.txt", "link.h5", "data.h5"):
        assert "not known to be an earlier file" in predicted(2, **options, out=tmp_path / name)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}

    taught, options["run"] = tmp_path / "taught.h5", tmp_path / "pupil"
    fit_here(
        train=taught, inputs="prediction", targets="prediction_2", epochs=1, out=options["run"]
    )
    assert "is data of the run" in predicted(2, **options, out=taught)


@pytest.mark.parametrize("name", ["out.h5", "out.nc"])
def test_an_earlier_forecast_of_an_ensemble_is_replaced(tmp_path, name):
    data = write_h5(tmp_path / "data.h5", **{"fields/u": X[:12], "time": np.arange(12.0)})
    with h5py.File(data, "r+") as file:
        file["time"].make_scale("time")
        file["time"].attrs["units"] = "hours since 2000-01-01"
        file["fields/u"].dims[0].attach_scale(file["time"])
    runs, fields = [tmp_path / "a", tmp_path / "b"], {"inputs": "fields/u", "targets": "fields/u"}
    for run in runs:
        fit_here(train=data, **fields, window=[2, 1], epochs=1, out=run)
    predicted(run=runs, data=data, out=tmp_path / name)
    predicted(run=runs, data=data, out=tmp_path / name, rollout=3)
    assert h5py.File(tmp_path / name)["prediction"].shape[1:] == (3, 3)


def test_a_file_that_appears_meanwhile_is_not_replaced(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"run": folder / "own", "model": f"{MODELS}:WritesNotes", "data": folder / "two.h5"}
    assert "notes exists" in predicted(2, **options, out="notes")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes": "mine"}


def test_a_classifier_gives_raw_scores(tmp_path):
    data = write_h5(tmp_path / "data.h5", x=X[:30], y=np.arange(30) % 4)
    fit_here(train=data, out=tmp_path / "run", loss="cross_entropy", epochs=1, hidden=[],
             standardize=False)  # fmt: skip
    predicted(run=tmp_path / "run", data=data, out=tmp_path / "out.h5")
    weight, bias = torch.load(tmp_path / "run" / "model.pt", weights_only=True)["weights"].values()
    scores = X[:30] @ weight.numpy().T + bias.numpy()
    assert_close(h5py.File(tmp_path / "out.h5")["prediction"][:], scores, 1e-5)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": X[:, :2]}, {}, "takes rows of shape [[3]], and the data has [[2]]"),
        ({"u": X}, {}, "'x'"),
        ({"x": X[:0]}, {}, "no rows to predict"),
        ({"x": NAMES}, {}, "holds text"),
        ({"x": X, "u": X}, {"inputs": ["x", "u"]}, "takes 1 input(s), and inputs names 2"),
        ({"x": X}, {"ids": "name"}, "'name'"),
        ({"x": X}, {"out": "data.h5"}, "one of the files in --data"),
        ({"x": X}, {"out": "."}, "is a folder"),
        ({"x": X}, {"run": "."}, "holds no model.pt"),
        ({"x": X}, {"model": f"{MODELS}:Pooled"}, "a row for each input row"),
        ({"x": X}, {"model": f"{MODELS}:Growing"}, "pad them to one shape"),
    ],
)
def test_bad_input_gets_one_message(folder, tmp_path, monkeypatch, columns, options, message):
    monkeypatch.chdir(tmp_path)
    write_h5(tmp_path / "data.h5", **columns)
    run = folder / ("own" if "model" in options else "run")
    (line,) = predicted(
        2, **{"run": run, "data": "data.h5", "out": "out.h5"} | options
    ).splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["data.h5"]
