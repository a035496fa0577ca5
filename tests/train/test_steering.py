"""monitor, ema, after_update, init_from a plain state dict, and a cosine over the whole run."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from hpctrain import DistributedTrainer, InputError, load_model
from tests.ranks import on_ranks
from tests.training import assert_close, flat, in_order, plain_loop, regression, small_net, summary

DATA = regression(12)
QUIET = {"print_loss": False, "shuffle": False, "report": False, "lr": 0.05, "batch_size": 4}


def scripted(values):
    """A metric whose value is set for each epoch, and the callback that moves it on."""
    left = list(values)

    def score(output, target):
        return torch.full((len(output),), left[0], dtype=torch.float64)

    return {"metrics": {"score": score}, "epoch_callbacks": lambda *_: left.pop(0)}


@pytest.mark.parametrize(("mode", "best"), [("max", 2), ("min", 3)])
def test_patience_follows_the_monitor(mode, best, tmp_path):
    values = [2, 5, -1, 4, 3, 3, 3]
    settings = {"monitor": "score", "monitor_mode": mode, "patience": 3, "out": tmp_path}
    trainer = DistributedTrainer(small_net(), **scripted(values), **settings, **QUIET)
    assert trainer.fit(DATA, DATA)["valid_score"] == values[: best + 3]
    plain = small_net()
    plain_loop(plain, torch.optim.Adam(plain.parameters(), 0.05), in_order(DATA, 4, best))
    assert_close(flat(trainer.model), flat(plain))
    expected = {"best_epoch": best, "best_loss": values[best - 1], "valid_score": values[best - 1]}
    assert summary(tmp_path).items() >= (expected | {"monitor": "valid_score"}).items()


@pytest.mark.parametrize("batch_step", [False, True])
def test_a_plateau_follows_the_monitor(batch_step):
    settings = {"monitor": "valid_score", "monitor_mode": "max", "batch_step": batch_step}
    settings |= {"schedule": "plateau patience=0 factor=0.5", "epochs": 5}
    history = DistributedTrainer(**scripted([1, 2, 1, 3, 4]), **settings, **QUIET).fit(DATA, DATA)
    assert history["lr"] == [0.05, 0.05, 0.05, 0.025, 0.025]


def test_built_in_metrics_know_which_way_is_better(tmp_path):
    history = DistributedTrainer(monitor="R2", epochs=4, out=tmp_path, **QUIET).fit(DATA, DATA)
    assert summary(tmp_path)["best_epoch"] == 1 + np.argmax(history["valid_r2"]) > 1


def constrain(model):
    model[0].weight.clamp_(-0.3, 0.3)
    model[3].bias = nn.Parameter(model[3].bias * 0.9)


def constrained_and_averaged():
    trainer = DistributedTrainer(small_net(), after_update=constrain, ema=0.7, epochs=2, **QUIET)
    return trainer.fit(DATA, DATA)["valid_loss"][-1], flat(trainer.model)


def with_noise():
    def shake(model):
        weight = model.layers[0].weight
        weight.data = weight + 0.1 * torch.randn_like(weight)

    trainer = DistributedTrainer(after_update=shake, epochs=2, dtype="float64", **QUIET)
    trainer.fit(DATA)
    return flat(trainer.model)


def both():
    return constrained_and_averaged(), with_noise()


@pytest.mark.parametrize("ranks", [1, 3])
def test_after_update_comes_before_the_average(ranks):
    model = small_net()
    average, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 0.05)
    for batch in in_order(DATA, 4, epochs=2):
        plain_loop(model, optimizer, [batch])
        model[0].weight.data.clamp_(-0.3, 0.3)
        model[3].bias.data *= 0.9
        for kept, now in zip(average.parameters(), model.parameters(), strict=True):
            kept.data = 0.7 * kept.data + 0.3 * now.data
    errors = average(torch.tensor(DATA[0])).detach().numpy() - DATA[1]
    for (loss, weights), noisy in [both()] if ranks == 1 else on_ranks(ranks, both):
        assert_close(weights, flat(average))
        assert_close(loss, np.square(errors).mean())
        assert_close(noisy, with_noise(), 1e-9)


def test_an_unfinished_run_gives_its_average(tmp_path):
    trainer = DistributedTrainer(ema=0.9, epochs=2, out=tmp_path, **QUIET)
    trainer.fit(DATA)
    (tmp_path / "model.pt").unlink()
    np.testing.assert_array_equal(flat(load_model(tmp_path)), flat(trainer.model))


def prefixed(state, prefix):
    return {prefix + name: values for name, values in state.items()}


SAVERS = {
    "plain.pt": torch.save,
    "plain.safetensors": save_file,
    "ddp.pth": lambda state, path: torch.save(prefixed(state, "module."), path),
    "lightning.ckpt": lambda state, path: torch.save(
        {"epoch": 3, "state_dict": prefixed(state, "net.")}, path
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_init_from_a_state_dict(name, tmp_path):
    SAVERS[name](small_net(seed=7).state_dict(), tmp_path / name)
    settings = QUIET | {"init_from": tmp_path / name, "out": tmp_path / "run", "epochs": 1}
    DistributedTrainer(model := small_net(), **settings).fit(DATA)
    plain = small_net(seed=7)
    assert_close(
        flat(model),
        plain_loop(plain, torch.optim.Adam(plain.parameters(), 0.05), in_order(DATA, 4)),
    )


def test_init_from_a_runs_model_file_takes_its_scaling_too(tmp_path):
    first = DistributedTrainer(epochs=1, out=tmp_path, **QUIET)
    first.fit(DATA)
    second = DistributedTrainer(epochs=0, init_from=tmp_path / "model.pt")
    second.fit((DATA[0] + 5, DATA[1]))
    assert_close(second.predict(DATA[0]), first.predict(DATA[0]))


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: torch.save(small_net(), path), "runs no pickled code"),
        (lambda path: path.write_text("weights"), "holds no plain state dict"),
        (lambda path: torch.save(small_net(outputs=5).state_dict(), path), r"3.weight is \[5, 8\]"),
    ],
)
def test_init_from_another_file_is_refused(write, words, tmp_path):
    write(tmp_path / "weights.pt")
    with pytest.raises(InputError, match=words):
        DistributedTrainer(small_net(), init_from=tmp_path / "weights.pt").fit(DATA)


def rates(epochs, **settings):
    seen = []
    settings |= {
        "schedule": "cosine cooldown=all",
        "step_callbacks": lambda _, lr, __: seen.append(lr),
    }
    DistributedTrainer(epochs=epochs, **settings, **QUIET).fit(DATA)
    return np.array(seen)


def cosine(steps):
    return 0.05 * (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2


def test_a_cosine_may_span_the_run():
    assert_close(rates(5), cosine(5).repeat(3))
    assert_close(rates(5, batch_step=True, warmup=4)[4:], cosine(11))
    assert_close(rates(5, warmup=4)[4:], cosine(4).repeat(3)[1:])


def test_a_run_that_is_extended_goes_on_along_the_longer_cosine(tmp_path):
    rates(2, out=tmp_path)
    assert_close(rates(5, out=tmp_path), cosine(5).repeat(3)[6:])
