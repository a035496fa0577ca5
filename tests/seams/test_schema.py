"""Every loader describes its data truly, and gives each row once on any number of ranks."""

import importlib.util
import inspect
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from hpctrain import TrainDataBase
from hpctrain.base.collectives import Alone
from hpctrain.base.errors import InputError
from hpctrain.base.shapes import first_misfit
from hpctrain.data import Field, ShardedDataset, ShardWriter
from hpctrain.integrations.deepchem.loader import DeepChemLoader, DeepChemShards
from hpctrain.loaders.batching import Batching
from hpctrain.loaders.indexed import ArrayLoader, DatasetLoader, whole_arrays
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import Conversion, FieldRoles
from hpctrain.loaders.own_batches import OwnBatchLoader
from hpctrain.loaders.ragged import RaggedRows
from hpctrain.loaders.randomness import generator_states
from hpctrain.loaders.schema import VARIES, Schema
from hpctrain.loaders.shards import ShardLoader
from tests.support import unavailable

ROWS, COLUMNS = 11, ["a", "b", "c"]
X = np.arange(ROWS * 3.0).reshape(ROWS, 3)
Y = np.arange(ROWS)
W = np.linspace(1, 2, ROWS)
ROLES = FieldRoles(("x",), ("y",), ("w",))
BATCHING = Batching(ROLES, Conversion(torch.float32), torch.device("cpu"), size=4)


def write(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def files(folder):
    write(folder / "1.h5", x=X[:7], y=Y[:7], w=W[:7])
    write(folder / "2.h5", x=X[7:], y=Y[7:], w=W[7:])
    return ShardLoader(ShardedDataset(folder, ["x", "y", "w"]), BATCHING)


def tables(folder):
    with ShardWriter(folder, attrs={"x_columns": COLUMNS}) as writer:  # as `pack` names the columns
        writer.append(x=X, y=Y, w=W)
    return ShardLoader(ShardedDataset(folder, ["x", "y", "w"]), BATCHING)


def arrays(_):
    return ArrayLoader(whole_arrays(ROLES.split((X, torch.tensor(Y), W))), BATCHING, None)


def data_frames(_):
    members = {"x": pd.DataFrame(X, columns=COLUMNS), "y": Y, "w": W}
    return ArrayLoader(whole_arrays(ROLES.split(members)), BATCHING, None)


def dataset(_):
    return DatasetLoader(list(zip(X, Y, W, strict=True)), BATCHING, None)


class OwnBatches(TrainDataBase):
    n = ROWS

    def sample(self, batch_size, max_n=None):
        for start in range(0, max_n or ROWS, batch_size):
            rows = slice(start, min(start + batch_size, max_n or ROWS))
            yield (X[rows],), Y[rows], W[rows]

    def __call__(self, batch_size, step_freq=1, epoch=1):
        return None, self.sample(batch_size)


def own_batches(_):
    return OwnBatchLoader(OwnBatches(), BATCHING)


def deepchem_dataset(_):
    if not importlib.util.find_spec("deepchem"):
        unavailable("deepchem is not installed, which needs Python 3.11")
    import deepchem

    data = deepchem.data.NumpyDataset(X, Y, W)
    return DeepChemShards(data, 2**20, None, [], is_for_model=False).loader(BATCHING, None)


FORMS = {
    ShardLoader: [files, tables],
    ArrayLoader: [arrays, data_frames],
    DatasetLoader: [dataset],
    OwnBatchLoader: [own_batches],
    DeepChemLoader: [deepchem_dataset],
}


def every_form():
    for kind, forms in FORMS.items():
        marks = [pytest.mark.slow] if kind is DeepChemLoader else []  # Its import takes seconds.
        for form in forms:
            yield pytest.param((kind, form), marks=marks, id=form.__name__)


@pytest.fixture(params=every_form())
def loader(request, tmp_path):
    kind, form = request.param
    made = form(tmp_path)
    assert type(made) is kind
    return made


def subclasses(kind):
    return {one for child in kind.__subclasses__() for one in (child, *subclasses(child))}


def joined(batches, role):
    return torch.cat([getattr(batch, role)[0] for batch in batches]).numpy()


def test_every_loader_is_in_this_suite():
    ours = {kind for kind in subclasses(Loader) if kind.__module__.startswith("hpctrain.")}
    assert {kind for kind in ours if not inspect.isabstract(kind)} == set(FORMS)


def test_the_schema_describes_the_data(loader):
    schema = loader.schema
    assert [(f.name, f.shape, f.dtype) for f in (*schema.fields, *schema.weights)] == [
        ("x", (3,), torch.float32),
        ("y", (), torch.int64),
        ("w", (), torch.float32),
    ]
    assert list(schema.by_place()) == ["input 1", "target 1"]
    assert not any(f.is_ragged or f.is_padded or f.frames for f in schema.fields)
    assert [f.path for f in schema.fields] == (["x", "y"] if loader.reads_files else [None, None])


def test_the_schema_follows_the_conversion(loader):
    assert loader.schema.targets[0].dtype == torch.int64
    wide = loader.converting(Conversion(torch.float64, float_targets=True))
    batch = next(wide.sample())
    assert [f.dtype for f in wide.schema.fields] == [torch.float64] * 2
    assert [batch.inputs[0].dtype, batch.targets[0].dtype] == [torch.float64] * 2


def test_the_schema_is_the_same_on_every_rank_and_draws_no_number(loader):
    before = generator_states()
    for rank in range(3):  # The last is idle.
        assert loader.changed(rank=rank, working=2, size=2, shuffle=True).schema == loader.schema
    assert generator_states() == before


def test_a_sample_gives_the_rows_in_order(loader):
    batches = list(loader.sample())
    np.testing.assert_array_equal(joined(batches, "inputs"), X)
    np.testing.assert_array_equal(joined(batches, "targets"), Y)
    np.testing.assert_array_equal(joined(batches, "weights"), W.astype(np.float32))


def test_the_ranks_samples_are_consecutive_unless_the_loader_says_otherwise(loader):
    batches = [one for rank in range(2) for one in loader.changed(rank=rank, working=2).sample()]
    rows = joined(batches, "targets").tolist()
    assert sorted(rows) == Y.tolist()
    assert (rows != Y.tolist()) == loader.interleaves_ranks


@pytest.mark.parametrize(("ranks", "slices"), [(1, None), (3, None), (3, 4)])
def test_the_ranks_together_get_each_global_batch(loader, ranks, slices):
    each = [loader.changed(rank=r, working=ranks, slices=slices).steps(1, 0) for r in range(ranks)]
    steps = [[batch for part in parts for batch in part] for parts in zip(*each, strict=True)]
    assert [joined(step, "targets").tolist() for step in steps] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9, 10],
    ]


def test_a_shuffled_epoch_has_each_row_once_and_can_start_at_any_step(loader):
    shuffled = loader.changed(shuffle=True, seed=3)
    whole = [joined(step, "targets").tolist() for step in shuffled.steps(2, 0)]
    assert sorted(row for step in whole for row in step) == Y.tolist()
    assert [joined(step, "targets").tolist() for step in shuffled.steps(2, 1)] == whole[1:]


def test_named_columns_are_put_in_the_known_order(loader):
    has_names = bool(loader.schema.inputs[0].metadata.columns)
    known = {"input 1": {"columns": ["c", "a", "b"]}}
    matched = loader.matched_to(known, "the model's data", Alone())
    expected = X[:, [2, 0, 1]] if has_names else X
    np.testing.assert_array_equal(joined(list(matched.sample()), "inputs"), expected)
    assert not has_names or matched.schema.stored_metadata() == known


@pytest.mark.parametrize("form", [tables, data_frames])
def test_other_columns_are_refused(form, tmp_path):
    loader = form(tmp_path)
    assert loader.schema.stored_metadata() == {"input 1": {"columns": COLUMNS}}
    with pytest.raises(InputError, match="has the columns c, a, b, but the model's data has d, a"):
        loader.matched_to({"input 1": {"columns": ["a", "b", "d"]}}, "the model's data", Alone())


def test_ragged_rows_are_described_alike_in_files_and_in_lists(tmp_path):
    rows = [np.ones((length, 2)) for length in (1, 3, 2)]
    roles = FieldRoles(("x", "x:lengths", "x:rows"), ("y",))
    batching = replace(BATCHING, roles=roles, concatenate=("x",))
    with ShardWriter(tmp_path, ragged=["x"]) as writer:
        writer.append(x=rows, y=Y[:3])
    in_files = ShardLoader(ShardedDataset(tmp_path, [Field("x", concatenate=True), "y"]), batching)
    in_lists = DatasetLoader(RaggedRows({"x": rows, "y": Y[:3]}, roles, ["x"]), batching, None)
    for loader in (in_files, in_lists):
        assert [f.shape for f in loader.schema.fields] == [(VARIES, 2), (), (VARIES,), ()]
        batch = next(loader.sample())
        assert [f.entry_shape for f in loader.schema.inputs] == [v.shape[1:] for v in batch.inputs]


def test_windows_are_described_with_their_frames_and_units(tmp_path):
    path = write(tmp_path / "1.h5", u=X, depth=X[0])
    with h5py.File(path, "a") as file:
        file["u"].attrs["units"] = "K"
    fields = {
        "now": Field("u", steps=range(2)),
        "depth": Field("depth", constant=True),
        "next": Field("u", steps=range(2, 5)),
    }
    batching = replace(BATCHING, roles=FieldRoles(("now", "depth"), ("next",)))
    loader = ShardLoader(ShardedDataset(path, fields), batching)
    assert [(f.shape, f.frames, f.is_constant, f.metadata.units) for f in loader.schema.fields] == [
        ((2, 3), range(2), False, "K"),
        ((3,), None, True, ""),
        ((3, 3), range(2, 5), False, "K"),
    ]
    assert {f.frame_shape for f in loader.schema.fields} == {(3,)}
    short = loader.with_first_frames(2, 1)
    assert (short.rows, short.schema.targets[0].shape) == (ROWS - 4, (1, 3))
    np.testing.assert_array_equal(joined(list(short.sample()), "targets"), X[2:-2, None])
    np.testing.assert_array_equal(joined(list(loader.with_single_frames().sample()), "inputs"), X)


def test_a_dataset_without_rows_has_no_fields():
    assert DatasetLoader([], BATCHING, None).schema == Schema()


@pytest.mark.parametrize(
    ("shapes", "misfit"),
    [
        ([(2, 5), (9, 9), (5,)], None),
        ([(3, 5), (), (5,)], (0, [2, 5], [3, 5])),
        ([(2,), (), (5,)], (0, [2, "any"], [2])),
        ([(2, 5), (), (6,)], (2, [5], [6])),
    ],
)
def test_a_free_size_may_be_anything_but_is_the_same_in_all_fields(shapes, misfit):
    assert first_misfit([(2, "width"), None, ("width",)], shapes) == misfit
