"""Windows over time: across files, around gaps, on grids that disagree, and as patches."""

import warnings
from itertools import pairwise

import h5py
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from hpctrain import InputError
from hpctrain.base.collectives import Alone
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.forecasting import croppable, cropped, frame_shape_of
from hpctrain.data.grids import Crop, Grid
from tests.support import write_h5
from tests.weather import everything, save, save_pieces, weather, windows

T3 = {"t": Field("t", steps=range(3))}


@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=4),
    series=st.booleans(),
    stride=st.integers(1, 5),
    dilation=st.integers(1, 3),
    budget=st.sampled_from([300, 2000, 10**6]),
    ranks=st.integers(1, 3),
    readers=st.integers(0, 2),
)
def test_an_epoch_gives_every_window_once_on_any_ranks(
    scratch, lengths, series, stride, dilation, budget, ranks, readers
):
    folder, edges = scratch(), np.cumsum([0, *lengths])
    values = np.arange(edges[-1] * 2.0).reshape(-1, 2)
    for number, length in enumerate(lengths):
        write_h5(folder / f"{number}.h5", u=values[edges[number] :][:length], c=number)
    now, following = range(0, 2 * dilation, dilation), range(2 * dilation, 2 * dilation + 1)
    stretches = [(0, edges[-1])] if series else pairwise(edges)
    starts = [s for first, stop in stretches for s in range(first, stop - following[0], stride)]
    if not starts:
        return
    fields = {
        "x": Field("u", steps=now),
        "y": Field("u", steps=following),
        "c": Field("c", constant=True),
    }
    with warnings.catch_warnings(action="ignore"):
        data = ShardedDataset(folder, fields, memory_budget=budget, series=series, stride=stride)
        whole = everything(data, shuffle=True, seed=3)
        views = [data.batches(7, seed=3, rank=r, size=ranks, readers=readers) for r in range(ranks)]
        parts = [part for step in zip(*views, strict=True) for part in step]
        late = list(data.batches(7, seed=3, start=1))
    assert sorted(whole["index"]) == list(range(len(starts)))
    starts = np.array(starts)[whole["index"]]
    assert_array_equal(whole["x"], windows(values, starts, now))
    assert_array_equal(whole["y"], windows(values, starts, following))
    assert_array_equal(whole["c"], edges.searchsorted(starts, "right") - 1)
    assert_array_equal(np.concatenate([part["x"] for part in parts]), whole["x"])
    assert [row for batch in late for row in batch.index] == whole["index"][7:].tolist()


@pytest.mark.parametrize(
    "time",
    [
        {},
        {"freq": "MS"},
        {"freq": "MS", "calendar": "noleap"},
        {"freq": "D", "calendar": "360_day"},
    ],
    ids=str,
)
def test_times_order_the_files_and_no_window_spans_a_gap(tmp_path, time):
    whole = weather(**time)
    kept = whole.drop_isel(time=[5, 14])
    with pytest.warns(UserWarning, match=r"part99.nc, time jumps before step 5, and in 1 more"):
        data = ShardedDataset(save_pieces(kept, tmp_path, [9, 13, 14]), T3, series=True)
    starts = [s for s in range(28) if not {5, 14} & set(range(s, s + 3))]
    assert_array_equal(everything(data)["t"], windows(whole.t, starts, range(3)))


def test_the_end_of_a_series_is_held_out_and_shares_no_step(tmp_path):
    whole = weather(100)
    data = ShardedDataset(save_pieces(whole, tmp_path, [30, 90]), T3, series=True)
    rest, held_out = data.split(0.2)
    assert_array_equal(everything(rest)["t"], windows(whole.t, range(78), range(3)))
    assert_array_equal(everything(held_out)["t"], windows(whole.t, range(80, 98), range(3)))
    with pytest.raises(InputError, match="leaves 1 steps for validation"):
        data.split(0.01)


@pytest.mark.parametrize("seed", range(4))
def test_a_long_trajectory_is_not_held_out_for_a_small_share(tmp_path, seed):
    for name, steps in {"long": 300, "short": 35}.items():
        write_h5(tmp_path / f"{name}.h5", t=np.zeros(steps))
    assert [len(part) for part in ShardedDataset(tmp_path, T3).split(0.1, seed)] == [298, 33]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (lambda: weather(start="2020-01-08"), "a.nc and .*b.nc overlap"),
        (lambda: weather(start="2021-01-01", calendar="noleap"), "standard calendar.*noleap"),
        (
            lambda: weather(start="2021-01-01").assign_coords(lon=np.arange(8) * 2.0),
            "lon 2 where .* has 2.5",
        ),
        (
            lambda: weather(start="2021-01-01").isel(time=slice(None, None, -1)),
            "time runs backwards",
        ),
    ],
)
def test_files_that_are_no_series_are_refused(tmp_path, second, words):
    save(weather(), tmp_path / "a.nc"), save(second(), tmp_path / "b.nc")
    with pytest.raises(InputError, match=words):
        ShardedDataset(tmp_path, T3, series=True)


def test_grids_are_turned_round_to_suit_the_first(tmp_path):
    whole, backwards = weather(), dict.fromkeys(("lat", "level"), slice(None, None, -1))
    save(whole.isel(time=slice(10)), tmp_path / "a.nc")
    save(whole.isel(time=slice(10, None), **backwards), tmp_path / "b.zarr")
    save(
        whole[["terrain"]].isel(lat=backwards["lat"]).rename(lat="latitude"),
        tmp_path / "static.cdf",
    )
    fields = {"z": Field("z", steps=range(2)), "map": Field("static.cdf::terrain", constant=True)}
    found = everything(ShardedDataset(tmp_path, fields, series=True))
    assert_array_equal(found["z"], windows(whole.z, range(29), range(2)))
    assert_array_equal(found["map"][-1], whole.terrain)
    level = everything(ShardedDataset([tmp_path / "a.nc", tmp_path / "b.zarr"], "z[:, 0]"))
    assert_array_equal(level["z[:, 0]"], whole.z.sel(level=850))


def test_files_and_axes_that_would_be_used_wrongly_are_named(tmp_path):
    save(weather().expand_dims(member=3), path := tmp_path / "members.nc")
    with pytest.raises(InputError, match="Set trajectory_axis to 0 and row_axis to 0"):
        ShardedDataset(path, T3)
    with pytest.raises(InputError, match=r"holds 3. Leave series out"):
        ShardedDataset(path, Field("t", trajectory_axis=0, steps=range(2)), series=True)
    with pytest.raises(InputError, match=r"none is time. Add it to constants"):
        ShardedDataset(save(weather(6), tmp_path / "a.nc"), T3 | {"map": "terrain"})
    with pytest.warns(UserWarning, match="Nothing is used of .*short.nc"):
        ShardedDataset([tmp_path / "a.nc", save(weather(2), tmp_path / "short.nc")], T3)


def test_a_step_is_held_once(tmp_path):
    """As copies, these windows would take twenty times the budget."""
    write_h5(tmp_path / "a.h5", u=np.ones((200, 1000)), map=np.ones(1000))
    fields = [Field("u", steps=range(25)), Field("map", constant=True)]
    assert not ShardedDataset(tmp_path, fields, memory_budget=1_700_000).streams


def bytes_read(work):
    before = psutil.Process().io_counters().read_chars
    work()
    return psutil.Process().io_counters().read_chars - before


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    values = np.random.default_rng(0).random((400, 64, 64), "f4")
    options = {"chunks": (1, 16, 16), "compression": "gzip", "compression_opts": 1}
    return write_h5(tmp_path_factory.mktemp("tiled") / "a.h5", options, u=values), values


def with_crop(data, size):
    data = croppable(data, Alone())
    return cropped(
        data, Crop(Grid.of({n: frame_shape_of(data, n) for n in data.shapes}, [0, 1], ["u"]), size)
    )


def test_only_the_chunks_that_are_needed_are_read(tiled):
    path, _ = tiled
    stored, small = path.stat().st_size, {"memory_budget": "3MB"}

    def share(data):
        return bytes_read(lambda: everything(data, shuffle=True)) / stored

    assert share(ShardedDataset(path, Field("u", steps=range(5)), **small)) < 1.4
    assert share(ShardedDataset(path, "u[:, :16]")) < 0.4
    assert share(ShardedDataset(path, "u[::4]")) < 0.4
    assert share(with_crop(ShardedDataset(path, "u", **small), (8, 8))) < 0.33


@pytest.mark.parametrize("size", [(4, 6), (60, 64)])
def test_patches_depend_on_the_seed_epoch_and_row_alone(tiled, size):
    path, values = tiled

    def patches(budget, **options):
        data = ShardedDataset(path, Field("u", steps=range(2)), memory_budget=budget)
        found = everything(with_crop(data, size), **{"shuffle": True} | options)
        return found["u"][found["index"].argsort()]

    first = patches("1GB")
    corners = [
        tuple(np.argwhere(values[row] == patch[0, 0, 0])[0]) for row, patch in enumerate(first)
    ]
    for row, (y, x) in list(enumerate(corners))[::20]:
        assert_array_equal(first[row], values[row : row + 2, y : y + size[0], x : x + size[1]])
    assert {y for y, _ in corners} >= {0, 64 - size[0]}
    assert_array_equal(patches("1MB", size=5, readers=1), first)
    assert not np.array_equal(patches("1GB", epoch=1), first)
    assert not np.array_equal(patches("1GB", seed=1), first)


@pytest.mark.parametrize("budget", ["1GB", "1MB"])
def test_a_rank_whose_last_batch_is_all_duplicates_gets_patches(tiled, budget):
    data = with_crop(
        ShardedDataset(tiled[0], Field("u", steps=range(2)), memory_budget=budget), (4, 6)
    )
    batches = data.batches(12, rank=2, size=3, allow_duplicates=True)  # the last has 3 rows
    assert {batch["u"].shape for batch in batches} == {(4, 2, 4, 6)}


_ITEMS = st.one_of(st.integers(-4, 3), st.slices(4).filter(lambda s: len(range(4)[s])))


@given(
    index=st.lists(_ITEMS, max_size=2),
    rows=st.sampled_from([slice(None), slice(1, None, 3)]),
    from_the_end=st.booleans(),
    chunks=st.sampled_from([None, (2, 1, 3, 2)]),
)
def test_a_slice_gives_what_numpy_gives(scratch, index, rows, from_the_end, chunks):
    values = np.arange(9 * 64).reshape(9, 4, 4, 4)
    index = [rows, *[...] * from_the_end, *index]
    parts = [
        [part.start, part.stop, part.step] if isinstance(part, slice) else [part] for part in index
    ]
    text = (
        ", ".join(":".join(map(str, part)) for part in parts)
        .replace("None", "")
        .replace("Ellipsis", "...")
    )
    data = ShardedDataset(
        write_h5(scratch() / "a.h5", {"chunks": chunks}, u=values), {"u": f"u[{text}]"}
    )
    assert_array_equal(everything(data)["u"], values[tuple(index)])


def test_a_name_that_exists_as_written_wins(tmp_path):
    path = write_h5(tmp_path / "a.h5", **{"u": np.ones((2, 2)), "u[0]": [5, 6], "a.h5::u": [7, 8]})
    found = everything(ShardedDataset(path, ["u[0]", "a.h5::u"]))
    assert (found["u[0]"].tolist(), found["a.h5::u"].tolist()) == ([5, 6], [7, 8])
    for field, words in {
        "u[:, 2]": "takes nothing of axis 1",
        "u[:, :, 0]": "too few axes",
        "u[::0]": "steps of 0",
        "b.h5::u": "Nor is there a file b.h5",
        "a.h5::u[0]": "add it to constants",
    }.items():
        with pytest.raises(InputError, match=words):
            ShardedDataset(path, field)


def test_constants_that_all_trajectories_share(tmp_path):
    constants = {"one": 2.5, "map": np.arange(12.0).reshape(3, 4), "each": [1, 2]}
    path = write_h5(tmp_path / "a.h5", u=np.zeros((2, 5, 3, 4)), **constants)
    fields = [Field(name, trajectory_axis=0, constant=True) for name in constants]
    found = everything(
        ShardedDataset(path, [*fields, Field("u", trajectory_axis=0, steps=range(4))])
    )
    assert (found["one"].tolist(), found["each"].tolist()) == ([2.5] * 4, [1, 1, 2, 2])
    assert_array_equal(found["map"][3], h5py.File(path)["map"])
