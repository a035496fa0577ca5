"""Objectives against plain PyTorch on whole batches."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import Compare, DistributedTrainer, InputError, TrainDataBase, load_model
from hpctrain.data import ShardedDataset
from tests.ranks import caught, on_ranks
from tests.support import write_h5
from tests.training import assert_close, flat, in_order, regression, small_net

X, Y = regression(23)
MASK = np.random.default_rng(3).random((23, 2)) * (X[:, :2] > -0.3)
MASK[8:16] = 0  # so that a whole batch has nothing for this term
DATA = {"x": X, "y": Y, "w": MASK}
FACTORS = {"masked": 3.0, "slope": 0.5, "only reported": 0}
QUIET = {"print_loss": False, "shuffle": False, "report": False, "lr": 0.02, "epochs": 3}
NAMED = {"weights": "w", "loss_weights": FACTORS, "batch_size": 8}
EMA = 0.8


def uneven_terms(model, batch, epoch, step):
    x = batch["x"].requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return {
        "data": Compare(output[:, 0], batch["y"][:, 0]),
        "masked": Compare(output, batch["y"], batch["w"]),
        "slope": slope[x[:, 0] > 0.4].square() * (1 + 0.1 * step),
        "pair": (output.abs(), x[:, 1] > 0),
        "scalar": output.square().mean() / epoch,
        "only reported": output.detach() > 0,
    }


def plain_terms(model, x, y, w, epoch, step):
    """Each term's sum and count."""
    x, y, w = (torch.tensor(values) for values in (x, y, w))
    output = model(x.requires_grad_())
    slope = torch.autograd.grad(output.sum(), x, create_graph=True)[0][x[:, 0] > 0.4]
    return {
        "data": ((output - y)[:, 0].square().sum(), len(x)),
        "masked": (((output - y).square() * w).sum(), w.sum()),
        "slope": (slope.square().sum() * (1 + 0.1 * step), slope.numel()),
        "pair": (output[x[:, 1] > 0].abs().sum(), 2 * (x[:, 1] > 0).sum()),
        "scalar": (output.square().mean() / epoch * len(x), len(x)),
        "only reported": ((output > 0).double().sum(), output.numel()),
    }


def means(sums, prefix):
    values = {name: total / count if count else 0 * total for name, (total, count) in sums.items()}
    loss = sum(FACTORS.get(name, 1) * value for name, value in values.items())
    return {prefix: loss} | {f"{prefix}/{name}": value for name, value in values.items()}


def plain_run(optimizer=torch.optim.Adam, clip=None, ema=None):
    model, step, history = small_net(), 0, []
    average, optimizer = copy.deepcopy(model), optimizer(model.parameters(), 0.02)
    for epoch in (1, 2, 3):
        seen = []
        for batch in in_order((X, Y, MASK), 8):
            seen.append(plain_terms(model, *batch, epoch, step := step + 1))
            optimizer.zero_grad()
            means(seen[-1], "loss")["loss"].backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            for kept, now in zip(average.parameters(), model.parameters(), strict=True):
                kept.data = (ema or 0) * kept.data + (1 - (ema or 0)) * now.data
        sums = {name: [sum(one[name][i] for one in seen) for i in (0, 1)] for name in seen[0]}
        valid = plain_terms(average, X, Y, MASK, epoch, step)
        history.append(means(sums, "train_loss") | means(valid, "valid_loss"))
    return flat(average), {key: [epoch[key].item() for epoch in history] for key in history[0]}


CASES = {
    "plain": ({}, {}),
    "step_freq": ({"batch_size": 2, "step_freq": 4}, {}),
    "idle ranks": ({"parallel_processes": 2, "backend": "torch"}, {}),
    "clipped": ({"clip_grad": 0.5, "backend": "mpi"}, {"clip": 0.5}),
    "gathered": ({"optimizer": "gathered_sgd"}, {"optimizer": torch.optim.SGD}),
    "resumed with ema": ({"ema": EMA, "batch_size": 4, "step_freq": 2}, {"ema": EMA}),
}


def stop_in_mid_epoch(model, batch, epoch, step):
    if step == 6:
        raise InputError("as good as a kill")
    return uneven_terms(model, batch, epoch, step)


stop_in_mid_epoch.__qualname__ = uneven_terms.__qualname__


def run_cases(folder):
    found = {}
    for name, (settings, _) in CASES.items():
        settings = QUIET | NAMED | settings
        if "ema" in settings:
            settings |= {"out": folder / "run", "checkpoint_every": 1}
            first = DistributedTrainer(small_net(), objective=stop_in_mid_epoch, **settings)
            assert "as good as a kill" in caught(lambda first=first: first.fit(DATA, DATA))
        trainer = DistributedTrainer(small_net(), objective=uneven_terms, **settings)
        history = trainer.fit(DATA, DATA)
        found[name] = flat(trainer.model), history, trainer.evaluate(DATA)
    return found


def assert_as_in_plain_pytorch(found):
    for name, (weights, history, scores) in found.items():
        expected_weights, expected = plain_run(**CASES[name][1])
        assert_close(weights, expected_weights, 1e-9)
        for key, values in expected.items():
            assert_close(history[key], values, 1e-9)
        assert_close(scores["loss/slope"], expected["valid_loss/slope"][-1], 1e-9)


def test_uneven_terms_on_one_rank(tmp_path):
    assert_as_in_plain_pytorch(run_cases(tmp_path))
    assert_close(flat(load_model(tmp_path / "run", small_net())), plain_run(ema=EMA)[0], 1e-9)


@pytest.mark.parametrize("ranks", [2, 5])
def test_uneven_terms_on_ranks(ranks, tmp_path):
    for found in on_ranks(ranks, run_cases, tmp_path):
        assert_as_in_plain_pytorch(found)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return {name: values[row] for name, values in DATA.items()}


class OwnBatches(TrainDataBase):
    n = len(X)

    def sample(self, batch_size, max_n=None):
        return (((x,), y, w) for x, y, w in in_order((X, Y, MASK), batch_size))

    def __call__(self, batch_size, step_freq=1, epoch=1):
        return None, self.sample(batch_size)


FORMS = {
    "a file": lambda folder: write_h5(folder / "data.h5", **DATA),
    "a reader": lambda folder: ShardedDataset(write_h5(folder / "data.h5", **DATA), list(DATA)),
    "a tuple": lambda _: (X, Y, MASK),
    "a Dataset": lambda _: Rows(),
    "its own batches": lambda _: OwnBatches(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data(form, tmp_path):
    trainer = DistributedTrainer(small_net(), objective=uneven_terms, **QUIET | NAMED)
    trainer.fit(FORMS[form](tmp_path))
    assert_close(flat(trainer.model), plain_run()[0], 1e-9)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_comes_near(precision):
    model, seen = small_net().float(), set()
    model[0].register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    settings = QUIET | NAMED | {"precision": precision, "optimizer": "sgd"}
    history = DistributedTrainer(model, objective=uneven_terms, **settings).fit(DATA)
    weights, expected = plain_run(torch.optim.SGD)
    assert seen == {getattr(torch, precision)}
    assert_close(flat(model), weights, 0.01)
    assert_close(history["train_loss/masked"], expected["train_loss/masked"], 0.02)
    assert not np.allclose(flat(model), flat(small_net()), atol=0.02)


def test_counting_first_leaves_dropout_and_running_statistics_as_they_were():
    def halves(model, batch):
        errors = (model(batch["x"].mul_(2)) - batch["y"]).square()
        return {"first": errors[:, 0], "second": errors[:, 1]}

    def whole(model, batch):
        return 2 * (model(batch["x"].mul_(2)) - batch["y"]).square()

    found = []
    for objective in (halves, whole):
        model = nn.Sequential(small_net(dropout=0.4), nn.BatchNorm1d(2).double())
        settings = QUIET | {"batch_size": 4, "step_freq": 3, "optimizer": "sgd"}
        DistributedTrainer(model, objective=objective, **settings).fit(DATA)
        found.append(flat(model.state_dict()))
    assert_close(*found)


def test_loss_weights_alone_make_each_target_a_term():
    class Two(nn.Sequential):
        def forward(self, x):
            return super().forward(x)[:, 0], super().forward(x)[:, 1:].expand(-1, 3)

    ours, plain = Two(*small_net()), Two(*small_net())
    settings = QUIET | {"targets": ["a", "b"], "loss_weights": {"b": 5}, "batch_size": 23}
    history = DistributedTrainer(ours, **settings).fit({"x": X, "a": Y[:, 0], "b": X})
    optimizer = torch.optim.Adam(plain.parameters(), 0.02)
    for _ in range(3):
        optimizer.zero_grad()
        a, b = plain(torch.tensor(X))
        of_b = (b - torch.tensor(X)).square().mean()
        ((a - torch.tensor(Y[:, 0])).square().mean() + 5 * of_b).backward()
        optimizer.step()
    assert_close(flat(ours), flat(plain))
    assert_close(history["train_loss/b"][-1], of_b.item())


class Dimer(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        self.stiffness = 2.0

    def forward(self, positions):
        return super().forward((positions[:, 0] - positions[:, 1]).norm(dim=1, keepdim=True))[:, 0]


def energy_and_forces(model, positions):
    energy = model(positions=positions.requires_grad_())
    return energy, -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


def dimers():
    positions = 0.1 * np.random.default_rng(0).normal(size=(32, 2, 3)) + [[0, 0, 0], [1.5, 0, 0]]
    positions = torch.tensor(positions)
    energy, forces = energy_and_forces(
        lambda positions: 900 + positions.square().sum((1, 2)), positions
    )
    return {
        "positions": positions,
        "spare": X[:1].repeat(32, 0),
        "energy": energy,
        "forces": forces,
    }


def test_with_standardize_the_objective_works_in_original_units(tmp_path):
    def objective(model, batch):
        assert model.stiffness == 2
        energy, forces = energy_and_forces(model, batch["positions"])
        return {
            "energy": Compare(energy, batch["energy"]),
            "forces": Compare(forces, batch["forces"]),
        }

    data, fields = dimers(), {"inputs": ["positions", "spare"], "targets": ["energy", "forces"]}
    settings = QUIET | fields | {"standardize": True, "dtype": "float64", "out": tmp_path}
    trainer = DistributedTrainer(Dimer, objective=objective, **settings)
    history = trainer.fit(data, data)
    model = load_model(tmp_path, Dimer)
    energy, forces = energy_and_forces(lambda positions: model(positions), data["positions"])
    assert_close(history["valid_loss/forces"][-1], (forces - data["forces"]).square().mean().item())
    assert_close(
        history["valid_rmse/energy"][-1], (energy - data["energy"]).square().mean().sqrt().item()
    )
    assert history["valid_rmse/energy"][0] < 1
    assert_close(trainer.predict({"positions": data["positions"]}), energy.detach())


def test_standardize_around_a_model_that_differentiates_shows_the_right_objective():
    class Both(Dimer):
        def forward(self, positions):
            return energy_and_forces(super().forward, positions)

    trainer = DistributedTrainer(
        Both, inputs="positions", targets=["energy", "forces"], standardize=True
    )
    with pytest.raises(
        InputError, match=r"(?s)standardize would scale.*def objective\(model, batch"
    ):
        trainer.fit(dimers())


def test_missing_and_padded_targets_have_no_weight_in_a_comparison(tmp_path):
    def objective(model, batch):
        return Compare(batch["x"] * model.weight, batch["y"])

    runs = [np.random.default_rng(n).normal(size=(4, n)) + 3 for n in (2, 5)]
    runs[1][2, 1] = np.nan
    files = [write_h5(tmp_path / f"{u.shape[1]}.h5", x=np.ones_like(u), y=u) for u in runs]
    model = nn.Linear(1, 1, bias=False).double()
    expected = np.nanmean(
        np.square(np.concatenate([u.ravel() for u in runs]) - model.weight.item())
    )
    settings = {"pad": ["x", "y"], "nan_as_missing": True, "lr": 0, "epochs": 1}
    trainer = DistributedTrainer(model, objective=objective, **settings)
    assert_close(trainer.fit(files)["train_loss"], [expected])
    assert_close(trainer.evaluate(files)["rmse"], np.sqrt(expected))


class Balanced(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, model, batch):
        return model(batch["x"]).square() / self.log_scale.exp() + self.log_scale


def test_an_objective_may_have_parameters_and_no_targets(tmp_path):
    settings = QUIET | {"targets": [], "epochs": 4}
    DistributedTrainer(small_net(), objective=(whole := Balanced()), **settings).fit({"x": X})
    for epochs in (2, 4):
        settings |= {"epochs": epochs, "out": tmp_path, "objective": Balanced()}
        DistributedTrainer(small_net(), **settings).fit({"x": X})
    assert settings["objective"].log_scale.item() == whole.log_scale.item() < 0


def test_an_objective_sizes_lazy_layers():
    model = nn.LazyLinear(2, dtype=torch.float64)
    objective = lambda model, batch: Compare(model(batch["x"].repeat(1, 2)), batch["y"])  # noqa: E731
    DistributedTrainer(model, objective=objective, **QUIET).fit(DATA)
    assert model.weight.shape == (2, 6)
