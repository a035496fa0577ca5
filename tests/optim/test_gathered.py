"""The step that gathered optimizers share, alone and on real ranks."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain.base.errors import InputError
from hpctrain.optim.gathered import (
    GatheredAdam,
    GatheredOptimizer,
    GatheredSGD,
    Kalman,
    register_optimizer,
)
from hpctrain.optim.gathered.registry import REGISTERED
from hpctrain.optim.spec_parser import gathered_class, kind_names, parse_optimizers
from tests.programs.gather_on_ranks import FORMS, trained
from tests.support import PROGRAMS, python

TWINS = {GatheredSGD: torch.optim.SGD, GatheredAdam: torch.optim.Adam}


@pytest.mark.parametrize(
    ("kind", "keys", "clipping"),
    [
        (GatheredSGD, {}, {}),
        (GatheredSGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}, {}),
        (GatheredSGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}, {}),
        (GatheredSGD, {"lr": 0.1}, {"clip_norm": 1.5}),
        (GatheredSGD, {"lr": 0.1}, {"clip_value": 0.3}),
        (GatheredAdam, {}, {}),
        (GatheredAdam, {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01, "amsgrad": True}, {}),
        (GatheredAdam, {"weight_decay": 0.5}, {"clip_norm": 0.8, "clip_value": 0.5}),
    ],
)
def test_sgd_and_adam_take_torchs_steps_across_a_resume(kind, keys, clipping):
    random = np.random.default_rng(0)
    parameters = random.normal(size=6)
    expected = torch.tensor(parameters, requires_grad=True)
    ours, theirs = kind(**keys, **clipping), TWINS[kind]([expected], **keys)
    for step in range(20):
        gradients, weights = random.normal(size=(3, 6)), random.random(3)
        ours.step(parameters, gradients, 0.0, weights=weights)
        expected.grad = torch.tensor(np.average(gradients, axis=0, weights=weights))
        if "clip_value" in clipping:
            torch.nn.utils.clip_grad_value_(expected, clipping["clip_value"])
        if "clip_norm" in clipping:
            torch.nn.utils.clip_grad_norm_(expected, clipping["clip_norm"])
        theirs.step()
        if step == 8:
            ours.lr = theirs.param_groups[0]["lr"] = 0.03
            saved, ours = ours.state_dict(), kind(**keys, **clipping)
            ours.load_state_dict(saved)
    assert_allclose(parameters, expected.detach(), rtol=1e-12)


@pytest.mark.parametrize("zeros", [np.zeros(2, np.float32), torch.zeros(2, requires_grad=True)])
def test_parameters_change_in_place_and_gradients_do_not(zeros):
    gradient = np.array([3.0, -0.5])
    assert GatheredSGD(lr=1, clip_value=1).step(zeros, gradient, 0) is zeros
    assert zeros.tolist() == [-1, 0.5]
    assert gradient.tolist() == [3, -0.5]


@pytest.mark.parametrize("kind", [GatheredAdam, Kalman])
@pytest.mark.parametrize(
    "idle",
    [
        {"update_flag": False, "gradients": [np.nan, 1]},
        {"count": 0},
        {"weights": 0},
        {"gradients": None, "loss": None},
        {"gradients": np.zeros((0, 2)), "loss": []},
    ],
)
def test_a_step_without_rows_changes_nothing(kind, idle):
    optimizer, parameters = kind(), np.zeros(2)
    optimizer.step(parameters, np.ones(2), 1)
    before = pickle.dumps((parameters, optimizer.state_dict()))
    optimizer.step(parameters, **{"gradients": np.ones(2), "loss": 1} | idle)
    assert pickle.dumps((parameters, optimizer.state_dict())) == before


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"parameters": [0.0, 0.0]}, "flat, writable array"),
        ({"parameters": np.zeros((1, 2))}, "flat, writable array"),
        ({"parameters": np.zeros(2, int)}, "of floats"),
        ({"parameters": np.array([0, np.inf])}, "NaN or infinity in parameters"),
        ({"parameters": np.zeros(1), "gradients": np.ones((3, 1))}, "for 2 parameters, not 1"),
        ({"gradients": np.ones((2, 3))}, r"shape \(2,\) or \(m, 2\)"),
        ({"gradients": None}, "gradients must hold real numbers, not None"),
        ({"loss": 1.0}, "one value for each row"),
        ({"loss": [1, np.nan, 1]}, "NaN or infinity in loss"),
        ({"weights": [1, -1, 1]}, "not be negative"),
        ({"count": -1}, "count must be"),
    ],
)
def test_a_bad_step_is_refused(wrong, message):
    optimizer = Kalman()
    optimizer.prepare([2])
    good = {"parameters": np.zeros(2), "gradients": np.ones((3, 2)), "loss": np.ones(3)}
    with pytest.raises(InputError, match=message):
        optimizer.step(**good | wrong)


def test_an_update_that_overflows_leaves_the_parameters_alone():
    parameters = np.ones(2, np.float32)
    with pytest.raises(InputError, match="left unchanged"):
        GatheredSGD(lr=1e300).step(parameters, np.ones(2), 0)
    assert parameters.tolist() == [1, 1]


def test_a_bad_root_or_another_kinds_state_is_refused():
    with pytest.raises(InputError, match="root must be a rank from 0 to 0"):
        GatheredSGD(root=1)
    with pytest.raises(InputError, match="belongs to GatheredSGD, not to GatheredAdam"):
        GatheredAdam().load_state_dict(GatheredSGD().state_dict())


class Sign(GatheredOptimizer):
    def initialize_defaults(self):
        self.lr, self.repeats, self.uphill = 0.5, 1, False

    def validate(self):
        if self.repeats < 1:
            raise ValueError("repeats must be at least 1.")

    def update(self, parameters, gradients, losses, weights):
        stride = self.repeats * (self.lr if self.uphill else -self.lr)
        return parameters + stride * np.sign(weights @ gradients)


@pytest.fixture
def sign():
    yield register_optimizer("Sign")(Sign)
    del REGISTERED["sign"]


def test_a_registered_subclass_is_a_type_in_lines(sign):
    (line,) = parse_optimizers(["SIGN repeats=3 uphill=T"])
    assert line.kind in kind_names()
    assert gathered_class(line.kind) is sign
    assert sign(**line.options).step(np.zeros(2), [7, -2], 0).tolist() == [1.5, -1.5]
    for words, message in {
        "repeats=1.5": "whole number",
        "repeats=0": "'sign repeats=0': repeats must be at least 1",
        "speed=1": "choices are: lr, repeats, uphill, clip_norm, clip_value, loss_function",
    }.items():
        with pytest.raises(InputError, match=message):
            parse_optimizers([f"sign {words}"])


@pytest.mark.parametrize(
    ("name", "subclass", "message"),
    [
        ("adam", Sign, "taken"),
        ("Kalman", Sign, "taken"),
        ("two words", Sign, "one word"),
        ("plain", dict, "must subclass"),
    ],
)
def test_a_bad_registration_is_refused(name, subclass, message):
    with pytest.raises(InputError, match=message):
        register_optimizer(name)(subclass)


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """For 1, 2 and 3 ranks, what each rank found."""
    folder, program = tmp_path_factory.mktemp("ranks"), PROGRAMS / "gather_on_ranks.py"
    for ranks in (1, 2, 3):
        python(program, folder / str(ranks), ranks=ranks)
    return {ranks: pickle.loads((folder / str(ranks)).read_bytes()) for ranks in (1, 2, 3)}


@pytest.mark.parametrize("name", FORMS)
def test_a_run_agrees_on_any_ranks_and_across_a_resume(launches, name):
    alone = trained(name)
    for outcomes in launches.values():
        assert_allclose(outcomes[0][name], alone, rtol=1e-9)
        for found in outcomes:
            assert_array_equal(found[name], outcomes[0][name])
            assert_array_equal(found[f"{name} resumed"], outcomes[0][name])


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("mean", [-2] * 3),
        ("last is root", [20 - 2] * 3),
        ("only last flagged", [-3] * 3),
        ("none flagged", [0, 10, 20]),
        ("counted", [-(5 * 1 + 3 * 3) / 8] * 3),
        ("after errors", [-1] * 3),
    ],
)
def test_the_root_steps_from_its_own_parameters_with_the_flagged_ranks(launches, case, expected):
    assert [found[case] for found in launches[3]] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("plain error", "KeyError: 'a'"),
        ("odd error", "UnpicklableError: a b"),
        ("nan", "InputError: On rank 2: NaN or infinity in gradients"),
        ("sizes", "InputError: Every rank must pass as many parameters, not [1, 2, 3]"),
        ("too large", "InputError: The Kalman filter's covariance for 100,000,000 weights"),
    ],
)
def test_an_error_reaches_every_rank(launches, case, words):
    assert [words in found[case] for found in launches[3]] == [True] * 3
