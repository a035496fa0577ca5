"""What an objective does to the model and to itself, and what `predict` makes of that."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from hpctrain import Compare, DistributedTrainer, InputError
from tests.training import assert_close, flat, regression, small_net

X, Y = regression(24)
DATA = {"x": 50 + 9 * X, "y": Y}
QUIET = {"print_loss": False, "shuffle": False, "report": False, "lr": 0.02, "epochs": 2}


class WithMethod(nn.Sequential):
    def doubled(self, x):
        return 2 * self(x)


def trained(model, objective, data=DATA, valid=None, **settings):
    trainer = DistributedTrainer(model, objective=objective, **QUIET | settings)
    return trainer, trainer.fit(data, valid)


def test_a_models_own_method_is_in_original_units_too():
    def by_method(model, batch):
        assert len(model) == len(list(model)) and isinstance(model[0], nn.Linear)
        return Compare(model.doubled(batch["x"]), batch["y"])

    def by_call(model, batch):
        return Compare(2 * model(batch["x"]), batch["y"])

    models = WithMethod(*small_net()), small_net()
    for model, objective in zip(models, (by_method, by_call), strict=True):
        trained(model, objective, standardize=True)
    assert_close(*map(flat, models))


def test_passing_by_the_scaling_is_refused():
    with pytest.raises(InputError, match="never calls it"):
        trained(small_net(), lambda model, batch: model[0](batch["x"]).square(), standardize=True)


def test_probabilities_are_refused_for_scaled_targets_and_integer_labels_stay_unscaled():
    def objective(model, batch):
        return nn.functional.binary_cross_entropy(
            model(batch["x"]), batch["y"].double(), reduction="none"
        )

    model = nn.Sequential(small_net(), nn.Sigmoid(), nn.Unflatten(1, (2, 1)), nn.Flatten())
    with pytest.raises(InputError, match="ends in a sigmoid"):
        trained(model, objective, DATA | {"y": (Y > 0).astype(float)}, standardize=True)
    data = DATA | {"y": (Y > 0).astype(int)}
    trainer, _ = trained(model, objective, data, standardize=True)
    inner = trainer.model.model(torch.tensor((X - X.mean(0)) / X.std(0)))
    assert_close(trainer.predict(data), inner.detach(), 0.02)


class Shifted(nn.Sequential):
    def forward(self, x, shift=0):
        return super().forward(x) + shift


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("passed", [1, 2])
def test_predict_gives_the_model_what_the_objective_did(passed, standardize):
    def objective(model, batch):
        return Compare(model(*[batch["x"], batch["z"]][:passed]), batch["y"])

    data, settings = DATA | {"z": Y**2}, {"inputs": ["x", "z"], "standardize": standardize}
    trainer, history = trained(Shifted(*small_net()), objective, data, data, **settings)
    assert_close(np.square(trainer.predict(data) - Y).mean(), history["valid_loss"][-1])


def test_predict_gives_a_model_the_dict_that_it_was_trained_on():
    class OfDict(nn.Sequential):
        def forward(self, batch):
            return super().forward(batch["x"])

    rows = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
    trainer, _ = trained(
        model := OfDict(*small_net()),
        lambda model, batch: Compare(model(batch), batch["y"]),
        rows,
        collate_fn=torch.utils.data.default_collate,
    )
    assert_close(trainer.predict(rows), model({"x": torch.tensor(X)}).detach())


def test_collated_data_whose_digits_would_be_lost_is_refused():
    rows = [{"x": x, "y": 1e7 + y} for x, y in zip(X, Y, strict=True)]
    with pytest.raises(InputError, match="--dtype float64"):
        trained(
            small_net().float(),
            lambda model, batch: Compare(model(batch["x"]), batch["y"]),
            rows,
            collate_fn=torch.utils.data.default_collate,
            standardize=True,
        )


def test_a_target_changed_in_place_is_the_one_that_is_measured():
    def objective(model, batch):
        return Compare(model(batch["x"]), batch["y"].add_(5))

    _, history = trained(small_net().float(), objective, DATA, DATA)
    assert_close(history["valid_rmse"][-1] ** 2, history["valid_loss"][-1], 1e-4)


class Counting(nn.Module):
    """Its parameter keeps falling, and validation gets worse from epoch 2 on."""

    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.zeros(()))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, model, batch, epoch):
        self.calls += self.training
        return {"fit": model(batch["x"]).square(), "level": self.level + 1e6 * epoch}


def test_an_objective_module_has_modes_buffers_and_a_best_epoch():
    settings = {"batch_size": 6, "step_freq": 2, "patience": 2}
    trained(small_net(), first := Counting(), DATA, DATA, **settings | {"epochs": 1})
    _, history = trained(small_net(), best := Counting(), DATA, DATA, **settings | {"epochs": 9})
    assert len(history["epoch"]) == 3
    assert best.calls == 4 and best.level.item() == first.level.item() < 0


def test_a_metric_is_given_for_the_targets_that_it_suits_in_all_rows():
    amounts = np.where(np.arange(24) < 8, np.arange(24) % 2, Y[:, 1])

    def objective(model, batch):
        output = model(batch["x"])
        terms = {
            "label": Compare(output[:, 0], batch["y"]),
            "amount": Compare(output[:, 1], batch["z"]),
        }
        return terms | {"field": Compare(output, batch["x"][:, :2])}

    settings = {"targets": ["y", "z"], "metrics": ["roc_auc", "vrmse"], "batch_size": 8}
    trainer = DistributedTrainer(model := small_net(), objective=objective, **settings)
    scores = trainer.evaluate({"x": X, "y": (Y[:, 0] > 0).astype(float), "z": amounts})
    assert [key for key in scores if key.startswith(("roc_auc/", "vrmse/"))] == [
        "roc_auc/label",
        "vrmse/field",
    ]
    assert_close(
        scores["roc_auc"], roc_auc_score(Y[:, 0] > 0, model(torch.tensor(X))[:, 0].detach())
    )


def test_a_lazy_layer_that_is_never_used_does_no_harm(tmp_path):
    class Spare(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.spare = small_net(), nn.LazyLinear(3)

        def forward(self, x):
            return self.net(x)

    for epochs in (1, 2):
        trained(model := Spare(), None, out=tmp_path, epochs=epochs)
    trained(plain := small_net(), None)
    assert_close(flat(model.net), flat(plain))


def test_init_from_a_wrapper_that_holds_more(tmp_path, caplog):
    wrapper = nn.ModuleDict({"net": small_net(), "criterion": nn.CrossEntropyLoss(torch.ones(2))})
    nn.init.ones_(wrapper["net"][0].weight)
    torch.save({"state_dict": wrapper.state_dict()}, path := tmp_path / "lightning.ckpt")
    trained(model := small_net(), None, init_from=path, lr=0)
    assert_close(flat(model), flat(wrapper["net"]))
    assert "criterion.weight" in caplog.text

    torch.save(trained(small_net(), None, standardize=True)[0].model.state_dict(), path)
    with pytest.raises(InputError, match="that run's folder"):
        trained(small_net(), None, init_from=path)
