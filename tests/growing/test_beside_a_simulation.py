"""A real simulation and a real trainer side by side, through a requeue and through SIGKILL."""

import os
import signal
import sys

import pytest
import torch

from hpctrain import DistributedTrainer
from hpctrain.data import ShardWriter
from hpctrain.runs import file_record
from tests.growing.simulating import (
    QUIET,
    add_shard,
    after_epochs,
    plain_weights,
    recorded,
    rows,
    rows_of_pass,
)
from tests.hosts import cluster
from tests.manual.pages import like_a_clone, words_of
from tests.programs.models import net
from tests.support import PROGRAMS, ROOT, finish, start
from tests.training import assert_close, flags, flat, metrics, saved_weights, small_net, summary

ROUNDS = 12


def test_the_example_on_two_hosts_through_a_requeue(tmp_path):
    shards, run, log = tmp_path / "shards", tmp_path / "run", tmp_path / "log"
    # The expected weights are worked out pass by pass, so an epoch must be one pass.
    changes = {"shards run": f"shards run {ROUNDS} 0.3", "--epoch_steps 500 --epochs 20": ""}
    _, *words = words_of("live.md", "sbatch", changes)
    settings = {"epochs": 3 * ROUNDS}
    settings |= {"model": f"{PROGRAMS}/models.py:net", "dtype": "float64", "lr": 0.01}
    settings |= {"after_update": f"{PROGRAMS}/pacing.py:keep_pace", "batch_size": 128}
    with cluster() as hosts:
        job = hosts.sbatch(
            *("-o", log, *words, *flags(**settings)),
            env={"SHARDS": str(shards), "ROUNDS": str(ROUNDS)},
            cwd=like_a_clone(tmp_path),
        )
        assert hosts.wait(job, 240) == "COMPLETED", log.read_text()

    attempts, epochs = summary(run)["attempts"], metrics(run)
    assert [(one["ranks"], one["ended"]) for one in attempts] == [(2, "requeued"), (2, "finished")]
    assert len({clock["host"] for clock in summary(run)["rank_seconds"]}) == 2
    assert len(recorded(run)) > 2
    assert epochs[-1]["rows"] + epochs[-1]["valid_rows"] == 2 * 50 * ROUNDS
    ever_trained, ever_held = set(), set()
    for epoch in epochs:
        trained, held = rows_of_pass(run, epoch["epoch"])
        assert (epoch["rows"], epoch["valid_rows"]) == (len(trained), len(held))
        ever_trained.update(trained[:, 0])
        ever_held.update(held[:, 0])
    assert not ever_trained & ever_held
    torch.manual_seed(0)
    expected = plain_weights(run, net().double(), summary(run)["step"], 128, 0.01)
    assert_close(saved_weights(run), expected, 1e-9)
    assert "the model's largest error is" in log.read_text()


def fit(folder, events):
    model = small_net()
    settings = {"follow": True, "valid_fraction": 0.2, "batch_size": 16, "lr": 0.01, "epochs": 4}
    settings |= QUIET | {"out": folder / "run", "checkpoint_every": 1}
    DistributedTrainer(model, epoch_callbacks=after_epochs(events), **settings).fit(folder / "data")
    return flat(model)


def die_in_mid_shard(folder):
    writer = ShardWriter(folder / "data", shard_rows=20)
    writer.append(**rows(40, 30))
    os.kill(os.getpid(), signal.SIGKILL)


def die_while_taking_in(folder, has_recorded):
    append = file_record.append

    def fatal(*arguments):
        if has_recorded:
            append(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    file_record.append = fatal
    fit(folder, {2: lambda: add_shard(folder / "data", 60, 40)})


def killed(function, *arguments):
    call = f"{function.__name__}(*{arguments!r})"
    code = f"from pathlib import PosixPath; from {__name__} import *; {call}"
    finish(start(sys.executable, "-c", code, cwd=ROOT), status=-signal.SIGKILL)


@pytest.mark.parametrize("has_recorded", [False, True])
def test_a_killed_writer_and_a_killed_trainer_lose_nothing(tmp_path, has_recorded):
    add_shard(tmp_path / "data", 0, 40)
    if has_recorded:
        add_shard(tmp_path / "data", 40, 20)
    else:
        killed(die_in_mid_shard, tmp_path)
        assert list(tmp_path.glob("data/.*.partial"))
    killed(die_while_taking_in, tmp_path, has_recorded)
    weights = fit(tmp_path, {})
    run = tmp_path / "run"
    assert [epoch["rows"] for epoch in metrics(run)] == [48, 48, 80, 80]
    assert [len(one["files"]) for one in recorded(run)] == [2, 1]
    assert_close(weights, plain_weights(run, small_net(), summary(run)["step"], 16, 0.01))
