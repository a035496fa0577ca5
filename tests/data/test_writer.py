import re
import signal

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctrain.base.errors import InputError
from hpctrain.data.writer import ShardWriter
from tests.support import ROOT, python


def stored(folder, field):
    """Each shard's values, in the order of the shards' names."""
    parts = []
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as file:
            parts.append(file[field][:])
    return parts


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=6), st.integers(4, 40))
def test_any_appends_give_the_rows_in_order(tmp_path_factory, counts, shard_rows):
    folder = tmp_path_factory.mktemp("shards")
    x = np.random.default_rng(0).random((sum(counts) + 1, 5000))  # Six rows fill a chunk.
    with ShardWriter(folder, shard_rows=shard_rows) as writer:
        for rows in np.split(np.arange(len(x)), np.cumsum(counts)):
            writer.append(x=x[rows], n=rows)
    parts = stored(folder, "x")
    assert all(len(part) == shard_rows for part in parts[:-1])
    np.testing.assert_array_equal(np.concatenate(parts), x)
    np.testing.assert_array_equal(np.concatenate(stored(folder, "n")), np.arange(len(x)))
    assert writer.paths == sorted(folder.iterdir())


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_chunks_are_whole_rows_and_alike_for_all_fields(tmp_path, compression):
    with ShardWriter(tmp_path, shard_size="1MiB", compression=compression, attrs={"dt": 2}) as w:
        w.append(x=np.ones((200, 3, 32, 32), "f4"), y=np.ones(200, "i2"), ids=["a"] * 200)
    assert [len(part) for part in stored(tmp_path, "y")] == [84, 84, 32]
    with h5py.File(w.paths[0]) as file:
        assert dict(file.attrs) == {"hpctrain_format": 1, "dt": 2}
        assert [file[name].chunks for name in ("x", "y", "ids")] == [(21, 3, 32, 32), (21,), (21,)]
        assert (file["x"].dtype, file["y"].dtype) == ("f4", "i2")
        assert (file["x"].compression, file["x"].shuffle) == (compression, bool(compression))


def test_rows_are_copied_and_text_may_grow(tmp_path):
    state = np.zeros(1)
    with ShardWriter(tmp_path) as writer:
        for label in (["a"], np.array(["größer"]), np.array([b"bytes"])):
            state += 1
            writer.append(x=state, ids=label)
    assert stored(tmp_path, "x")[0].tolist() == [1, 2, 3]
    assert [text.decode() for text in stored(tmp_path, "ids")[0]] == ["a", "größer", "bytes"]


def test_a_shard_is_hidden_until_it_is_complete(tmp_path):
    with ShardWriter(tmp_path) as writer:
        writer.append(x=np.zeros((100_000, 2)))
        assert [name[0] for name in names(tmp_path)] == ["."]
        writer.flush()
        assert names(tmp_path) == ["shard-00000-00000.h5"]
    assert names(tmp_path) == ["shard-00000-00000.h5"]
    with pytest.raises(InputError, match="closed"):
        writer.append(x=np.zeros((1, 2)))


def test_an_error_keeps_only_finished_shards(tmp_path):
    with pytest.raises(ZeroDivisionError), ShardWriter(tmp_path, shard_rows=2) as writer:
        writer.append(x=[1, 2, 3])
        raise ZeroDivisionError
    assert names(tmp_path) == ["shard-00000-00000.h5"]


def test_a_killed_program_goes_on_after_its_finished_shards(tmp_path):
    program = (
        "import os, sys; from hpctrain.data.writer import ShardWriter\n"
        "writer = ShardWriter(sys.argv[1], rank=3, shard_rows=2)\n"
        "writer.append(x=[0, 1, 2, 3, 4]); os.kill(os.getpid(), 9)"
    )
    python("-c", program, tmp_path, status=-signal.SIGKILL, cwd=ROOT)
    with ShardWriter(tmp_path, rank=3) as writer:
        writer.append(x=[4, 5])
    assert [part.tolist() for part in stored(tmp_path, "x")] == [[0, 1], [2, 3], [4, 5]]


def test_writers_with_the_same_rank_overwrite_nothing(tmp_path):
    with ShardWriter(tmp_path) as outer, ShardWriter(tmp_path) as inner:
        outer.append(x=[2])
        inner.append(x=[1])
    assert [part.tolist() for part in stored(tmp_path, "x")] == [[1], [2]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": [[1, 2]]}, "earlier rows have x, ids"),
        ({"x": [[1, 2]], "ids": ["a", "b"]}, "x has 1, ids has 2"),
        ({"x": [[1, 2, 3]], "ids": ["a"]}, r"shape \(3,\).*shape \(2,\)"),
        ({"x": [[1.5, 2]], "ids": ["a"]}, "float64.*int64"),
        ({"x": [[1, 2]], "ids": [7]}, "int64.*text"),
        ({"x": [[1, 2]], "ids": "a"}, "first axis"),
        ({"x": [[1, 2]], "ids": [None]}, "numbers, or UTF-8 text"),
        ({"x": [[1, 2]], "ids": ["a\0b"]}, "NUL"),
    ],
)
def test_rows_that_do_not_fit_are_refused_and_do_no_harm(tmp_path, fields, message):
    with ShardWriter(tmp_path) as writer:
        writer.append(x=[[5, 6]], ids=["first"])
        with pytest.raises(InputError, match=message):
            writer.append(**fields)
    assert stored(tmp_path, "x")[0].tolist() == [[5, 6]]


@pytest.mark.parametrize("option", [{"rank": -1}, {"shard_rows": 0}, {"compression": "zip"}])
def test_bad_options_are_named(tmp_path, option):
    with pytest.raises(InputError, match=next(iter(option))):
        ShardWriter(tmp_path, **option)


def test_the_documented_simulation_on_three_ranks(tmp_path):
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/packing.md").read_text(), re.S)
    python("-c", program, ranks=3, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert names(tmp_path / "run") == [f"shard-0000{rank}-00000.h5" for rank in range(3)]
    for rank, x in enumerate(stored(tmp_path / "run", "x")):
        np.testing.assert_allclose(x[:, 0], np.repeat((rank + 1) * 0.9 ** np.arange(100), 10))
    assert stored(tmp_path / "run", "ids")[2][-1] == b"rank 2 step 99"
