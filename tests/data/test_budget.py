"""Whatever the layout, the reader gives h5py's values and keeps to its memory budget."""

import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from hpctrain.data import Field, ShardedDataset
from tests.data.test_formats import FILTERS, TYPES
from tests.support import write_h5

pytestmark = pytest.mark.filterwarnings("ignore:.*will be slow")

BUDGET = 2**21
QUICK_FILTERS = FILTERS[:-1]  # bzip2 takes seconds


@contextmanager
def within(budgets):
    """The block's peak, as Python and numpy count it, is at most so many budgets."""
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / BUDGET < budgets


def compare(data, expected, batch_size, **options):
    """Every row comes once, with the expected values."""
    seen = np.zeros(len(expected), np.uint8)
    for batch in data.batches(batch_size, **options):
        assert np.array_equal(batch["v"], expected[batch.index])
        seen[batch.index] += 1
    return seen


@st.composite
def layouts(draw):
    dtype = np.dtype(draw(st.sampled_from(TYPES)))
    row_shape = draw(st.sampled_from([(), (3,), (40,), (9, 11), (1500,), (4, 30, 20)]))
    row_bytes = dtype.itemsize * int(np.prod(row_shape))
    rows = int(BUDGET * draw(st.sampled_from([0.3, 0.99, 1.1, 3])) / (row_bytes + 24))
    axis = draw(st.integers(0, len(row_shape)))
    shape, options = [*row_shape[:axis], rows, *row_shape[axis:]], {}
    if draw(st.integers(0, 4)):
        chunks = [-(-length // draw(st.integers(1, 2))) for length in row_shape]
        chunks.insert(axis, min(rows, 1 + draw(st.sampled_from([2**13, 2**15])) // row_bytes))
        fill = draw(st.sampled_from([{}, {"fillvalue": dtype.type(1)}, {"fill_time": "never"}]))
        options = {"chunks": tuple(chunks), **draw(st.sampled_from(QUICK_FILTERS)), **fill}
    unwritten = draw(st.sampled_from([0, 0.4]))
    return SimpleNamespace(dtype=dtype, shape=shape, axis=axis, options=options, holes=unwritten)


@settings(max_examples=min(40, settings().max_examples), phases=[Phase.generate])
@given(layouts(), st.booleans(), st.integers(0, 1), st.sampled_from([0, 0.1, 0.5]))
def test_any_layout_equals_h5py_within_the_budget(scratch, layout, shuffle, readers, held_out):
    path, random = scratch() / "a.h5", np.random.default_rng(0)
    values = random.integers(0, 100, layout.shape).astype(layout.dtype)
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("v", layout.shape, layout.dtype, **layout.options)
        parts = list(stored.iter_chunks()) if stored.chunks else [...]
        for part in parts:  # Without the last chunk, the file might have been cut short.
            if part is parts[-1] or random.random() >= layout.holes:
                stored[part] = values[part]
    with h5py.File(path) as file:
        expected = np.moveaxis(file["v"][()], layout.axis, 0)
    batch_size = max(1, BUDGET // 64 // (expected[0].nbytes + 8))
    with within(1.5 if held_out else 1.2):  # A split lists its runs of rows beside the budget.
        data = ShardedDataset(path, Field("v", row_axis=layout.axis), memory_budget=BUDGET)
        parts = data.split(held_out) if held_out else [data]
        options = {"shuffle": shuffle, "readers": readers}
        seen = sum(compare(part, expected, batch_size, **options) for part in parts)
    assert (seen == 1).all()


def long_text(path):
    texts = np.array([f"{row:05}" * 200 for row in range(8000)], object)
    write_h5(path, {"dtype": h5py.string_dtype()}, v=texts)
    return Field("v"), texts


def short_trajectories(path, count=5000):
    values = np.arange(count * 3 * 2, dtype="f4").reshape(-1, 3, 2)
    write_h5(path, v=values)
    return Field("v", trajectory_axis=0, steps=range(3)), values


def distant_steps(path):
    values = np.arange(2100.0)[:, None] * np.ones(250)
    write_h5(path, v=values)
    windows = sliding_window_view(values, 2001, axis=0)[..., ::1000]
    return Field("v", steps=range(0, 2001, 1000)), windows.swapaxes(1, 2)


def one_member_of_wide_records(path):
    table = np.zeros(8000, [("wanted", "f4"), ("other", "f8", 100)])
    table["wanted"] = np.arange(len(table))
    write_h5(path, v=table)
    return Field("v:wanted"), table["wanted"]


def variable_lengths(path):
    values = np.arange(1.0, 501)[:, None] * (np.arange(1200) < 1194 + np.arange(500)[:, None] % 7)
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("v", (len(values),), h5py.vlen_dtype("f8"))
        for number, row in enumerate(values):
            stored[number] = row[row > 0]
    return Field("v"), values


def packed_bytes(path):
    values = np.random.default_rng(0).integers(0, 100, (4000, 100), "i1")
    with h5py.File(write_h5(path, v=values), "a") as file:
        file["v"].attrs["scale_factor"] = 0.5
    return Field("v"), values * 0.5


@pytest.mark.parametrize(
    ("case", "batch_size"),
    [
        (long_text, 16),
        (short_trajectories, 256),
        (distant_steps, 1),
        (one_member_of_wide_records, 256),
        (variable_lengths, 2),
        (packed_bytes, 16),
    ],
)
def test_rows_that_cost_more_than_their_shape_says(tmp_path, case, batch_size):
    field, expected = case(tmp_path / "a.h5")
    with within(1.5):
        data = ShardedDataset(tmp_path / "a.h5", {"v": field}, memory_budget=BUDGET)
        seen = compare(data, expected, batch_size)
    assert (seen == 1).all()


def test_blocks_hold_several_trajectories_if_those_are_very_many(tmp_path):
    field, expected = short_trajectories(tmp_path / "a.h5", 17_000)
    parts = ShardedDataset(tmp_path / "a.h5", {"v": field}, memory_budget="256KiB").split(0.1)
    assert (sum(compare(part, expected, 256) for part in parts) == 1).all()


@pytest.mark.parametrize("fraction", [0.2, 0.8])
def test_a_part_that_has_no_room_to_be_kept_is_shuffled_as_if_it_had(tmp_path, fraction):
    path = write_h5(tmp_path / "a.h5", v=(values := np.arange(8000.0).reshape(-1, 8)))
    tight, roomy = (
        min(ShardedDataset(path, "v", memory_budget=budget).split(fraction), key=len)
        for budget in (40_000, BUDGET)
    )
    assert tight.streams and not roomy.streams
    assert compare(tight, values, 17).sum() == 200
    for rank in range(3):
        found, expected = (
            [batch.index.tolist() for batch in part.batches(18, start=2, rank=rank, size=3)]
            for part in (tight, roomy)
        )
        assert found == expected
