"""DeepChem's real models and data sets."""

import copy
import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer, InputError, load_model
from tests.ranks import on_ranks
from tests.support import python, shared, unavailable
from tests.training import assert_close, flat, in_order, plain_loop, regression, small_net

pytestmark = pytest.mark.slow  # importing it takes seconds
QUIET = {"print_loss": False, "report": False}
X, Y = regression(120)
W = np.random.default_rng(1).integers(0, 3, Y.shape).astype(float)


@pytest.fixture(scope="module", autouse=True)
def _installed():
    if not importlib.util.find_spec("deepchem"):
        unavailable("deepchem is not installed, which needs Python 3.11")


def deepchem():
    import deepchem

    return deepchem


def on_disk(folder, shard_size=15, x=X):
    dataset = deepchem().data.DiskDataset.from_numpy(x, Y, W, data_dir=str(folder))
    dataset.reshard(shard_size)
    return dataset


def regressor():
    dc = deepchem()
    torch.manual_seed(0)
    rate = dc.models.optimizers.ExponentialDecay(0.02, 0.8, 5)
    options = {"dropouts": 0.0, "weight_decay_penalty": 0.01, "weight_init_stddevs": 0.3}
    return dc.models.MultitaskRegressor(2, 3, [8], batch_size=20, learning_rate=rate, **options)


def by_its_own_fit(epochs):
    model = regressor()
    model.fit(deepchem().data.NumpyDataset(X, Y, W), epochs, deterministic=True)
    return model


@pytest.mark.parametrize("form", ["disk", "numpy", "arrays"])
def test_in_the_same_order_it_gives_the_weights_of_its_own_fit(form, tmp_path):
    data = {"disk": on_disk(tmp_path), "numpy": deepchem().data.NumpyDataset(X, Y, W)}
    model, weights = regressor(), {"weights": "w"} if form == "arrays" else {}
    trainer = DistributedTrainer(model, epochs=3, shuffle=False, **weights, **QUIET)
    trainer.fit(data.get(form, (X, Y, W)))
    expected = by_its_own_fit(3)
    assert_close(model.predict(data["disk"]), expected.predict(data["disk"]), 1e-5)
    assert_close(trainer.predict(data["disk"]), expected.predict(data["disk"]), 1e-5)
    assert model.get_global_step() == 18


def test_a_run_resumes_on_local_ranks_and_its_own_fit_goes_on(tmp_path):
    data, settings = on_disk(tmp_path / "data"), QUIET | {"shuffle": False, "out": tmp_path / "run"}
    DistributedTrainer(regressor(), epochs=1, **settings).fit(data)
    DistributedTrainer.restore(tmp_path / "run", model := regressor(), epochs=2, ranks=2).fit(data)
    assert_close(flat(load_model(tmp_path / "run", regressor())), flat(model.model))
    assert Path(model.model_dir).exists()
    model.fit(deepchem().data.NumpyDataset(X, Y, W), 1, deterministic=True)
    assert_close(flat(model.model), flat(by_its_own_fit(3).model), 1e-5)


def tox21():
    table = np.genfromtxt(shared("data/deepchem/tox21_descriptors.csv"), delimiter=",")[1:, 1:]
    table = table[np.random.default_rng(0).permutation(len(table))]
    x, y = (table[:, :16] - table[:, :16].mean(0)) / table[:, :16].std(0), table[:, 16:]
    return x, np.nan_to_num(y), 1.0 * ~np.isnan(y)


def classifier():
    torch.manual_seed(0)
    return deepchem().models.MultitaskClassifier(12, 16, [64], dropouts=0.1, learning_rate=0.01)


def roc_auc(model, dataset):
    dc = deepchem()
    metric = dc.metrics.Metric(dc.metrics.roc_auc_score, np.mean, name="area")
    return model.evaluate(dataset, [metric], use_sample_weights=True)["area"]


def cases_on_ranks(folder):
    train, valid = (deepchem().data.DiskDataset(str(folder / name)) for name in ("train", "valid"))
    model, read, get_shard = classifier(), [], train.get_shard
    train.get_shard = lambda number: read.append(number) or get_shard(number)
    DistributedTrainer(model, epochs=1, **QUIET).fit(train)
    in_one_epoch = list(read)
    history = DistributedTrainer(model, epochs=7, metrics="roc_auc", **QUIET).fit(train, valid)
    small = deepchem().data.DiskDataset(str(folder / "small"))
    return roc_auc(model, valid), history["valid_roc_auc"][-1], in_one_epoch, shuffled_runs(small)


def shuffled_runs(dataset):
    found = []
    for settings in (
        {},
        {"lanes": 3, "step_freq": 2, "valid_fraction": 0.3, "allow_duplicates": True},
    ):
        trainer = DistributedTrainer(small_net(), epochs=2, batch_size=7, **settings, **QUIET)
        trainer.fit(dataset)
        found.append(flat(trainer.model))
    return found


@pytest.mark.long
def test_on_two_ranks_it_scores_as_well_as_its_own_fit(tmp_path):
    dc, (x, y, w) = deepchem(), tox21()
    train = dc.data.DiskDataset.from_numpy(
        x[:6000], y[:6000], w[:6000], data_dir=str(tmp_path / "train")
    )
    valid = dc.data.DiskDataset.from_numpy(
        x[6000:], y[6000:], w[6000:], data_dir=str(tmp_path / "valid")
    )
    train.reshard(500)
    np.random.seed(0)
    (own := classifier()).fit(train, 8)
    alone = shuffled_runs(on_disk(tmp_path / "small"))
    of_ranks = on_ranks(2, cases_on_ranks, tmp_path)
    for score, reported, read, shuffled in of_ranks:
        assert score > roc_auc(own, valid) - 0.01 > 0.74
        assert reported == pytest.approx(score, abs=1e-4)
        assert len(read) <= 8  # of 12
        assert_close(shuffled, alone, 1e-9)
    assert {*of_ranks[0][2], *of_ranks[1][2]} == set(range(12))


@pytest.mark.parametrize("settings", [{}, {"memory_budget": 1500}, {"lanes": 5, "batch_size": 3}])
def test_each_row_of_a_disk_dataset_is_served_once_in_an_epoch(settings, tmp_path):
    model, seen = small_net(), []
    model.register_forward_hook(lambda _, inputs, __: seen.extend(inputs[0][:, 0].tolist()))
    DistributedTrainer(model, epochs=1, **settings, **QUIET).fit(on_disk(tmp_path, 17))
    assert sorted(seen) == sorted(X[:, 0])
    assert abs(np.corrcoef(np.argsort(seen), np.argsort(X[:, 0]))[0, 1]) < 0.6


def test_a_plain_module_takes_its_weights_from_the_data_set(tmp_path):
    ours, plain = small_net(), small_net()
    trainer = DistributedTrainer(ours, epochs=2, batch_size=32, shuffle=False, **QUIET)
    trainer.fit(data := on_disk(tmp_path))
    plain_loop(plain, torch.optim.Adam(plain.parameters()), in_order((X, Y, W), 32, epochs=2))
    assert_close(flat(ours), flat(plain))
    assert_close(trainer.predict(data), plain(torch.tensor(X)).detach())


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("This was unpickled.",)


def test_nothing_is_unpickled_that_the_job_cannot_use(tmp_path):
    data, pickled = on_disk(tmp_path), np.array([Tripwire()] * 15)
    np.save(tmp_path / "shard-1-ids.npy", pickled)
    trainer = DistributedTrainer(small_net(), epochs=1, **QUIET)
    trainer.fit(data)
    assert trainer.predict(data).shape == Y.shape
    np.save(tmp_path / "shard-1-X.npy", pickled)
    with pytest.raises(InputError, match=r"X holds objects.*shard-1-X\.npy"):
        trainer.fit(data)


def test_one_changed_label_is_another_run(tmp_path):
    data, settings = on_disk(tmp_path / "data"), QUIET | {"epochs": 1, "out": tmp_path / "run"}
    DistributedTrainer(**settings).fit(data)
    np.save(tmp_path / "data/shard-5-y.npy", Y[75:90] + np.eye(15, 2))
    with pytest.raises(InputError, match="another run: the training data has changed"):
        DistributedTrainer(**settings).fit(data)


def test_a_data_set_of_an_old_release(tmp_path):
    folder = shutil.copytree(shared("data/deepchem/legacy_dataset_reshard"), tmp_path / "old")
    data = deepchem().data.DiskDataset(str(folder))
    trainer = DistributedTrainer(epochs=1, dtype="float64", **QUIET)
    trainer.fit(data)
    expected = np.sqrt(np.average((trainer.predict(data) - data.y) ** 2, weights=data.w))
    assert_close(trainer.evaluate(data)["rmse"], expected)


def test_a_model_of_molecular_graphs():
    dc, smiles = deepchem(), ["CCO", "CCC", "c1ccccc1", "CC(=O)O", "CCN", "CCCCCl"]
    from deepchem.models.torch_models import DMPNNModel

    data = dc.data.NumpyDataset(dc.feat.DMPNNFeaturizer().featurize(smiles), Y[:6, :1])
    torch.manual_seed(0)
    own = DMPNNModel(batch_size=3, enc_hidden=8, ffn_hidden=8)
    ours = DMPNNModel(batch_size=3, enc_hidden=8, ffn_hidden=8)
    ours.model.load_state_dict(copy.deepcopy(own.model.state_dict()))
    own.fit(data, 3, deterministic=True)
    DistributedTrainer(ours, epochs=3, shuffle=False, **QUIET).fit(data, data)
    assert_close(ours.predict(data), own.predict(data), 1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"lr": 0.1}, "has its own rate"), ({"loss": "mae"}, "so loss cannot be set")],
)
def test_settings_that_it_would_ignore_are_refused(settings, words):
    with pytest.raises(InputError, match=words):
        DistributedTrainer(regressor(), **settings)


def test_hpctrain_never_imports_it():
    script = (
        "import sys, numpy, hpctrain; x = numpy.eye(3);"
        "hpctrain.DistributedTrainer(epochs=1).fit((x, x)); sys.exit('deepchem' in sys.modules)"
    )
    assert python("-c", script).returncode == 0
