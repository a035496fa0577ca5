"""Which inputs a rollout feeds back, under any name, and which it may read from the data."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain import DistributedTrainer
from hpctrain.base.errors import InputError
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from hpctrain.settings.field_names import field_key
from tests.support import write_h5

RANDOM = np.random.default_rng(0)
Z, T, LAND = (
    RANDOM.normal(size=(12, 2, 4, 6)),
    RANDOM.normal(size=(12, 4, 6)),
    RANDOM.random((4, 6)),
)


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_h5(tmp_path / "a.h5", z=Z, t=T, land=LAND)
    with h5py.File("a.h5", "a") as file:
        file["hard"], file["soft"] = file["z"], h5py.SoftLink("/z")


def trained(inputs, targets, **settings):
    trainer = DistributedTrainer(
        inputs=inputs, targets=targets, window=[2, 1], grid_axes=[-2, -1], epochs=1, hidden=[4],
        print_loss=False, report=False, **settings,
    )  # fmt: skip
    trainer.fit("a.h5")
    return trainer


def predict(*words):
    return main(["predict", "--run", "run", "--out", "out.h5", *map(str, words)])


def predicted(*words):
    assert predict(*words) == 0
    with h5py.File("out.h5") as file:
        return file["prediction"][:]


def test_two_slices_have_one_key_only_if_numpy_takes_the_same_values():
    values = np.arange(81).reshape(3, 3, 3, 3)
    slices = {
        "z": np.s_[...], "z[...]": np.s_[...], "z[0:]": np.s_[0:], "z[::-1]": np.s_[::-1],
        "z[0::-1]": np.s_[0::-1], "z[:, 0]": np.s_[:, 0], "z [ :,+0, : ]": np.s_[:, 0, :],
        "z[..., 0]": np.s_[..., 0], "z[..., 0, :]": np.s_[..., 0, :], "z[:,0,...]": np.s_[:, 0],
    }  # fmt: skip
    for one, first in slices.items():
        for other, second in slices.items():
            is_same = np.array_equal(values[first], values[second])
            assert (field_key(one) == field_key(other)) == is_same, (one, other)


@pytest.mark.parametrize("name", ["z[:, 0]", "/z[0:, 0, :]"])
def test_a_target_is_fed_back_however_it_is_spelt(name, tmp_path):
    trainer = trained([name, "z[:, 1]"], ["z[:,0]"], rollout=3, residual=True)
    other = Z.copy()
    other[2:, 0] += 5
    write_h5(tmp_path / "b.h5", z=other)
    assert_array_equal(trainer.predict("a.h5", 3)[0], trainer.predict("b.h5", 3)[0])


@pytest.mark.parametrize("name", ["z", "z[:, -2]", "z[:, :1]", "z[::-1, 0]", "hard", "soft[:, 0]"])
def test_a_forcing_with_values_of_a_target_is_refused_in_a_rollout(name):
    with pytest.raises(InputError, match="would read their future") as refusal:
        trained([name, "t"], ["z[:,0]", "t"], valid_rollout=2, valid="a.h5")
    assert f"{name!r} holds values of the target 'z[:,0]'" in str(refusal.value)


def test_a_constant_may_be_the_first_frame_of_a_target_but_no_later_one():
    trained(["t", "t[0]"], ["t"], constants=["t[ 0 ]"], rollout=2)
    with pytest.raises(InputError, match="would read their future"):
        trained(["t", "t[-1]"], ["t"], constants=["t[-1]"], rollout=2)


def test_a_model_of_one_step_is_not_rolled_out_over_its_own_future(tmp_path, capsys):
    trainer = trained(["z", "t"], ["z[:,0]", "t"], out="run")
    opened = ShardedDataset("a.h5", [Field(name, steps=range(2)) for name in "zt"])
    for data in ("a.h5", opened):
        with pytest.raises(InputError, match="would read their future"):
            trainer.predict(data, 2)
    write_h5(tmp_path / "b.h5", height=Z, t=T)
    assert predict("--data", "b.h5", "--inputs", "height", "t", "--rollout", 2) == 2
    assert "'height' holds values of the target 'height[:,0]'" in capsys.readouterr().err


def test_a_forecast_starts_from_fields_of_other_names_or_from_a_region(tmp_path, capsys):
    trainer = trained(["t", "land"], ["t"], constants=["land"], residual=True, out="run")
    whole = trainer.predict("a.h5", 3)
    write_h5(tmp_path / "b.h5", **{"2t": T, "lsm": LAND})
    given = ("--data", "b.h5", "--rollout", 3, "--inputs")
    assert_allclose(predicted(*given, "2t", "lsm"), whole, atol=1e-5)
    part = predicted(*given, "2t[8:, :2, 1:4]", "lsm[:2, 1:4]")
    assert_allclose(part, whole[8:, :, :2, 1:4], atol=1e-5)
    restored = DistributedTrainer.restore("run", inputs=["2t", "lsm"])
    assert_allclose(restored.predict("b.h5", 3), whole, atol=1e-5)
    assert predict("--data", "a.h5", "--inputs", "land", "t") == 2
    assert "in the order t land" in capsys.readouterr().err


def test_the_newest_analysis_needs_only_its_forcings_for_the_steps_ahead(tmp_path):
    write_h5(tmp_path / "now.h5", z=Z[4:6], t=T[4:6])
    alone, forced = trained(["t"], ["t"]), trained(["t", "z"], ["t"])
    assert_allclose(alone.predict("now.h5", 4), alone.predict("a.h5", 4)[4:5], atol=1e-5)
    with pytest.raises(InputError, match="needs 5 steps of 'z', and the data has 2"):
        forced.predict("now.h5", 4)
    ahead = np.concatenate([T[4:6], np.full((3, 4, 6), np.nan)])
    write_h5(tmp_path / "ahead.h5", z=Z[4:9], t=ahead)
    assert_allclose(forced.predict("ahead.h5", 4), forced.predict("a.h5", 4)[4:5], atol=1e-5)
