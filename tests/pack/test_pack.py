"""The command as a whole: choosing columns, weights, and care for the output folder."""

import csv
import os
import pty
import re
import shlex
import subprocess
import sys
import termios
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hpctrain.cli.main import main
from tests.packing import as_lists, packing, table
from tests.support import ROOT, shared, write_h5

TABLE = "name,a,b,c\np,1,2,3\nq,4,5,6\n"

pack = pytest.fixture(packing)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"x": [[1, 2], [4, 5]], "y": [[3], [6]]}),
        ("--targets A", {"x": [[2, 3], [5, 6]], "y": [[1], [4]]}),
        ("--inputs c a", {"x": [[3, 1], [6, 4]]}),
        ("--targets b --weights c", {"x": [[1], [4]], "y": [[2], [5]], "w": [[3], [6]]}),
    ],
)
def test_choice_of_columns(pack, flags, expected):
    assert as_lists(pack(table(TABLE), *flags.split())) == {**expected, "ids": ["p", "q"]}


def test_the_summary_and_the_shards_name_what_was_chosen(pack):
    pack(table(",id,a,b,note\n0,7,1,2,x\n1,8,3,4,y\n"))
    assert "x: float64 (2, 1): a\n  y: float64 (2, 1): b\n  ids: text (2,): id" in pack.said
    assert "Left out (not chosen): (column 1), note." in pack.said
    assert (list(pack.attrs["x_columns"]), list(pack.attrs["y_columns"])) == (["a"], ["b"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("t.csv --targets nam", "t.csv has no column 'nam'. Did you mean name?"),
        ("t.cvs", "t.cvs does not exist. Did you mean t.csv?"),
        ("t.csv --targets name", "name holds text"),
        ("t.csv t.csv", "given 2 times"),
        ("t.csv --inputs a b --targets b", "b is chosen more than once"),
        ("t.csv --targets a b c", "no spare column"),
        ("t.csv --inputs a --weights b", "--weights needs --targets"),
        ("t.csv --shard_size big", "'big' is not a size"),
        ("t.csv --row_axis 1", "--row_axis is for HDF5"),
        ("t.csv --encoding klingon", "unknown encoding"),
    ],
)
def test_bad_flags(pack, words, message):
    table(TABLE)
    assert message in pack.refusal(*words.split())


def test_later_tables_are_matched_by_name(pack):
    fields = pack(table(TABLE), table("C;B;A;Name\n9;8;7;r\n", "u.csv"))
    assert fields["x"].tolist() == [[1, 2], [4, 5], [7, 8]]
    assert "has d, which t.csv lacks" in pack.refusal(
        "t.csv", table("name,a,b,c,d\nr,1,2,3,4", "v")
    )


def test_tox21_has_weight_zero_where_a_label_is_missing(pack):
    source = shared("data/deepchem/tox21_descriptors.csv")
    with source.open() as file:
        cells = np.array(list(csv.reader(file))[1:])
    fields = pack(source, "--targets", "NR-*", "SR-*", "--shard_rows", 3000)
    labels = cells[:, 17:]
    assert_array_equal(fields["ids"], cells[:, 0])
    assert_array_equal(fields["x"], cells[:, 1:17].astype(float))
    assert_array_equal(fields["y"], labels == "1")
    assert_array_equal(fields["w"], labels != "")


def test_a_late_missing_target_gives_every_shard_weights(pack):
    rows = [f"{i / 7},{i}\n" for i in range(40_000)]
    rows[25_000] = "1,\n"
    fields = pack(table("a,b\n" + "".join(rows)), "--shard_rows", 5000, "--compression", "gzip")
    present = np.arange(40_000) != 25_000
    assert_array_equal(fields["w"][:, 0], present)
    assert_array_equal(fields["y"][:, 0], np.arange(40_000) * present)
    with h5py.File("out/shard-00000-00000.h5") as file:
        assert (file["w"].chunks, file["w"].compression) == (file["y"].chunks, "gzip")


def test_row_weights_and_missing_targets_multiply(pack):
    fields = pack(table("a,k,s,t\n1,0.1,,2\n2,3,4,NA\n"), "--targets", "s", "t", "--weights", "k")
    assert as_lists(fields) == {"x": [[1], [2]], "y": [[0, 2], [4, 0]], "w": [[0, 0.1], [3, 0]]}


def test_a_value_that_does_not_fit_dtype_is_refused(pack):
    message = pack.refusal(table("a,b\n1,2\n1e60,3\n"), "--dtype", "float32")
    assert "line 3: column a is infinite, or too large for float32" in message


def test_packing_again_replaces_all_earlier_shards_and_nothing_else(pack):
    pack(table(TABLE), "--shard_rows", 1)
    Path("out/.pack.0123.partial").mkdir()
    fields = pack(table("a,b\n7,8\n", "out/source.csv"))
    assert as_lists(fields) == {"x": [[7]], "y": [[8]]}
    assert {path.name for path in Path("out").iterdir()} == {"shard-00000-00000.h5", "source.csv"}


@pytest.mark.parametrize("packed_before", [False, True])
def test_a_late_failure_changes_nothing(pack, packed_before):
    if packed_before:
        pack(table(TABLE))
    late = table("a,b\n" + "0.123456789012,1\n" * 20_000 + ",1\n", "late.csv")
    assert "late.csv, line 20002: column a is empty" in pack.refusal(late, "--shard_rows", 4000)


@pytest.mark.parametrize("name", ["mine.h5", "shard-00000-00005.h5", "mine.dat"])
def test_a_folder_with_other_hdf5_files_is_refused(pack, name):
    write_h5(Path("out", name), x=[1])
    assert f"holds {name}, which pack did not write" in pack.refusal(table(TABLE))


def test_sources_are_never_replaced(pack):
    pack(table(TABLE))
    Path("links").mkdir()
    Path("links/a.h5").symlink_to("../out/shard-00000-00000.h5")
    for source in ("out", "out/shard-00000-00000.h5", "links"):
        assert f"would change {source}" in pack.refusal(source)
    assert "must be a folder" in pack.refusal("t.csv", out="t.csv")


def test_a_replacement_that_was_cut_short_is_reported(pack):
    Path("out/.pack.replaced").mkdir(parents=True)
    assert "delete out/.pack.replaced" in pack.refusal(table(TABLE))


def test_memory_does_not_grow_with_the_table(pack):
    def peak(rows):
        table("a,b\n" + f"0.{'3' * 300},1\n" * rows)
        tracemalloc.start()
        try:
            assert main(["pack", "t.csv", "--out", "out"]) == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30_000) < 1.2 * peak(3000)


def test_a_terminal_shows_progress(pack):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [sys.executable, "-m", "hpctrain", "pack", Path(table(TABLE)).absolute()]
    subprocess.run([*command, "--out", Path("out").absolute()], stderr=theirs, cwd=ROOT, check=True)
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        assert b"%|" in terminal.read(4096)


def test_the_documented_commands(pack):
    table("AT,PE\n1,2\n", "plant.csv")
    table("mol,mass,NR-a,NR-b\nm,1,0,\n", "assays.csv")
    np.save("features.npy", np.ones((4, 3)))
    np.save("labels.npy", np.ones(4))
    write_h5(Path("fields.h5"), **{"flow/u": np.ones((5, 6)), "drag": np.ones((1, 6))})
    shapes = []
    for line in re.findall(r"^(?:\$ )?hpctrain (.*)", (ROOT / "docs/packing.md").read_text(), re.M):
        assert main(shlex.split(line)) == 0
        with h5py.File("shards/shard-00000-00000.h5") as file:
            shapes.append((file["x"].shape, file["y"].shape))
    assert shapes == [((1, 1), (1, 1)), ((1, 1), (1, 2)), ((4, 3), (4,)), ((6, 5), (6, 1))]
