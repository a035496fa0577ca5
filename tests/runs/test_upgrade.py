"""Stored files of older formats are read as today's."""

import json
import shutil

import pytest
import xarray as xr

from hpctrain import DistributedTrainer, InputError, load_model
from hpctrain.runs import checkpoints, upgrade
from tests.support import ROOT
from tests.training import assert_close, flat

FORMATS = ROOT / "tests" / "formats"
VERSIONS = range(1, upgrade.CHECKPOINT_FORMAT + 1)


def checkpoint_of(version):
    return checkpoints.read(max(FORMATS.glob(f"{version}/interrupted/checkpoints/step-*.pt")))


@pytest.mark.parametrize("version", VERSIONS)
def test_an_upgraded_checkpoint_has_the_keys_of_a_new_one(version, tmp_path):
    DistributedTrainer(train=FORMATS / "1/shards", epochs=1, out=tmp_path, report=False).fit()
    (path,) = tmp_path.glob("checkpoints/*.pt")
    old, new = checkpoint_of(version), checkpoints.read(path)
    assert old.keys() == new.keys()
    assert old["model"].keys() == new["model"].keys()
    assert json.loads(old["progress"]).keys() == json.loads(new["progress"]).keys()


@pytest.mark.parametrize(
    ("version", "run"), [("3", "interrupted"), ("4", "interrupted"), ("4", "sharded-interrupted")]
)
def test_a_stored_run_resumes_in_the_middle_of_a_pass(tmp_path, version, run):
    """expected.json holds the results of the same run, unsharded and without an interruption."""
    kept = shutil.copytree(FORMATS / version, tmp_path / "kept")
    expected = json.loads((kept / "expected.json").read_text())
    trainer = DistributedTrainer.restore(kept / run, train=FORMATS / "1/shards")
    assert_close(trainer.fit()["valid_loss"], expected["valid_loss"])
    assert_close(flat(trainer.model), expected["weights"])


def test_a_stored_run_that_followed_its_data_resumes_with_its_record_of_files(tmp_path):
    kept = shutil.copytree(FORMATS / "5", tmp_path / "kept")
    expected = json.loads((kept / "expected.json").read_text())
    trainer = DistributedTrainer.restore(kept / "interrupted", train=kept / "shards")
    assert_close(trainer.fit()["valid_loss"], expected["valid_loss"])
    assert_close(flat(trainer.model), expected["weights"])


@pytest.mark.parametrize("optimizer", ["soap", "lbfgs"])
def test_the_stored_state_of_an_optimizer_resumes(tmp_path, optimizer):
    kept = shutil.copytree(FORMATS / "5", tmp_path / "kept")
    trainer = DistributedTrainer.restore(kept / optimizer, train=kept / "shards")
    trainer.fit()
    expected = json.loads((kept / "expected.json").read_text())[optimizer]
    assert_close(flat(trainer.model), expected, 1e-8)


def test_a_model_of_version_4_is_put_together_from_the_shares_of_two_ranks():
    expected = json.loads((FORMATS / "4/expected.json").read_text())["weights"]
    assert_close(flat(load_model(FORMATS / "4/sharded-finished")), expected)


def test_a_model_of_version_3_keeps_its_code_its_coordinates_and_its_land(tmp_path):
    """The run is signed with another key than the tests', so its copy of the code is named."""
    run, data = FORMATS / "3/forecaster", FORMATS / "3/sea.cdf"
    (copy,) = run.glob("code/*/net.py")
    expected = json.loads((FORMATS / "3/expected.json").read_text())["forecast"]
    trainer = DistributedTrainer.restore(run, model=f"{copy}:net")
    assert_close(trainer.predict(data, rollout=2), expected)
    xr.load_dataset(data).assign_coords(level=[700, 300]).to_netcdf(tmp_path / "other.nc")
    with pytest.raises(InputError, match="850"):
        trainer.predict(tmp_path / "other.nc")


def test_a_resumed_run_keeps_a_default_that_has_changed_since(tmp_path, monkeypatch):
    """Both runs stand for ones that began when the default of clip_grad was 0.01."""
    settings = {"train": FORMATS / "1/shards", "report": False, "epochs": 2}
    expected = DistributedTrainer(clip_grad=0.01, **settings).fit()
    monkeypatch.setitem(upgrade.FORMER_DEFAULTS, "clip_grad", 0.01)
    for name in ("stores it", "began before the setting"):
        DistributedTrainer(clip_grad=0.01, out=tmp_path / name, **settings | {"epochs": 1}).fit()
        if name == "began before the setting":
            stored = json.loads((file := tmp_path / name / "run.json").read_text())
            del stored["identity"]["clip_grad"]
            file.write_text(json.dumps(stored))
        resumed = DistributedTrainer(out=tmp_path / name, **settings).fit()
        assert resumed["train_loss"] == expected["train_loss"]
    assert DistributedTrainer(**settings).fit()["train_loss"] != expected["train_loss"]
