"""All data of a model means the same as its training data, and no setting is lost on the way.

Expected values come from the same rows, given as arrays.
"""

import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from torch.utils.data import Subset

from hpctrain import DistributedTrainer, InputError
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from tests.ranks import on_ranks
from tests.support import write_h5
from tests.training import assert_close, fit_here, flags, flat, regression, saved_weights, summary

X, Y = regression(24)
PRESENT = np.arange(Y.size).reshape(Y.shape) % 5 > 0
SMALL = {"hidden": [4], "dtype": "float64", "epochs": 2, "report": False, "print_loss": False}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def packed(out, inputs="abc", targets="st", y=Y):
    columns = dict(zip("abcstdu", [*X.T, *y.T, X[:, 0], y[:, 0]], strict=True))
    names = inputs + targets
    values = np.column_stack([columns[name] for name in names])
    np.savetxt(f"{out}.csv", values, delimiter=",", header=",".join(names), comments="")
    assert main(["pack", f"{out}.csv", *flags(targets=list(targets), out=out)]) == 0
    return out


def trained(*data, **settings):
    trainer = DistributedTrainer(**SMALL | settings)
    return trainer, trainer.fit(*data)


@pytest.mark.parametrize("budget", ["1KiB", "1MiB"])
def test_validation_prediction_and_evaluation_take_the_order_of_training(budget):
    one, two = packed("one"), packed("two", "cab", "ts")
    _, history = trained(one, two, out="run", memory_budget=budget)
    trainer = DistributedTrainer.restore("run")
    expected, loss = trainer.predict(X), trainer.evaluate((X, Y))["loss"]
    assert_close([history["valid_loss"][-1], trainer.evaluate(two)["loss"]], loss)
    assert_close(trainer.predict(two), expected)
    assert_close(trainer.predict(ShardedDataset(two, "x")), expected)
    assert main(["predict", *flags(run="run", data=two, out="out.h5")]) == 0
    assert_close(h5py.File("out.h5")["prediction"][:], expected)


def test_weights_follow_their_targets():
    trainer, _ = trained(packed("one"))
    two = packed("two", "abc", "ts", np.where(PRESENT, Y, np.nan))
    errors = np.abs(trainer.predict(X) - Y)[PRESENT]
    assert_close(trainer.evaluate(two)["mae"], errors.mean())


def test_init_from_and_its_resume_take_the_order_of_the_first_run():
    trained(packed("one"), out="first")
    expected, _ = trained((X, Y), init_from="first", epochs=3)
    for epochs in (1, 3):
        fit_here(
            train=packed("two", "cab", "ts"),
            init_from="first",
            out="run",
            **SMALL | {"epochs": epochs},
        )
    assert_close(DistributedTrainer.restore("run").predict("one"), expected.predict(X))


def test_other_columns_are_refused_except_to_train_on():
    trainer, _ = trained(packed("one"), out="first")
    other = packed("other", "dbc", "ut")
    for use in (trainer.predict, trainer.evaluate, lambda data: trained("one", data)):
        with pytest.raises(InputError, match=r"has the columns d, b, c, but the .*data.* has a, b"):
            use(other)
    fit_here(train=other, init_from="first", out="run", **SMALL)
    with pytest.raises(InputError, match="must at least keep their places"):
        trained(packed("moved", "bcd"), init_from="first")
    with pytest.raises(InputError, match="has the columns a, b, c, but"):
        DistributedTrainer.restore("run").predict("one")


def test_units_are_checked_under_another_field_name(capsys):
    for name, units in {"x": "m", "depth": "km"}.items():
        with h5py.File(write_h5(Path(f"{name}.h5"), y=Y, **{name: X}), "a") as file:
            file[name].attrs["units"] = units
    trained("x.h5", out="run")
    assert main(["predict", *flags(run="run", data="depth.h5", inputs="depth", out="o.h5")]) == 2
    assert (
        "is in 'km', but the data that the model was trained on is in 'm'"
        in capsys.readouterr().err
    )


def test_validation_files_are_left_out_of_training(capsys):
    write_h5(Path("data/a.h5"), x=X[:16], y=Y[:16])
    Path("held.h5").symlink_to(write_h5(Path("data/b.h5"), x=X[16:], y=Y[16:]))
    fit_here(train="data", valid="held.h5", out="run", **SMALL)
    assert "Left out of training, as validation data: " in capsys.readouterr().err
    expected, _ = trained((X[:16], Y[:16]))
    assert_close(saved_weights(Path("run")), flat(expected.model))

    fit_here(train="data", valid="data", out="same", **SMALL)
    assert "b.h5 are trained on too" in capsys.readouterr().err
    assert summary("same")["train_rows"] == len(X)


def test_only_data_sets_that_share_rows_are_warned_of(capsys):
    data = ShardedDataset(write_h5(Path("a.h5"), x=X, y=Y))
    trained(*data.split(0.5))
    assert not capsys.readouterr().err
    trained(data, data.subset(0, 3))
    assert "a.h5 are trained on too" in capsys.readouterr().err


def test_the_zeros_that_pack_stores_for_missing_targets_are_not_learned(capsys):
    y = np.where(PRESENT, Y, np.nan)
    expected, history = trained((X, y), (X, Y), nan_as_missing=True)
    trainer, found = trained(packed("gaps", y=y), packed("whole"))
    assert "'w' is taken as the weights" in capsys.readouterr().err
    assert_close(flat(trainer.model), flat(expected.model))
    assert_close(found["valid_loss"], history["valid_loss"])
    with pytest.raises(InputError, match="Read the field 'w' too, and name it in weights"):
        trained(ShardedDataset("gaps"))
    with pytest.raises(InputError, match="all files need the weights 'w'"):
        trained(["gaps", "whole"])


def test_weights_that_mark_nothing_are_not_taken_unasked():
    np.savez("all.npz", x=X, y=Y, w=np.arange(1.0, 25))
    assert main(["pack", "all.npz", "--out", "shards"]) == 0
    assert_close(flat(trained("shards")[0].model), flat(trained((X, Y))[0].model))


@pytest.mark.parametrize(
    "setting",
    [
        {"window": [3, 1]},
        {"row_axis": -1},
        {"trajectory_axis": 0},
        {"constants": "x"},
        {"pad": "x"},
        {"lengths": {"x": "n"}},
    ],
)
def test_settings_for_files_are_not_ignored_for_other_data(setting):
    [name] = setting
    shards = ShardedDataset(write_h5(Path("a.h5"), x=X, y=Y))
    for data in ((X, Y), Subset(list(zip(X, Y, strict=True)), range(9)), shards):
        with pytest.raises(InputError, match=f"{name} applies to files that are given as paths"):
            trained(data, **setting)


def test_settings_for_files_go_with_data_that_agrees(capsys):
    path = write_h5(Path("a.h5"), x=X.T, y=Y.T)
    data = ShardedDataset(path, [Field(name, row_axis=-1) for name in "xy"])
    trainer, _ = trained(data, row_axis=-1, lanes=2)
    assert "lanes has no effect" in capsys.readouterr().err
    assert_close(trainer.predict(path), trainer.predict(X))


def on_each_rank(folder):
    one, two, gaps = (Path(folder, name) for name in ("one", "two", "gaps"))
    trainer, history = trained(one, two)
    own = DistributedTrainer(**SMALL, per_rank=True)
    own.fit([one, two][own.rank])
    return history["valid_loss"], trainer.predict(two), own.predict(X), flat(trained(gaps)[0].model)


def test_ranks_match_their_data_alike(tmp_path):
    y = np.where(PRESENT, Y, np.nan)
    packed("one"), packed("two", "cab", "ts"), packed("gaps", y=y)
    once, history = trained((X, Y), (X, Y))
    twice, _ = trained((np.vstack([X, X]), np.vstack([Y, Y])))
    masked, _ = trained((X, y), nan_as_missing=True)
    for losses, predictions, own, weights in on_ranks(2, on_each_rank, tmp_path):
        assert_close(losses, history["valid_loss"])
        assert_close(predictions, once.predict(X))
        assert_close(own, twice.predict(X))
        assert_close(weights, flat(masked.model))


@pytest.mark.parametrize("rows", [3000, 12_000])
def test_predict_keeps_to_the_budget(rows):
    budget, x = 4 << 20, np.random.default_rng(0).normal(size=(rows, 32))
    ids = np.array([b"%05d" % row * 200 for row in range(rows)])
    trainer, _ = trained((x[:9], np.tile(x[:9], 8)), out="run")
    data = write_h5(Path("data.h5"), x=x, ids=ids)
    words = ["predict", *flags(run="run", out="out.h5", memory_budget=budget, data=data)]
    assert main(words) == 0  # so that imports are not counted
    tracemalloc.start()
    assert main(words) == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * budget
    with h5py.File("out.h5") as file:
        assert_close(file["prediction"][:], trainer.predict(x))
        assert (file["ids"][:] == ids).all()


def test_data_frames_in_memory_are_matched_by_their_column_names():
    import pandas as pd

    values = np.random.default_rng(0).normal(size=(30, 7))
    x, y = (
        pd.DataFrame(values[:, :3], columns=[*"abc"]),
        pd.DataFrame(values[:, 3:5], columns=[*"uv"]),
    )
    w = np.abs(values[:, 5:])
    turned = x[["c", "a", "b"]], y[["v", "u"]], w[:, ::-1]
    trainer = DistributedTrainer(weights="w", epochs=2, dtype="float64")
    found = trainer.fit((x, y, w), turned)["valid_rmse"][-1]
    predicted = trainer.predict(values[:, :3])
    assert found == pytest.approx(np.sqrt(np.average((predicted - values[:, 3:5]) ** 2, weights=w)))
    np.testing.assert_allclose(trainer.predict(turned[0]), predicted)
    with pytest.raises(InputError, match="The data frame of input 1 has the columns d, a, b"):
        trainer.predict(x.rename(columns={"c": "d"}))
