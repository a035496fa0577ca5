"""A run does not resume with Python functions that compute something else than before."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from hpctrain import DistributedTrainer, InputError
from tests.support import ROOT
from tests.training import assert_close, flat, regression, small_net

DATA = regression(12)
QUIET = {"print_loss": False, "report": False, "lr": 0.05, "batch_size": 4}


def fit(**settings):
    DistributedTrainer(model := small_net(), **QUIET | settings).fit(DATA)
    return flat(model)


def clamp(model, limit):
    model[0].weight.clamp_(-limit, limit)


def in_a_closure(limit):
    calls = []
    return lambda model: (calls.append(1), clamp(model, limit))


def in_options(limit):
    options = SimpleNamespace(limit=limit, unused=object())
    return lambda model: clamp(model, options.limit)


class Clamper:
    def __init__(self, limit):
        self.bound = limit

    def __call__(self, model):
        clamp(model, self.bound)


def in_a_script(text):
    def make(limit):
        exec(text.format(limit), script := {"clamp": clamp})
        return script["edit"]

    return make


@pytest.mark.parametrize(
    "make",
    [
        in_a_closure,
        in_options,
        Clamper,
        lambda limit: partial(clamp, limit=limit),
        in_a_script("def edit(model): clamp(model, {})"),
        in_a_script("LIMIT = {}\ndef edit(model): clamp(model, LIMIT)"),
        in_a_script("def limit(): return {}\ndef edit(model): clamp(model, limit())"),
    ],
)
def test_a_changed_after_update_is_refused_and_the_same_one_resumes(make, tmp_path):
    fit(after_update=make(0.2), epochs=1, out=tmp_path)
    for epochs in (1, 2):  # the first would count as already finished
        with pytest.raises(InputError, match=r"holds another run: .*(limit|LIMIT|bound|edit)"):
            fit(after_update=make(0.3), epochs=epochs, out=tmp_path)
    resumed = fit(after_update=make(0.2), epochs=2, out=tmp_path)
    np.testing.assert_array_equal(resumed, fit(after_update=make(0.2), epochs=2))


def test_an_after_update_may_count_its_calls_and_gain_comments(tmp_path):
    text = "calls = 0\ndef edit(model):\n{}\n    global calls\n    calls += 1"
    make = in_a_script(text)
    fit(after_update=(edit := make("")), epochs=1, out=tmp_path)
    fit(after_update=edit, epochs=2, out=tmp_path)
    assert edit.__globals__["calls"] == 6
    fit(after_update=(edit := make("    # A comment.\n")), epochs=3, out=tmp_path)
    assert edit.__globals__["calls"] == 9  # The count is part of the run.


def scaled_error(factor, doubled=True):
    if doubled:
        return lambda output, target: (factor * (output - target)).square().mean() * 2.0
    return lambda output, target: (factor * (output - target)).square().mean() * 3.0


def test_a_run_without_a_probe_compares_the_numbers_of_its_loss(tmp_path):
    """The sample was trained for one epoch with scaled_error(0.5), before there was a probe."""
    kept = shutil.copytree(ROOT / "tests/formats/2-lambda", tmp_path / "kept")
    with pytest.raises(InputError, match=r"the loss's factor was 0\.5 and is now 0\.7"):
        fit(loss=scaled_error(0.7), epochs=2, out=kept / "run")
    with pytest.raises(InputError, match=r"the loss's numbers was \[2\.0\] and is now \[3\.0\]"):
        fit(loss=scaled_error(0.5, doubled=False), epochs=2, out=kept / "run")
    resumed = fit(loss=scaled_error(0.5), epochs=2, out=kept / "run")
    assert_close(resumed, json.loads((kept / "expected.json").read_text())["weights"])


def objective_that_fails_in(bad_epoch, factor=1):
    def objective(model, batch, epoch):
        if epoch == bad_epoch:
            raise InputError("a slip")
        return factor * (model(batch["x"]) - batch["y"]).square()

    return objective


def test_a_run_that_has_failed_goes_on_with_mended_code_of_the_same_loss(tmp_path):
    settings = {"epochs": 3, "checkpoint_every": 1, "out": tmp_path}
    with pytest.raises(InputError, match="a slip"):
        fit(objective=objective_that_fails_in(3), **settings)
    with pytest.raises(InputError, match="compute something else"):
        fit(objective=objective_that_fails_in(8, factor=2), **settings)
    expected = fit(objective=objective_that_fails_in(8), epochs=3)
    assert_close(fit(objective=objective_that_fails_in(8), **settings), expected)
    with pytest.raises(InputError, match="the value of bad_epoch"):
        fit(objective=objective_that_fails_in(9), **settings)
