"""With slices, a run has the same bits on any ranks."""

import copy
import math
import os
import signal
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hpctrain import DistributedTrainer, InputError
from hpctrain.data.sizing import share
from hpctrain.distributed.ordered_sum import Tree, cover, exact_parts, rounded_sum
from hpctrain.optim import GatheredSGD
from tests import hosts
from tests.ranks import on_ranks
from tests.support import ROOT, python
from tests.train import sliced
from tests.training import assert_close, fit_here, flat, metrics, regression, summary

MAIN = ["plain", "overlapped", "sharded"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sliced")
    sliced.write_data(folder)
    return folder, sliced.outcomes(folder, "mpi")


def assert_same(of_ranks, expected):
    for rank, of_backends in enumerate(of_ranks):
        for backend, found in of_backends.items():
            assert found
            for name, outcome in found.items():
                assert outcome == expected[name], (rank, backend, name)


def everything(folder):
    main = sliced.on_each_backend(folder, ["horovod", "torch"], MAIN)
    return main | sliced.on_each_backend(folder, ["mpi"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "ranks",
    [2, 3, pytest.param(5, marks=pytest.mark.long), pytest.param(7, marks=pytest.mark.long)],
)
def test_any_ranks_and_backends_give_the_same_bits(alone, ranks):
    folder, expected = alone
    assert expected["plain"] == expected["overlapped"]
    assert expected["plain"][0] != expected["accumulated"][0]
    assert_same(on_ranks(ranks, everything, folder, timeout=400), expected)


@pytest.mark.slow
def test_two_hosts_give_the_same_bits(alone):
    folder, expected = alone
    arguments = folder, ["horovod", "mpi", "torch"], MAIN
    with hosts.cluster() as cluster:
        found = on_ranks(2, sliced.on_each_backend, *arguments, launcher=cluster.python(2))
    assert_same(found, expected)


def train_and_perhaps_die(out, last_step):
    steps = iter(range(1, 1000))

    def die(*_):
        if next(steps) == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    settings = sliced.USUAL | {"epochs": 4, "valid_fraction": 0.2, "ema": 0.9, "report": False}
    DistributedTrainer(
        sliced.noisy_net(),
        transform=sliced.jittered,
        step_callbacks=die,
        out=out,
        checkpoint_every=1,
        **settings,
    ).fit(regression(120))


@pytest.mark.slow
def test_a_killed_run_resumes_on_other_ranks_to_the_same_bits(tmp_path):
    train_and_perhaps_die(tmp_path / "whole", None)
    for ranks, last_step in ((3, 7), (2, None)):
        call = f"train_and_perhaps_die({str(tmp_path / 'cut')!r}, {last_step})"
        program = f"from {__name__} import *; {call}"
        done = python("-c", program, ranks=ranks, status=None if last_step else 0, cwd=ROOT)
    assert "Resuming after step" in done.stdout
    whole, cut = (
        [{k: v for k, v in line.items() if k not in sliced.TIMINGS} for line in metrics(run)]
        for run in (tmp_path / "whole", tmp_path / "cut")
    )
    assert len(whole) == 4 and whole == cut
    assert (
        summary(tmp_path / "whole")["weights_digest"] == summary(tmp_path / "cut")["weights_digest"]
    )


@pytest.mark.parametrize("step_freq", [1, 2])
def test_the_result_is_that_of_a_plain_loop_over_the_slices(step_freq):
    x, y = map(torch.tensor, regression(40))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).double()
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9)
    for rows in torch.arange(40).split(20 * step_freq) * 2:
        optimizer.zero_grad()
        slices = [one for batch in rows.split(20) for one in batch.tensor_split(6)]
        for number, some in enumerate(slices):
            plain[1].momentum = 0.0 if number else 0.1  # running statistics follow the first
            ((plain(x[some]) - y[some]).square().sum() / y[rows].numel()).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
    settings = {"optimizer": "sgd momentum=0.9", "lr": 0.1, "clip_grad": 0.5, "shuffle": False}
    settings |= {"slices": 6, "batch_size": 20, "step_freq": step_freq, "epochs": 2}
    DistributedTrainer(model, **settings).fit((x, y))
    assert_close(flat(model), flat(plain))
    assert_close(model[1].running_var, plain[1].running_var)


def test_slices_draw_different_random_numbers():
    drawn = []

    def objective(model, batch):
        drawn.append(torch.rand(()).item())
        return model(batch["x"]).square()

    settings = {"slices": 4, "batch_size": 8, "epochs": 1, "objective": objective}
    DistributedTrainer(nn.Linear(3, 2), **settings).fit(regression(16))
    assert len(set(drawn)) == 8


def test_every_run_has_a_digest_and_the_header_names_the_idle_time(tmp_path, capsys):
    sliced.write_data(tmp_path)
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        fit_here(train=tmp_path / "table", out=tmp_path / name, epochs=1, seed=seed)
    first, again, other = (
        summary(tmp_path / n)["weights_digest"] for n in ("first", "again", "other")
    )
    assert first == again != other
    words = "--train", tmp_path / "table", "--epochs", 1, "--slices", 3, "--report", "false"
    done = python("-m", "hpctrain.fit", *words, "--out", tmp_path / "uneven", ranks=2)
    assert "Slices: 3 | Idle: 25% of the ranks' time" in done.stdout


class SetsItselfUp(nn.Linear):
    is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.bias.data.fill_(x.mean())
            self.is_ready = True
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("mlp", {"per_rank": True}, "slices cannot go with per_rank, since the rows"),
        ("mlp", {"compression": "float16"}, "slices cannot go with compression"),
        ("mlp", {"batch_size": 3}, "A batch of 3 rows cannot be cut into 4 slices"),
        ("mlp", {"optimizer": GatheredSGD}, "gets a gradient from each rank"),
        (
            "mlp",
            {"optimizer": "sgd", "shard_optimizer": True, "threads": 2, "device": "cpu"},
            "several threads",
        ),
        (SetsItselfUp(3, 2), {}, "The model changes bias as it runs"),
    ],
)
def test_what_cannot_be_exact_is_refused(model, settings, words):
    with pytest.raises(InputError, match=words):
        DistributedTrainer(model, slices=4, epochs=1, **settings).fit(regression())
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_a_gpu_repeats_its_bits(alone):
    assert sliced.outcomes(alone[0], "mpi", MAIN) == {name: alone[1][name] for name in MAIN}


@given(st.integers(1, 300), st.integers(1, 40))
def test_the_tree_is_the_same_for_any_ranks_and_each_sends_few_nodes(leaves, ranks):
    def summed(stretch):
        tree = Tree(leaves, lambda left, right: (left, right))
        for leaf in stretch:
            tree.add_leaf(leaf, leaf)
        return tree

    whole = summed(())
    for rank in range(ranks):
        nodes = summed(stretch := share(leaves, rank, ranks)).nodes
        assert len(nodes) == len(cover(stretch, leaves)) <= max(1, 2 * math.log2(leaves))
        whole.add(nodes)
    assert len(whole.nodes) == 1 and whole.nodes == summed(range(leaves)).nodes


@given(st.lists(st.floats(-1e30, 1e30), max_size=30), st.integers(1, 5))
def test_exact_sums_are_the_true_sum_rounded(numbers, ranks):
    parts = [exact_parts(some.tolist()) for some in np.array_split(numbers, ranks)]
    assert rounded_sum(np.concatenate(parts)) == float(sum(map(Fraction, numbers)))
