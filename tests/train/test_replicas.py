"""Buffers and other state that each rank has for itself do not change the result unnoticed."""

import os
import signal
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, Interrupted
from hpctrain.distributed.startup import join
from hpctrain.optim import DistributedOptimizer
from tests import support
from tests.ranks import caught, on_ranks
from tests.train.test_probe import QUIET, fit, tuned_run
from tests.training import assert_close, flat, regression, small_net


def cells_of(rank):
    return np.random.default_rng(rank).normal(10 * rank, 1 + rank, size=(40, 1))


def pooled_statistics():
    x, norm = cells_of(join().rank), nn.BatchNorm1d(1, momentum=None)
    settings = QUIET | {"per_rank": True, "batch_size": 40, "epochs": 3}
    DistributedTrainer(nn.Sequential(norm, nn.Linear(1, 1)).double(), **settings).fit((x, x))
    return norm.running_mean.item(), norm.running_var.item()


class Centred(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(3).double(), small_net())
        self.register_buffer("total", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("largest", torch.ones((), dtype=torch.float64), persistent=False)

    def forward(self, x):
        if self.training:
            self.total += x.sum(0)
            self.largest += x.abs().max()
        return super().forward(x) + self.total[:2] / self.largest


def with_running_buffers(stop_after=0, **settings):
    model, steps = Centred(), []

    def count(*_):
        steps.append(None)
        if len(steps) == stop_after:
            os.kill(os.getpid(), signal.SIGUSR1)

    with suppress(Interrupted):
        fit(model, step_callbacks=count, **{"epochs": 3} | settings)
    return flat(model.state_dict()), len(steps)


class Offset(nn.Linear):
    offset = torch.zeros(2)  # a class's tensor is no plain value

    def forward(self, x):
        return super().forward(x) + self.offset


def with_class_tensor(kind):
    def replace(*_):
        Offset.offset = Offset.offset + 1

    Offset.offset = torch.zeros(2)
    return caught(lambda: fit(Offset(3, 2), epochs=1, **{kind: replace}))


def with_new_rows():
    x, y = regression(12)
    trainer = DistributedTrainer(small_net(), epoch_callbacks=lambda *_: x.fill(1), **QUIET)
    return caught(lambda: trainer.fit((x, y)))


def with_a_lock():
    model = small_net()
    return fit(model, epochs=2, epoch_callbacks=lambda *_: setattr(model, "lock", threading.Lock()))


class Late(nn.Sequential):
    """Changes a weight in its fifth call alone, which no checksum is due to see."""

    def __init__(self, by_rows):
        super().__init__(*small_net())
        self.by_rows, self.calls = by_rows, 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 5:
            with torch.no_grad():
                self[0].bias += x.sum() if self.by_rows else 0.5
        return super().forward(x)


def own_loop(given):
    model = nn.Linear(3, 2)
    model.register_buffer("features", torch.full((3,), 1.0 + join().rank))
    model.register_buffer("constant", torch.ones(1).expand(4))
    model.register_buffer("mine", torch.tensor(join().rank), persistent=False)
    DistributedOptimizer(torch.optim.SGD(model.parameters()), given(model))
    return model.features.tolist(), model.mine.item()


def cases(folder):
    sharded = {"shard_optimizer": True, "bucket_size": "64B", "epochs": 2}
    return {
        "statistics": pooled_statistics(),
        "whole": with_running_buffers(),
        "saved": with_running_buffers(out=folder / "saved", checkpoint_every=1),
        "stopped": [with_running_buffers(stop, out=folder / "stopped") for stop in (4, 0)],
        "extended": [with_running_buffers(epochs=n, out=folder / "extended") for n in (1, 3)],
        "per_rank": caught(
            lambda: DistributedTrainer(Centred(), per_rank=True, **QUIET).fit(
                regression(8, seed=join().rank)
            )
        ),
        "tuned": [tuned_run(kind, epochs=2, slices=2) for kind in KINDS],
        "class tensor": list(map(with_class_tensor, KINDS)),
        "new rows": with_new_rows(),
        "lock": with_a_lock(),
        "sharded, alike": fit(Late(by_rows=False), **sharded),
        "sharded, by rows": caught(lambda: fit(Late(by_rows=True), **sharded)),
        "own loop": [own_loop(lambda model: model), own_loop(nn.Module.named_parameters)],
    }


KINDS = "epoch_callbacks", "step_callbacks"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, cases, tmp_path_factory.mktemp("runs"))


def test_batchnorm_has_the_statistics_of_all_ranks_rows(ranks):
    rows = np.concatenate([cells_of(0), cells_of(1)])
    for found in ranks:
        mean, variance = found["statistics"]
        assert_close(mean, rows.mean())
        assert variance == pytest.approx(rows.var(ddof=1), rel=0.02)


def test_saves_and_resumes_keep_the_bits_of_running_buffers(ranks):
    assert 0 < ranks[0]["stopped"][1][1] < ranks[0]["whole"][1]
    for found in ranks:
        for state, _ in (found["saved"], found["stopped"][1], found["extended"][1]):
            np.testing.assert_array_equal(state, ranks[0]["whole"][0])


def test_buffers_that_cannot_be_pooled_are_refused_with_per_rank(ranks):
    for found in ranks:
        assert found["per_rank"].startswith("InputError: The buffers total follow each rank's")


def test_plain_values_reach_all_ranks_wherever_they_are_kept(ranks):
    expected = [tuned_run(kind, epochs=2, slices=2) for kind in KINDS]
    for found in ranks:
        assert_close(found["tuned"], expected)


def test_changes_that_only_rank_zero_has_stop_the_run(ranks):
    for found in ranks:
        for message in found["class tensor"]:
            assert message.startswith("RunError: A callback has changed something")
            assert "after_update" in message
        assert found["new rows"].startswith("RunError: A callback has changed the training data")


def test_a_change_that_cannot_be_sent_and_bears_on_nothing_is_let_be(ranks):
    for found in ranks:
        assert_close(found["lock"], fit(small_net(), epochs=2))


def test_a_sharded_update_hides_no_change_of_the_weights(ranks):
    for found in ranks:
        assert_close(found["sharded, alike"], fit(Late(by_rows=False), epochs=2))
        assert "drifted apart, in 0.bias" in found["sharded, by rows"]


def test_a_distributed_optimizer_shares_the_saved_buffers(ranks):
    for rank, found in enumerate(ranks):
        assert found["own loop"] == [([1, 1, 1], rank)] * 2


@pytest.mark.parametrize("ending", ["", "hvd.shutdown()"])
def test_a_script_may_start_and_end_horovod_itself(ending):
    pytest.importorskip("horovod")
    script = f"""
import horovod.torch as hvd, torch
from hpctrain.optim import DistributedOptimizer
hvd.init()
weight = torch.nn.Parameter(torch.zeros(()))
optimizer = DistributedOptimizer(torch.optim.SGD([weight], 1.0), backend="horovod")
(weight * hvd.rank()).backward()
optimizer.step()
assert weight.item() == -0.5
{ending}
"""
    support.finish(support.start(*support.python_on(2), "-c", script))
