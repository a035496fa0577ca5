"""Stored files of older formats are read as today's."""

import json
import shutil

import pytest

from hpctrain import DistributedTrainer
from hpctrain.runs import checkpoints, upgrade
from tests.support import ROOT
from tests.training import assert_close, flat

FORMATS = ROOT / "tests" / "formats"
VERSIONS = range(1, upgrade.CHECKPOINT_FORMAT + 1)


def checkpoint_of(version):
    return checkpoints.read(FORMATS / f"{version}/interrupted/checkpoints/step-000000013.pt")


@pytest.mark.parametrize("version", VERSIONS)
def test_an_upgraded_checkpoint_has_the_keys_of_a_new_one(version, tmp_path):
    DistributedTrainer(train=FORMATS / "1/shards", epochs=1, out=tmp_path, report=False).fit()
    (path,) = tmp_path.glob("checkpoints/*.pt")
    old, new = checkpoint_of(version), checkpoints.read(path)
    assert old.keys() == new.keys()
    assert old["model"].keys() == new["model"].keys()
    assert json.loads(old["progress"]).keys() == json.loads(new["progress"]).keys()


@pytest.mark.parametrize("version", [3, 4])
def test_a_run_resumes_in_the_middle_of_a_pass(version, tmp_path):
    """expected.json holds the results of the same run without an interruption."""
    kept = shutil.copytree(FORMATS / str(version), tmp_path / "kept")
    expected = json.loads((kept / "expected.json").read_text())
    trainer = DistributedTrainer.restore(kept / "interrupted", train=FORMATS / "1/shards")
    assert_close(trainer.fit()["valid_loss"], expected["valid_loss"])
    assert_close(flat(trainer.model), expected["weights"])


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
