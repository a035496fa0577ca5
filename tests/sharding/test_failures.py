"""A sharded run that is killed resumes exactly, and one rank's error ends all ranks."""

import os
import shutil
import signal
from itertools import count

import pytest
import torch
from torch import nn

from hpctrain import load_model
from hpctrain.distributed.startup import join
from hpctrain.runs import share_files
from tests.sharding.test_features import USUAL, X, Y
from tests.support import hpctrain, write_h5
from tests.training import assert_close, fit_here, flags, flat, in_order, plain_loop, small_net

HERE = "tests.sharding.test_failures"


def net_that_kills_a_third_rank():
    """That rank writes two files in each save, and dies in the middle of its eighth."""
    numbers, save_file = count(1), share_files.save_file

    def save_or_die(content, path):
        save_file(content, path)
        if next(numbers) == 8:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    if join().rank == 2:
        share_files.save_file = save_or_die
    return small_net()


def settings_in(folder, model):
    data = write_h5(folder / "data.h5", x=X, y=Y)
    return USUAL | {"train": data, "model": f"{HERE}:{model}", "shuffle": False, "report": False}


def test_a_run_killed_in_a_save_on_three_ranks_resumes_on_two_and_on_one(tmp_path, capsys):
    settings = settings_in(tmp_path, "net_that_kills_a_third_rank") | {"checkpoint_every": 1}
    one, two = tmp_path / "one", tmp_path / "two"
    words = flags(**settings, shard_model="Linear", keep_checkpoints=1, out=two)
    hpctrain("fit", *words, ranks=3, status=None)
    assert list((two / "shares").glob(".*.partial"))
    shutil.copytree(two, one)
    assert "Resuming after step 3" in hpctrain("fit", *words, ranks=2).stdout
    fit_here(**settings, shard_model="none", out=one)
    assert "Resuming after step 3" in capsys.readouterr().out
    net = small_net()
    expected = plain_loop(net, torch.optim.Adam(net.parameters(), 0.02), in_order((X, Y), 6, 2))
    for run in (one, two):
        assert_close(flat(load_model(run)), expected, 1e-9)
    assert len(list((two / "shares").iterdir())) == 4  # each rank's last weights and moments


class Failing(nn.Sequential):
    """Fails on one rank between two units, so that the other waits for the second's weights."""

    def __init__(self, in_training):
        super().__init__(nn.Linear(3, 4), nn.Linear(4, 2))
        self.in_training = in_training

    def forward(self, x):
        x = self[0](x)
        if join().rank == 1 and self.training == self.in_training:
            raise ValueError("a fault")
        return self[1](x)


@pytest.mark.parametrize("in_training", ["true", "false"])
def test_an_error_on_one_rank_is_told_once(tmp_path, in_training):
    settings = settings_in(tmp_path, "Failing") | {"model_args": f"in_training={in_training}"}
    words = flags(**settings, valid_fraction=0.5, shard_model="Linear", out=tmp_path / "run")
    lines = hpctrain("fit", *words, ranks=2, status=1).stderr.splitlines()
    told = [line for line in lines if "hpctrain: error" in line]
    assert told == ["hpctrain: error: on rank 1: ValueError: a fault"]
