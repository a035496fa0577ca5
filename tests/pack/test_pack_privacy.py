"""No other file's content is copied unasked, and private shards stay private."""

import h5py
import numpy as np
import pandas as pd
import pytest

from hpctrain import InputError
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from tests.support import write_h5

SECRET = np.arange(4.0) + 700


def point(path, name, target, how):
    write_h5(target, v=SECRET)
    with h5py.File(path, "a") as file:
        file.pop(name, None)
        if how == "link":
            file[name] = h5py.ExternalLink(str(target), "v")
        else:
            layout = h5py.VirtualLayout((4,), float)
            layout[:] = h5py.VirtualSource(target, "v", (4,))
            file.create_virtual_dataset(name, layout)


def pack(source, *flags):
    """The packed fields, or None after a refusal."""
    out = source.parent.with_name("shards")
    if main(["pack", str(source), "--out", str(out), *flags]):
        return None
    with h5py.File(next(out.glob("*.h5"))) as file:
        return {name: values[()].tolist() for name, values in file.items()}


@pytest.fixture
def sent(tmp_path):
    return write_h5(tmp_path / "inbox/sent.h5", x=np.zeros(4), y=np.ones(4))


@pytest.mark.parametrize("how", ["link", "virtual"])
def test_a_field_from_another_folder_is_copied_only_if_it_is_named(sent, tmp_path, capsys, how):
    point(sent, "ids", tmp_path / "home/private.h5", how)
    assert pack(sent).keys() == {"x", "y"}
    assert "name it with --ids" in "".join(capsys.readouterr())
    assert pack(sent, "--ids", "ids")["ids"] == SECRET.tolist()
    point(sent, "x", tmp_path / "home/other.h5", how)
    assert pack(sent) is None and "other.h5, outside its folder" in capsys.readouterr().err
    assert pack(sent, "--inputs", "x")["x"] == SECRET.tolist()


@pytest.mark.parametrize("how", ["link", "virtual"])
def test_sources_within_the_folder_need_no_flag_unless_they_lead_out(sent, tmp_path, how):
    point(sent, "x", part := sent.parent / "raw/part.h5", how)
    assert pack(sent)["x"] == SECRET.tolist()
    part.symlink_to(part.rename(tmp_path / "private.h5"))
    assert pack(sent) is None


def test_external_storage_is_never_read(sent, tmp_path, capsys):
    (notes := tmp_path / "notes.txt").write_text("hushhush")
    with h5py.File(sent, "a") as file:
        file.create_dataset("ids", (4,), "S2", external=[(str(notes), 0, 8)])
    assert pack(sent, "--ids", "ids") is None
    assert "external storage in" in capsys.readouterr().err
    table = sent.with_name("table.h5")
    pd.DataFrame({"a": [1.0], "b": [2.0]}).to_hdf(table, key="df")
    with h5py.File(table, "a") as file:
        for name in ("axis0", "block0_items"):
            del file["df"][name]
            file["df"].create_dataset(name, (2,), "S4", external=[(str(notes), 0, 8)])
    main(["inspect", str(table)])
    assert pack(table) is None
    said = "".join(capsys.readouterr())
    assert "from another file" in said and "hush" not in said


def test_a_coordinate_from_another_folder_is_refused(sent, tmp_path):
    point(sent, "time", tmp_path / "home/private.h5", "virtual")
    with h5py.File(sent, "a") as file:
        file["time"].make_scale()
        file["x"].dims[0].attach_scale(file["time"])
    with pytest.raises(InputError, match=r"coordinate '/?time' comes from another folder"):
        ShardedDataset(sent, Field("x", steps=range(2)))


def test_new_shards_are_as_private_as_those_that_they_replace(sent, tmp_path):
    pack(sent, "--shard_rows", "2")
    max(tmp_path.glob("shards/*.h5")).chmod(0o600)
    pack(sent, "--shard_rows", "1")
    assert [shard.stat().st_mode & 0o777 for shard in tmp_path.glob("shards/*.h5")] == [0o600] * 4
