"""A checkpoint is written behind the next steps, and holds the state of its own."""

import threading

import pytest
import torch

from hpctrain import DistributedTrainer
from hpctrain.runs import saving
from tests.training import assert_close, flat, in_order, plain_loop, regression, small_net


@pytest.mark.parametrize("has_room", [True, False])
def test_training_goes_on_while_it_is_written(tmp_path, monkeypatch, has_room):
    went_on, waits, write = threading.Event(), [], saving.write

    def slow_disk(state, path):
        if path.name.startswith(".step-000000002"):
            waits.append(went_on.wait(20 if has_room else 0.5))
        write(state, path)

    def after_step(*_):
        steps.append(None)
        if len(steps) == 4:
            went_on.set()

    monkeypatch.setattr(saving, "write", slow_disk)
    if not has_room:
        monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    steps, data = [], regression()
    settings = {"batch_size": 8, "shuffle": False, "checkpoint_every": 2, "report": False}
    DistributedTrainer(
        small_net(), out=tmp_path, epochs=1, step_callbacks=after_step, **settings
    ).fit(data)
    assert waits == [has_room]
    for step in (2, 4):
        saved = torch.load(tmp_path / "checkpoints" / f"step-{step:09}.pt", weights_only=True)
        optimizer = torch.optim.Adam((model := small_net()).parameters())
        expected = plain_loop(model, optimizer, in_order(data, 8)[:step])
        assert_close(flat(saved["model"]["weights"]), expected)
        assert saved["optimizers"][0]["state"][0]["step"] == step
