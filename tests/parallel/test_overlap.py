"""That transfers really run beside the model, in the trainer and in a user's loop."""

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer
from hpctrain.distributed.startup import join
from hpctrain.optim import DistributedOptimizer
from hpctrain.parallel.routes import Traffic
from tests.hosts import cluster
from tests.parallel.awkward import Awkward, Layers, made
from tests.ranks import on_ranks
from tests.support import finish, start, write_h5
from tests.training import assert_close, flags, flat, regression, saved_weights, summary

X, Y = map(torch.as_tensor, regression(12))
BACKENDS = ("horovod", "mpi", "torch")
STEPS = 12


def watching(model, work):
    """For each step, how many buckets had left when the first layer got its gradient, and whether
    the last layer's weights were still to come when the first layer had run.
    """
    started, early, late, start_route = [], [], [], Traffic.start

    def after_first_layer(_, __, output):
        started.clear()
        late.append(type(model.last.weight) is not nn.Parameter)
        output.register_hook(lambda _: early.append(len(started)))

    model.first.register_forward_hook(after_first_layer)
    Traffic.start = lambda traffic, route: (started.append(None), start_route(traffic, route))
    work()
    Traffic.start = start_route
    return early, late


def own_loop(model, habit=None, rank=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if rank is not None:
        optimizer = DistributedOptimizer(optimizer, bucket_size=1024, **options)
    for step in range(STEPS):
        model.first.requires_grad_(habit != "unfreezes" or step > 4)
        (model if habit == "zeroes in place" else optimizer).zero_grad(set_to_none=False)
        if habit != "zeroes in place":
            model.zero_grad()
        edges = [0, 3, 8, 12] if habit != "varies" else [0, step % 5, 8, 12 - step % 3]
        rows = slice(0, edges[-1]) if rank is None else slice(*edges[rank : rank + 2])
        if habit == "looks alone" and rank == 1 and step % 4 == 3:
            model(X).sum().backward()
            optimizer.zero_grad()
        for _ in range(1 + step % 3 if habit == "accumulates" else 1):
            if len(X[rows]):
                nn.functional.mse_loss(model(X[rows]), Y[rows]).backward()
        if habit == "edits" and step > 4:
            model.head.weight.grad.data.neg_()
        optimizer.step(**{} if rank is None else {"count": len(X[rows])})
    return flat(model)


HABITS = (None, "varies", "accumulates", "edits", "zeroes in place", "looks alone", "unfreezes")


def model_for(habit):
    model = made(Awkward)
    model.rare.requires_grad_(False)  # in place, zeros would stand for no gradient
    model.first.requires_grad_(habit != "unfreezes")
    return model


def state_share():
    model, held = made(Layers), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_post_hook(
        lambda *_: held.append(sum(state["exp_avg"].numel() for state in optimizer.state.values()))
    )
    DistributedTrainer(model, optimizer=optimizer, epochs=2, shard_optimizer=True).fit((X, Y))
    return held[-1] / len(flat(model))


def cases():
    found, rank = {"state": state_share()}, join().rank
    for backend in BACKENDS:
        for shards in (False, True):
            settings = {"bucket_size": 1024, "shard_optimizer": shards, "backend": backend}
            trainer = DistributedTrainer(model := made(Layers), epochs=2, batch_size=3, **settings)
            found[backend, shards] = watching(model, lambda t=trainer: t.fit((X, Y)))
    for backend in BACKENDS:
        model = made(Layers)
        found[backend] = watching(
            model, lambda m=model, b=backend: own_loop(m, None, rank, backend=b)
        )
        for habit in HABITS:
            found[backend, habit] = own_loop(model_for(habit), habit, rank, backend=backend)
    files = psutil.Process().num_fds()
    for _ in range(3):
        own_loop(made(Layers), None, rank, backend="torch")
    return found | {"new files": psutil.Process().num_fds() - files}


@pytest.fixture(scope="module")
def everyone():
    return on_ranks(3, cases)


@pytest.mark.parametrize("backend", BACKENDS)
def test_buckets_leave_during_the_backward_pass(everyone, backend):
    for found in everyone:
        for early, _ in (found[backend], found[backend, False], found[backend, True]):
            assert early[0] == 0 and min(early[1:]) >= 4  # of 6


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_model_starts_before_its_last_weights_are_there(everyone, backend):
    for found in everyone:
        assert found[backend, True][1] == [False, False, True, True, False, True, True, True]
        assert not any(found[backend, False][1])


def test_one_optimizer_after_another_opens_no_more_sockets(everyone):
    assert [found["new files"] for found in everyone] == [0] * 3


def test_a_rank_holds_its_share_of_the_state(everyone):
    shares = [found["state"] for found in everyone]
    assert sum(shares) == pytest.approx(1) and max(shares) < 0.4


@pytest.mark.parametrize("habit", HABITS)
def test_a_users_loop_is_right_whatever_it_does(everyone, habit):
    expected = own_loop(model_for(habit), habit)
    for found in everyone:
        for backend in BACKENDS:
            assert_close(found[backend, habit], expected, 1e-9)


@pytest.mark.long
def test_between_hosts_it_needs_no_setting_and_compression_halves_the_bytes(tmp_path, monkeypatch):
    x, y = regression(64)
    job = {"train": write_h5(tmp_path / "data.h5", x=x, y=y), "hidden": [600, 600], "epochs": 4}
    job |= {"batch_size": 8, "dtype": "float32", "optimizer": "sgd", "report": False}

    def run(python, command, **settings):
        words = flags(**job | settings)
        return finish(start(*python, "-m", "hpctrain", command, *words), timeout=180).stdout

    sent = {}
    with cluster() as hosts:
        run(hosts.python(), "fit", out=tmp_path / "usual")
        checked = run(hosts.python(), "check")
        # Without a pause, idle Horovod sends megabytes for each second that a rank is held up.
        monkeypatch.setenv("HOROVOD_CYCLE_TIME", "5")
        for name, settings in {"full": {}, "half": {"compression": "bfloat16"}}.items():
            before = hosts.bytes_sent("n2")
            run(hosts.python(), "fit", out=tmp_path / name, **settings)
            sent[name] = hosts.bytes_sent("n2") - before
    DistributedTrainer(**{k: v for k, v in job.items() if k != "train"}, out=tmp_path / "one").fit(
        job["train"]
    )
    np.testing.assert_allclose(*(saved_weights(tmp_path / n) for n in ("usual", "one")), atol=1e-6)
    assert summary(tmp_path / "usual")["exchange"] == "3 buckets, overlapped, sharded"
    assert summary(tmp_path / "half")["exchange"] == "2 buckets, overlapped, in bfloat16"
    assert 0.45 < sent["half"] / sent["full"] < 0.55
    assert "% of the exchange is hidden" in checked
