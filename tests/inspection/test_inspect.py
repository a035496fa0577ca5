"""`hpctrain inspect` describes files as h5py sees them, and suggests flags that fit them."""

import re
import shlex

import h5py
import numpy as np
import pytest

from hpctrain.cli.main import main
from tests.support import hpctrain, numbered_shards, shared, write_h5


@pytest.fixture
def inspect(capsys):
    def output(*words):
        assert main(["inspect", *map(str, words)]) == 0
        return capsys.readouterr().out

    return output


def cells(output, field):
    (line,) = (line for line in output.splitlines() if line.startswith(f"  {field}  "))
    return re.split(r"\s{2,}", line.strip())[1:]


def suggestion(output):
    """The suggested flags between --train and --out, as a shell would split them."""
    words = shlex.split(re.search(r"hpctrain fit (.*)", output)[1])
    return " ".join(words[words.index("--inputs") : words.index("--out")])


def test_a_folder_is_summed_up_and_a_damaged_shard_is_named(tmp_path):
    numbered_shards(tmp_path, [1200, 0, 300], chunk=100)
    (tmp_path / "part3.h5").write_text("damaged")
    done = hpctrain("inspect", tmp_path, status=2)
    assert cells(done.stdout, "x") == ["1,500 x 2", "float64", "100 x 2", "gzip"]
    assert suggestion(done.stdout) == "--inputs x --targets y"
    assert "1,500 rows" in done.stdout and "Warning" not in done.stdout
    assert "part3.h5 is not an HDF5 file" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("shards", "flags"),
    [
        (
            [{"X": np.ones((4, 3)), "w": np.ones(4), "label": np.ones(4), "ids": [b"a"] * 4}],
            "--inputs X --targets label --weights w",
        ),
        ([{"a": np.ones((3, 9)), "b": np.ones((1, 9))}], "--inputs a --targets b --row_axis -1"),
        ([{"u": np.ones((9, 4))}], "--inputs u --targets u --window 1 1"),
        (
            [{"x": np.ones((4, n)), "y": np.ones(4)} for n in (2, 3)],
            "--inputs x --targets y --pad x",
        ),
        (
            [{"xyz": np.ones((6, 3)), "atoms": [2, 4], "energy": [0.5, 1.5]}],
            "--inputs xyz --targets energy --lengths xyz=atoms",
        ),
        (
            [
                {
                    f"mol{n}/{name}": np.ones(shape)
                    for n in (2, 3)
                    for name, shape in {"xyz": (5, n, 3), "z": n, "energy": 5}.items()
                }
            ],
            "--inputs mol*/xyz mol*/z --targets mol*/energy --constants mol*/z",
        ),
    ],
)
def test_the_flags_follow_the_layout(tmp_path, inspect, shards, flags):
    for number, datasets in enumerate(shards):
        write_h5(tmp_path / f"{number}.h5", **datasets)
    assert suggestion(inspect(tmp_path)) == flags


def test_shards_that_disagree_get_the_cause_and_no_flags(tmp_path, inspect):
    write_h5(numbered_shards(tmp_path, [3, 3]) / "part1.h5", x=np.ones((3, 2, 2)), y=[1, 2, 3])
    output = inspect(tmp_path)
    assert "part1.h5 have (2, 2)" in output and "hpctrain fit" not in output


def test_chunks_that_are_too_large_or_too_small(tmp_path, inspect):
    large, small = (numbered_shards(tmp_path / str(n), [4000], chunk=n) for n in (4000, 2))
    assert "Warning" not in inspect(large)
    warning = r"Warning: .*chunks of 4,000 rows.*Raise memory_budget to (.*), or .*hpctrain pack"
    enough = re.search(warning, inspect(large, "--memory_budget", "100KiB"))[1]
    assert "Warning" not in inspect(large, "--memory_budget", enough)
    assert re.search(r"'x' has chunks of only 32 B.*hpctrain pack", inspect(small))


def test_long_lists_are_cut_and_loops_of_links_end(tmp_path, inspect):
    path = write_h5(tmp_path / "a.h5", **{f"g/v{number}": [1] for number in range(45)})
    with h5py.File(path, "a") as file:
        file["g/up"] = h5py.SoftLink("/")
    assert "and 5 more, which --all lists" in inspect(path)
    assert cells(inspect(path, "--all"), "g/v44") == ["1", "int64", "-", "-"]
    assert "No field holds rows" in inspect(write_h5(tmp_path / "empty.h5"))


def test_the_public_files(inspect):
    folder = shared("data/hdf5")
    output = inspect(folder)
    assert cells(output, "*/conformations") == ["1,428 x 2 x 3", "float32", "-", "-", "28 datasets"]
    assert cells(output, "label")[:2] == ["20 x 1", "float32, uint8"]
    assert cells(output, "CompoundChunked:d_name")[:2] == ["6 x 5 x 10", "int16 big-endian"]
    assert "unpacked to float64" in cells(output, "air")[-1]
    assert "filter lzo (305)" in output and "Therm_6_2_000001.h5, which is missing" in output
    assert suggestion(inspect(folder / "matlab73_array.mat")).endswith("--row_axis -1")
    noy = suggestion(inspect(folder / "netcdf4_cmip6_noy.nc"))
    assert noy == (
        "--inputs noy --targets noy --window 2 1 --series true --grid_axes 1 --residual true "
        "--nan_as_missing true"
    )
