"""Files that say different things of a field, that are there twice, or that are not all there."""

import os
import signal
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest

from hpctrain import InputError
from hpctrain.data import ShardedDataset, ShardWriter
from tests.packing import packing, table
from tests.reading import read_one
from tests.support import python, write_h5

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def pack(tmp_path, monkeypatch, capsys):
    return packing(tmp_path, monkeypatch, capsys)


def named_columns(folder, *names_in_files):
    for rank, names in enumerate(names_in_files):
        with ShardWriter(folder, rank=rank, attrs={"x_columns": list(names)}) as writer:
            writer.append(x=[[ord(name.lower()) for name in names]] * 50)
    return folder


@pytest.mark.parametrize("budget", [600, "1MiB"])
def test_columns_take_the_order_of_the_first_file(tmp_path, budget):
    found = read_one(named_columns(tmp_path, "abc", "cab", "BCA"), "x", budget=budget)
    assert found.tolist() == [list(b"abc")] * 150


def test_other_columns_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"has the columns d, a, b, but .* has c, a, b"):
        ShardedDataset(named_columns(tmp_path / "other", "abc", "abd"), "x")
    with pytest.raises(InputError, match=r"has the columns c, d, but .* has a, b"):
        ShardedDataset(named_columns(tmp_path / "renamed", "ab", "cd"), "x")


def in_units(folder, *units):
    for number, unit in enumerate(units):
        with h5py.File(write_h5(folder / f"{number}.h5", v=[1.0]), "a") as file:
            file["v"].attrs["units"] = unit
    return folder


@pytest.mark.parametrize(
    "units", [("m/s", "m s-1", "metres second**-1"), ("K", "", "kelvin"), ("1", "kg kg-1", "-")]
)
def test_spellings_of_one_unit_agree(tmp_path, units):
    assert len(ShardedDataset(in_units(tmp_path, *units), "v")) == 3


@pytest.mark.parametrize("units", [("m", "km"), ("K", "degC"), ("m/s", "m s"), ("mm", "Mm")])
def test_other_units_are_refused(tmp_path, units):
    with pytest.raises(
        InputError, match=rf"2\.h5 is in '{units[1]}', but .*1\.h5 is in '{units[0]}'"
    ):
        ShardedDataset(in_units(tmp_path, "", *units), "v")


def test_units_that_are_not_understood_must_be_spelt_alike(tmp_path):
    with pytest.raises(InputError, match=r"is in 'days since 2001', but .* 'days since 2000'"):
        ShardedDataset(in_units(tmp_path, "days since 2000", "days since 2001"), "v")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_is_known_under_any_name(tmp_path, pack, link):
    link(write_h5(tmp_path / "data" / "a.h5", v=[1]), "data/b.h5")
    for paths in ("data", ["data/a.h5", "data/../data/a.h5"]):
        with pytest.raises(InputError, match=r"a\.h5 is given 2 times \(also as "):
            ShardedDataset(paths, "v")
    link(table("a,b\n1,2\n"), "u.csv")
    assert "t.csv is given 2 times" in pack.refusal("t.csv", "u.csv")


def test_a_virtual_dataset_is_not_read_beside_its_sources(tmp_path):
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource(write_h5(tmp_path / "part.h5", v=[1, 2]), "v", (2,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    with pytest.raises(InputError, match=r"all\.h5 takes its rows from .*part\.h5"):
        ShardedDataset(tmp_path, "v")


KILLED_PACK = """
import glob, os, signal, sys
from hpctrain.cli.main import main

def kill_halfway(event, _):
    if event == "os.rename" and len(glob.glob("out/*.h5")) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_halfway)
main(["pack", "t.csv", "--shard_rows", "1", "--out", "out"])
"""


def test_the_shards_of_a_killed_pack_are_never_taken_for_all(pack):
    table("a,b\n" + "1,2\n" * 5)
    python("-c", KILLED_PACK, status=-signal.SIGKILL)
    for paths in ("out", "out/*.h5"):
        with pytest.raises(InputError, match="out holds only some of its shards"):
            ShardedDataset(paths)
    Path("out/.pack.replaced").rmdir()  # as in a copy that leaves hidden files out
    with pytest.warns(UserWarning, match="out lacks 3 of its shards"):
        ShardedDataset("out")


def test_paths_that_cannot_lead_to_a_file(pack):
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    causes = {"~no_such_user/a.h5": "home of a user", "loop": "loop", "pipe": "is a pipe"}
    for path, cause in {**causes, "a\0": "cannot be the name", 3: "not a path"}.items():
        with pytest.raises(InputError, match=cause):
            ShardedDataset(path)
    table("a,b\n1,2\n")
    for path, cause in causes.items():
        assert cause in pack.refusal(path)
        assert path.partition("/")[0] in pack.refusal("t.csv", out=path)


@pytest.mark.parametrize(
    "units", [("m/s", "ms-1"), ("kg/m2 s", "kg m-2 s-1"), ("K", "none"), ("kg kg-1", "mol/mol")]
)
def test_units_that_may_or_may_not_be_the_same_are_refused(tmp_path, units):
    with pytest.raises(InputError, match="Convert one, or correct"):
        ShardedDataset(in_units(tmp_path, *units), "v")


def test_a_link_to_another_match_of_a_pattern_is_not_read_again(tmp_path):
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        file.update({"run1/v": [1.0], "run2/v": [2.0], "kept/run3/v": [3.0]})
        file.update(latest=h5py.SoftLink("/run2"), third=h5py.SoftLink("kept/run3"))
    (batch,) = ShardedDataset(tmp_path, "*/v").batches(9, shuffle=False)
    assert batch["*/v"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_pandas_times_have_a_unit_and_may_be_missing(tmp_path, layout):
    import pandas as pd

    for unit in ("s", "ns"):
        frame = pd.DataFrame({"t": pd.to_datetime(["1970-01-02", None]).as_unit(unit)})
        with warnings.catch_warnings(action="ignore"):  # PyTables warns that it writes pickles
            frame.to_hdf(tmp_path / f"{unit}.h5", key="df", format=layout)
    (batch,) = ShardedDataset(tmp_path / "s.h5", "df:t").batches(9, shuffle=False)
    np.testing.assert_equal(batch["df:t"], [86400, np.nan])
    with pytest.raises(InputError, match=r"is in 's', but .* is in 'ns'"):
        ShardedDataset(tmp_path, "df:t")


def test_anndatas_raw_genes_are_matched_and_its_masks_are_heeded(tmp_path):
    import anndata
    import pandas as pd

    for number, (genes, counts) in enumerate([("abc", [1.0, 2, 3]), ("cba", [3.0, 2, 1])]):
        cells = anndata.AnnData(np.array([counts]), var=pd.DataFrame(index=[*genes]))
        cells.raw, cells.obs["n"] = cells.copy(), pd.array([None], dtype="Int64")
        cells.write_h5ad(tmp_path / f"{number}.h5ad")
    (batch,) = ShardedDataset(tmp_path, "raw/X").batches(9)
    assert batch["raw/X"].tolist() == [[1, 2, 3]] * 2
    with pytest.raises(InputError, match="has missing values"):
        ShardedDataset(tmp_path, "obs/n/values")
