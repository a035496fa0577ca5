"""Callbacks get an epoch's named numbers, and can end a run."""

from functools import partial

import pytest

from hpctrain import DistributedTrainer, InputError
from tests.ranks import on_ranks
from tests.training import assert_close, flat, metrics, regression, small_net, summary

DATA = regression(8)
QUIET = {"print_loss": False, "report": False, "batch_size": 4}


def test_a_parameter_named_metrics_gets_the_epochs_line(tmp_path):
    alone, last, named, bound = [], [], [], []
    callbacks = [
        lambda metrics: alone.append(metrics),
        lambda *_, metrics=None: last.append(metrics),
        lambda metrics, epoch: named.append((epoch, metrics.pop("epoch"))),
        partial(lambda epoch, *_, metrics: metrics.append(epoch), metrics=bound),
    ]
    settings = {"epochs": 2, "out": tmp_path, "epoch_callbacks": callbacks}
    DistributedTrainer(small_net(), **settings, **QUIET).fit(DATA, DATA)
    assert alone == last == metrics(tmp_path)
    assert (named, bound) == ([(1, 1), (2, 2)], [1, 2])


@pytest.mark.parametrize("kind", ["step_callbacks", "epoch_callbacks", "train_callbacks"])
def test_a_callback_that_cannot_take_its_arguments_is_refused_before_training(kind, tmp_path):
    callback = (lambda epoch: None) if kind == "epoch_callbacks" else (lambda metrics: None)
    with pytest.raises(InputError, match=f"is among {kind}, which must take"):
        DistributedTrainer(out=tmp_path / "run", **{kind: callback}, **QUIET).fit(DATA)
    assert not (tmp_path / "run").exists()


def stopped_runs(folder):
    """Stop in epoch 2 of 5 by each kind of callback, and give each command twice."""
    found = []
    for kind, last_call in [("epoch_callbacks", 2), ("step_callbacks", 3)]:
        calls = iter(range(last_call - 1))
        settings = {kind: lambda *_, calls=calls: next(calls), "out": folder / kind, "epochs": 5}
        for _ in range(2):
            DistributedTrainer(model := small_net(), **settings, **QUIET).fit(DATA)
            found.append(flat(model))
    return found


def test_stop_iteration_ends_the_run_on_all_ranks(tmp_path, capsys):
    DistributedTrainer(expected := small_net(), epochs=2, **QUIET).fit(DATA)
    for found in [stopped_runs(tmp_path / "1"), *on_ranks(2, stopped_runs, tmp_path / "2")]:
        assert_close(found, [flat(expected)] * 4)
    assert capsys.readouterr().out.count("has already finished. It was stopped by callback") == 2
    ends = [summary(run) for run in tmp_path.glob("*/*_callbacks")]
    assert [(e["status"], e["stopped_by"], e["epochs"]) for e in ends] == [
        ("finished", "callback", 2)
    ] * 4
