"""Small cases in which distributed trainers go wrong, on two real ranks."""

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, TrainDataBase
from tests.optim.test_distributed_optimizer import Complex, HalfLayer, TwoHeads, X, Y
from tests.optim.test_schedules import Line, zero_line
from tests.ranks import caught, on_ranks
from tests.trainer.test_trainer import Recorder
from tests.training import assert_close, flat, plain_loop, regression, small_net

pytestmark = pytest.mark.main_on_ranks

QUIET = {"print_loss": False, "shuffle": False, "epochs": 1, "optimizer": "sgd", "lr": 0.1}


def trainer_of(model, **settings):
    return DistributedTrainer(model, **QUIET | settings)


def column(*values):
    return np.array(values, float)[:, None]


def uneven_own_data(rank, _):
    model = zero_line()
    history = trainer_of(model, per_rank=True, batch_size=1).fit(Line([5, 2][rank], shift=rank))
    return flat(model), history["rows"], history["step"]


def global_means(*_):
    """The last batch is one row with a large error, which a mean of batch means would overrate."""
    trainer, x = trainer_of(zero_line(), lr=0, batch_size=4), column(*[0] * 5)
    history = trainer.fit((x, column(0, 1, 2, 3, 4)), (x, column(1, 1, 2, 2, 5)))
    return [history[name][0] for name in ("train_loss", "valid_loss", "valid_rows")]


def one_decision(*_):
    """Rank 0's own loss falls below the tolerance, and the global one does not."""
    data = (column(1, 0), column(1, 1))
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    return trainer_of(model, rel_loss_tol=0.45, epochs=4, lr=0.5, batch_size=2).fit(data)["epoch"]


def with_nan(*_):
    x, y = regression(8)
    x[5] = np.nan  # rank 1's row of step 3
    stopped = caught(lambda: trainer_of(small_net(), batch_size=2).fit((x, y)))
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    history = trainer_of(model, batch_size=4, on_nonfinite="skip").fit((x, y))
    return stopped, history["skipped"], flat(model.state_dict())


def batch_norm(_, folder):
    model, x = nn.BatchNorm1d(1).double(), column(-1, 1, 9, 11)
    trainer = trainer_of(model, batch_size=4, out=folder / "norm", report=False)
    loss = trainer.fit((x, x), (x, x))["valid_loss"][0]
    return (
        model.running_mean.item(),
        loss,
        (model.eval()(torch.tensor(x)) - torch.tensor(x)).square().mean().item(),
    )


def random_draws(*_):
    def run():
        model, seen = nn.Sequential(nn.Linear(1, 64), nn.Dropout(), nn.Linear(64, 1)), []
        model[1].register_forward_hook(lambda _, __, output: seen.append((output == 0).tolist()))

        def transform(batch):
            seen.append(torch.rand(1).item())
            return batch

        trainer_of(model, batch_size=2, transform=transform).fit((column(1, 1), column(1, 1)))
        return seen

    return run(), run()


class Shuffling(TrainDataBase):
    """Shuffles with the global generator, and does not know its number of batches."""

    n = len(X)

    def sample(self, batch_size, max_n=None):
        return [((X[:max_n],), Y[:max_n])]

    def __call__(self, batch_size, step_freq=1, epoch=1):
        return None, (((X[rows],), Y[rows]) for rows in torch.randperm(self.n).split(batch_size))


def unfreeze(*arguments):
    arguments[4].requires_grad_()


def frozen_at_first():
    model = small_net()
    model[0].requires_grad_(False)
    return model


def unusual_models(rank, _):
    found = {}
    for name, model, data, settings in [
        ("complex", Complex, (X, Y), {}),
        ("bfloat16", lambda: HalfLayer(3, 2).bfloat16(), (X, Y), {}),
        ("unused heads", TwoHeads, (X, Y), {"optimizer": "adamw"}),
        ("unfrozen by a callback", frozen_at_first, (X, Y), {"epoch_callbacks": unfreeze}),
        ("own batches", small_net, Shuffling(), {"step_freq": 2}),
    ]:
        torch.manual_seed(rank)
        trainer = trainer_of(model(), batch_size=3, epochs=3, **settings)
        trainer.fit(data)
        found[name] = flat(trainer.model)
    return found


def capped(*_):
    model, calls = small_net(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    trainer_of(model, parallel_processes=1).fit((X, Y), (X, Y))
    return len(calls), flat(model)


def refusals(rank, _):
    callback, model = Recorder(), small_net()
    if rank == 1:
        model.register_forward_hook(lambda *_: 1 / 0)
    return [
        caught(lambda: trainer_of(small_net(outputs=2 + rank)).fit((X, Y))),
        caught(lambda: trainer_of(small_net()).fit((X[rank:], Y[rank:]))),
        caught(lambda: trainer_of(small_net(), batch_size=1).fit((X, Y[:, 0]))),  # rank 1 is idle
        caught(lambda: trainer_of(model, step_callbacks=callback).fit((X, Y))),
        callback.closed,
    ]


def on_its_own_communicator(rank, _):
    from mpi4py import MPI

    trainer = trainer_of(small_net(), comm=MPI.COMM_WORLD.Split(rank), epochs=1 + rank)
    return trainer.size, trainer.fit((X, Y))["epoch"]


def idle_until_it_predicts(*_):
    trainer = trainer_of(model := nn.Bilinear(3, 3, 2).double(), batch_size=1)
    trainer.fit(((X, X), Y))
    return trainer.predict((X, X)), model(*[torch.as_tensor(X)] * 2).detach()


def narrow_validation_on_one_rank(rank, _):
    trainer = trainer_of("mlp", per_rank=True)
    return caught(lambda: trainer.fit((X, Y), (X, Y[:, : 2 - rank])))


CASES = [
    uneven_own_data, global_means, one_decision, with_nan, batch_norm, random_draws,
    unusual_models, capped, refusals, on_its_own_communicator, idle_until_it_predicts,
    narrow_validation_on_one_rank,
]  # fmt: skip


def run_cases(folder):
    rank = DistributedTrainer().rank
    return {case.__name__: case(rank, folder) for case in CASES}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    first, second = on_ranks(2, run_cases, tmp_path_factory.mktemp("runs"))
    return {name: (first[name], second[name]) for name in first}


def test_a_rank_whose_own_data_ends_early_idles(found):
    long, short, model = Line(5, shift=0), Line(2, shift=1), zero_line()
    batches = [
        [torch.cat([getattr(d, n)[i : i + 1] for d in (long, short)]) for n in "xy"]
        for i in range(5)
    ]
    expected = plain_loop(model, torch.optim.SGD(model.parameters(), 0.1), batches)
    for weights, rows, steps in found["uneven_own_data"]:
        assert (rows, steps) == ([7], [5])
        assert_close(weights, expected)


def test_losses_are_means_over_all_rows(found):
    assert_close(found["global_means"], [[30 / 5, 35 / 5, 5]] * 2)


def test_ranks_stop_by_the_global_loss(found):
    assert found["one_decision"] == ([1, 2, 3, 4],) * 2


def test_a_nan_row_stops_or_skips_the_same_step_everywhere(found):
    for stopped, skipped, state in found["with_nan"]:
        assert "At step 3, in epoch 1, the loss is nan on rank 1" in stopped
        assert skipped == [1]
        assert np.isfinite(state).all()
    assert_close(found["with_nan"][0][2], found["with_nan"][1][2], 0)


def test_validation_uses_one_set_of_statistics(found):
    for running_mean, reported, expected in found["batch_norm"]:
        # One step with a momentum of 0.1, towards the mean of all four rows.
        assert (running_mean, reported) == pytest.approx((0.1 * 5, expected))


def test_random_draws_differ_between_ranks_and_repeat(found):
    (first, again), (second, _) = found["random_draws"]
    assert first == again
    assert [ours != theirs for ours, theirs in zip(first, second, strict=True)] == [True, True]


def test_unusual_models_match_one_rank(found):
    first, second = found["unusual_models"]
    for name, expected in unusual_models(0, None).items():
        assert_close(first[name], expected, {"complex": 1e-5, "bfloat16": 0.05}.get(name, 1e-10))
        assert_close(second[name], first[name], 0)
    assert not np.allclose(first["unfrozen by a callback"][:24], flat(small_net())[:24])


def test_a_capped_rank_runs_no_forward_pass_and_makes_the_same_update(found):
    (working_calls, weights), (capped_calls, capped_weights) = found["capped"]
    assert (working_calls, capped_calls) == (2, 0)
    assert_close(capped_weights, weights, 0)


def test_every_rank_raises_what_one_finds(found):
    for models, data, shapes, _, _ in found["refusals"]:
        assert models.startswith("InputError: The models differ between ranks")
        assert data.startswith("InputError: The ranks have different training data")
        assert shapes.startswith("InputError: The model's output has shape")
    (*_, on_first, closed), (*_, on_second, _) = found["refusals"]
    assert (on_first, closed) == ("PeerFailure: Rank 1 failed: division by zero", 1)
    assert on_second == "ZeroDivisionError: division by zero"


def test_a_rank_that_never_trained_predicts_from_all_inputs(found):
    for predicted, expected in found["idle_until_it_predicts"]:
        assert_close(predicted, expected)


def test_rows_that_do_not_fit_on_one_rank_are_refused_on_all(found):
    for message in found["narrow_validation_on_one_rank"]:
        assert message.startswith("InputError: The model gives rows of shape [[2]]")


def test_ranks_may_train_apart_on_their_own_communicators(found):
    assert found["on_its_own_communicator"] == ((1, [1]), (1, [1, 2]))
