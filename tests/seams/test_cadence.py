"""Each cadence ends epochs where it says, and none changes an update."""

import os
import signal

import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer, TrainDataBase
from hpctrain.base.errors import Interrupted
from hpctrain.distributed.startup import join
from hpctrain.settings.run_spec import RunSpec
from hpctrain.train.cadence import Cadence, EveryNSteps, EveryPass
from hpctrain.workflows.fitting import fit
from tests.ranks import on_ranks
from tests.training import (
    assert_close,
    flat,
    in_order,
    plain_loop,
    regression,
    small_net,
    uneven_shards,
)

DATA = regression(14)  # a pass has batches of 4, 4, 4 and 2 rows
STEPS = 12
# Each cadence with the `epoch_steps` that chooses it, and the length of its epochs.
CADENCES = {
    EveryPass(): (None, 4),
    EveryNSteps(1): (1, 1),
    EveryNSteps(3): (3, 3),
    EveryNSteps(4): (4, 4),
    EveryNSteps(6): (6, 6),
}
SETTINGS = {"print_loss": False, "report": False, "lr": 0.05, "batch_size": 4}
each_cadence = pytest.mark.parametrize("cadence", CADENCES, ids=repr)


def trained(cadence, model, data=DATA, steps=STEPS, step_callbacks=(), **settings):
    epoch_steps, length = CADENCES[cadence]
    settings = SETTINGS | {"model": model, "epochs": steps // length} | settings
    spec = RunSpec.of(settings | {"epoch_steps": epoch_steps}, step_callbacks=step_callbacks)
    job = fit(spec, join(), data, DATA).job
    assert job.cadence == cadence
    return job


class Batches(TrainDataBase):
    """Tells no number of batches, and notes the passes that it is asked for."""

    n = 14

    def __init__(self):
        self.passes = []

    def __call__(self, batch_size, step_freq, epoch):
        self.passes.append(epoch)
        return None, (((torch.tensor(x),), torch.tensor(y)) for x, y in in_order(DATA, batch_size))

    def sample(self, batch_size, max_n):
        return [((torch.tensor(DATA[0]),), torch.tensor(DATA[1]))]


def test_every_cadence_is_in_this_suite():
    assert set(map(type, CADENCES)) == set(Cadence.__subclasses__())


@each_cadence
@pytest.mark.parametrize("source", [lambda: DATA, Batches], ids=["arrays", "own batches"])
def test_the_updates_are_plain_pytorchs_and_the_records_follow_the_epochs(cadence, source):
    length, batches = CADENCES[cadence][1], in_order(DATA, 4, 3)
    plain, (x, y) = small_net(), map(torch.tensor, DATA)
    optimizer, expected = torch.optim.Adam(plain.parameters(), 0.05), []
    for start in range(0, STEPS, length):
        plain_loop(plain, optimizer, epoch := batches[start : start + length])
        rows = sum(len(inputs) for inputs, _ in epoch)
        expected.append([start + length, rows, (plain(x) - y).square().mean().item()])

    job = trained(cadence, model := small_net(), data := source(), shuffle=False)
    assert_close(flat(model), flat(plain))
    assert_close([[r["step"], r["rows"], r["valid_loss"]] for r in job.progress.history], expected)
    assert cadence.steps_per_epoch(4) == length
    if isinstance(data, Batches):
        assert data.passes == [1, 2, 3]


@each_cadence
def test_a_schedule_counts_epochs(cadence):
    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    rates = [
        record["lr"] for record in trained(cadence, small_net(), schedule=halving).progress.history
    ]
    assert_close(rates, 0.05 * 0.5 ** np.arange(STEPS // CADENCES[cadence][1]))


@each_cadence
@pytest.mark.parametrize("stop_after", [4, 6])
def test_shuffling_and_dropout_do_not_depend_on_it_across_a_resume(cadence, stop_after, tmp_path):
    shards = str(uneven_shards(tmp_path, sizes=(5, 9)))
    expected = small_net(dropout=0.3)
    DistributedTrainer(expected, epochs=3, **SETTINGS).fit(shards)

    steps = []

    def stop(*_):
        steps.append(None)
        if len(steps) == stop_after:
            os.kill(os.getpid(), signal.SIGTERM)

    run = {"data": shards, "out": tmp_path / "run"}
    with pytest.raises(Interrupted):
        trained(cadence, small_net(dropout=0.3), step_callbacks=[stop], **run)
    job = trained(cadence, model := small_net(dropout=0.3), **run)
    np.testing.assert_array_equal(flat(model), flat(expected))
    length = CADENCES[cadence][1]
    assert [r["step"] for r in job.progress.history] == list(range(length, STEPS + 1, length))


class Centred(torch.nn.Linear):
    """Has a buffer that follows each rank's own rows, and that the updates depend on."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 2, dtype=torch.float64)
        self.register_buffer("centre", torch.zeros(3, dtype=torch.float64))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.centre)


def weights_with_each_cadence():
    return [flat(trained(cadence, Centred(), backend="mpi").scaled.model) for cadence in CADENCES]


def test_the_ranks_own_buffers_do_not_depend_on_it():
    (first, *others), _ = on_ranks(2, weights_with_each_cadence)
    for weights in others:
        np.testing.assert_array_equal(weights, first)
