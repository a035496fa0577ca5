"""DistributedTrainer on one rank: forms of data, callbacks, models and precision."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hpctrain import DistributedTrainer, InputError, load_model
from hpctrain.callbacks import EpochPrinter, StepPrinter, TrainPrinter
from hpctrain.data import ShardedDataset
from tests.optim.test_schedules import Line, zero_line
from tests.support import python, write_h5
from tests.training import assert_close, flat, regression, saved_weights, small_net

X, Y = regression(30)


def trained(data, model=None, **settings):
    model = model or small_net()
    DistributedTrainer(model, **{"epochs": 2, "batch_size": 8} | settings).fit(data)
    return flat(model)


@pytest.mark.slow
def test_every_form_of_data_gives_the_same_run(tmp_path):
    path = write_h5(tmp_path / "data.h5", x=X, y=Y, a=X, b=Y)
    tensors = torch.tensor(X), torch.tensor(Y)
    forms = [
        [path],
        ShardedDataset(path),
        ShardedDataset(path, ["a", "b"]),
        (X, Y),
        [X.astype(">f8"), np.asfortranarray(Y)],
        {"x": X, "y": Y},
        tensors,
        TensorDataset(*tensors),
        list(zip(X, Y, strict=True)),
        [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)],
        [(x, y, f"id{i}") for i, (x, y) in enumerate(zip(X, Y, strict=True))],
    ]
    for settings in ({}, {"valid_fraction": 0.2, "drop_last": True}, {"allow_duplicates": True}):
        expected = trained(path, **settings)
        for form in forms:
            assert_close(trained(form, **settings), expected, 0)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + random.random() + np.random.rand(), Y[row]


def jitter(batch):
    (x,), y = batch
    return (x + torch.randn_like(x),), y


def test_random_draws_do_not_depend_on_the_workers():
    alone, with_workers = (trained(Noisy(), transform=jitter, workers=n) for n in (0, 2))
    assert_close(with_workers, alone, 0)
    assert not np.allclose(trained(Noisy()), alone)
    assert not np.allclose(trained(Noisy(), transform=jitter, seed=1, shuffle=False), alone)


def test_collate_fn_makes_the_batches():
    sequences = [(torch.ones(length, 3), torch.full((2,), length / 10)) for length in range(1, 9)]

    def summed(items):
        return torch.stack([x.sum(0) for x, _ in items]), torch.stack([y for _, y in items])

    assert_close(trained(sequences, collate_fn=summed), trained(summed(sequences)), 0)
    with pytest.raises(InputError, match="Give a collate_fn"):
        trained(sequences)


def test_a_loader_is_refused_with_the_remedy():
    with pytest.raises(InputError, match="Pass its dataset"):
        trained(DataLoader(list(zip(X, Y, strict=True))))


def test_the_hosts_random_state_and_threads_are_left_alone():
    model = small_net(dropout=0.5)
    before = torch.get_rng_state(), random.getstate(), torch.get_num_threads()
    trained((X, Y), model, threads=1)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), torch.get_num_threads()) == before[1:]


class Recorder:
    def __init__(self, fail=False):
        self.calls, self.closed, self.fail = [], 0, fail

    def __call__(self, *arguments):
        if self.fail:
            raise ZeroDivisionError
        self.calls.append([list(a) if hasattr(a, "__next__") else a for a in arguments])

    def close(self):
        self.closed += 1


def test_callbacks_get_each_steps_own_numbers():
    steps, epochs, other_epochs, ends, model = *(Recorder() for _ in range(4)), zero_line()
    history = DistributedTrainer(
        model, optimizer="sgd", lr=0.1, warmup=2, epochs=2, batch_size=4, cb_freq=3,
        step_callbacks=[steps], epoch_callbacks=[epochs, other_epochs], train_callbacks=[ends],
    ).fit(Line())  # fmt: skip
    reference, data = zero_line(), Line()
    for rate, ((x,), y) in zip([0.05, 0.1, 0.1], data.sample(4), strict=True):
        reference.zero_grad()
        (loss := nn.functional.mse_loss(reference(x), y)).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), math.inf)
        torch.optim.SGD(reference.parameters(), rate).step()
    assert len(steps.calls) == 2
    assert_close(steps.calls[0], [loss.item(), 0.1, norm.item()])
    for epoch, train_loss, test_loss, lr, seen_model, batches in (
        epochs.calls[1],
        other_epochs.calls[1],
    ):
        assert (epoch, train_loss, lr, seen_model) == (2, history["train_loss"][1], 0.1, model)
        assert math.isnan(test_loss)
        assert torch.equal(torch.cat([x for (x,), _ in batches]), data.x)
    assert ends.calls[0][:4] == [2, 2, history["train_loss"][1], True]
    assert [callback.closed for callback in (steps, epochs, ends)] == [1, 1, 1]


def test_callbacks_are_closed_after_an_error():
    steps, epochs, ends = Recorder(), Recorder(fail=True), Recorder()
    with pytest.raises(ZeroDivisionError):
        trained((X, Y), step_callbacks=steps, epoch_callbacks=epochs, train_callbacks=ends)
    assert ([callback.closed for callback in (steps, epochs, ends)], ends.calls) == ([1, 1, 1], [])


def test_printers_progress_and_tensorboard(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    lines = []
    history = DistributedTrainer(
        epochs=2, batch_size=15, tensorboard=True, show_progress=True, out=tmp_path, report=False,
        step_callbacks=StepPrinter(lines.append), epoch_callbacks=EpochPrinter(lines.append),
        train_callbacks=TrainPrinter(lines.append),
    ).fit((X, Y))  # fmt: skip
    assert [line.split()[0] for line in lines] == ["Loss:", "Loss:", "Epoch"] * 2 + ["Ran"]
    assert "Progress: 50% | Time left: 00:00:0" in capsys.readouterr().out
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss/train")
    assert [event.value for event in events] == pytest.approx(history["train_loss"])


class Slope(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = small_net(3, 1)

    def forward(self, x):
        x.requires_grad_()
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=self.training)[0]


def test_a_model_may_differentiate_by_its_input():
    trainer = DistributedTrainer(Slope(), lr=0.03, epochs=60, valid_fraction=0.2, print_loss=False)
    assert trainer.fit((X, np.ones_like(X)))["valid_loss"][-1] < 0.05
    assert trainer.predict(X).shape == X.shape


def test_a_lazy_model_is_completed_from_the_data():
    trainer = DistributedTrainer(nn.LazyLinear(2), epochs=1)
    trainer.fit((X, Y))
    assert trainer.model.weight.shape == (2, 3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.slow
def test_mixed_precision_learns_like_float32(precision):
    settings = {"lr": 0.01, "epochs": 30, "print_loss": False}
    full = DistributedTrainer(**settings).fit((X, Y))["train_loss"]
    mixed = DistributedTrainer(precision=precision, **settings).fit((X, Y))["train_loss"]
    assert mixed != full
    assert mixed[-1] == pytest.approx(full[-1], abs=0.01 * full[0])


def test_float16_overflow_lowers_the_scale_and_training_goes_on():
    steps, model = Recorder(), nn.Linear(3, 2)
    trained((X, 300 * Y), model, precision="float16", epochs=5, step_callbacks=steps)
    assert 0 < len(steps.calls) < 20
    assert np.isfinite(flat(model)).all()


def test_restore_goes_on_and_needs_the_object_again(tmp_path):
    path, run = write_h5(tmp_path / "data.h5", x=X, y=Y), tmp_path / "run"
    DistributedTrainer(small_net(), epochs=2, batch_size=8, out=run, report=False).fit(path)
    with pytest.raises(InputError, match="given its model as a Python object, <Sequential>"):
        DistributedTrainer.restore(run)
    trainer = DistributedTrainer.restore(run, model=small_net(seed=7), epochs=4)
    assert_close(trainer.predict(X), load_model(run, small_net())(torch.tensor(X)).detach())
    assert trainer.fit()["epoch"] == [1, 2, 3, 4]
    assert_close(saved_weights(run), trained(path, epochs=4), 0)


SCRIPT = """
import sys, numpy, torch
from hpctrain import DistributedTrainer
from tests.training import flat, regression, small_net

class Net(torch.nn.Sequential):
    pass

model = Net(*small_net())
optimizer = torch.optim.Adam(model.parameters())
trainer = DistributedTrainer(model, optimizer=optimizer, epochs=2, batch_size=8, ranks=2)
history = trainer.fit(regression(30))
assert len(optimizer.state) == 4 and history["rows"] == [30, 30]
numpy.save(sys.argv[1], flat(model))
"""


def test_a_plain_script_starts_local_ranks_and_its_model_ends_up_trained(tmp_path):
    assert "Ranks: 2 | Backend: horovod" in python("-c", SCRIPT, tmp_path / "weights.npy").stdout
    assert_close(np.load(tmp_path / "weights.npy"), trained((X, Y)))


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
def test_a_gpu_learns_like_the_cpu(precision):
    settings = {"lr": 0.01, "epochs": 30, "batch_size": 8, "valid_fraction": 0.2}
    on_cpu = DistributedTrainer(device="cpu", **settings).fit((X, Y))["train_loss"]
    on_gpu = DistributedTrainer(precision=precision, **settings).fit((X, Y))
    assert on_gpu["train_loss"][-1] == pytest.approx(on_cpu[-1], abs=0.01 * on_cpu[0])
