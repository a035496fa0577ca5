"""The Kalman filter against n2p2's numbers, ridge regression and the textbook's equations."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain.base.errors import InputError
from hpctrain.cluster.memory import cgroup_limits
from hpctrain.optim.gathered import Kalman
from tests.support import shared

NO_FORGETTING = [{"lambda": 1}, {"eta": 1, "q0": 0}]


@pytest.fixture(scope="module")
def oracle():
    return json.loads(shared("oracles/kalman.json").read_text())


def check_case(oracle, case, kalman):
    tolerance = {"rtol": oracle["tolerance"]["rel"], "atol": oracle["tolerance"]["abs"]}
    parameters, updates = np.array(oracle["w0"]), oracle["sequences"][case["sequence"]]
    for update, expected in zip(updates, case["after_each_update"], strict=True):
        kalman.step(parameters, np.transpose(update["H"]), update["e"])
        found = {"w": parameters, "P": kalman.covariance(), **kalman.state}
        for name, values in expected.items():
            assert_allclose(found[name], values, **tolerance, err_msg=f"{case['name']}: {name}")


def test_every_case_of_the_oracle(oracle):
    assert len(oracle["cases"]) == 6
    for case in oracle["cases"]:
        kalman = Kalman(**case["params"])
        assert kalman.form == case["kind"]
        check_case(oracle, case, kalman)


@pytest.mark.parametrize("spelled_out", [False, True])
def test_the_standard_form_defaults_to_n2p2s_rates_per_epoch(oracle, spelled_out):
    keys = oracle["recommended"]["n2p2"]["standard"] if spelled_out else {"form": "standard"}
    kalman = Kalman(**keys)
    kalman.prepare([3], updates_per_epoch=10)
    check_case(oracle, next(c for c in oracle["cases"] if c["name"] == "standard_multi"), kalman)


@pytest.mark.parametrize("keys", NO_FORGETTING)
@pytest.mark.parametrize(("size", "batch"), [(5, 7), (300, 64), (130, 1100)])
def test_a_linear_model_gets_the_weighted_ridge_solution(keys, size, batch):
    random = np.random.default_rng(0)
    x, y, weights = random.normal(size=(1100, size)), random.normal(size=1100), random.random(1100)
    weights[::5] = 0
    kalman, parameters = Kalman(p_initial=0.25, **keys), np.zeros(size)
    for start in range(0, len(x), batch):
        rows = slice(start, start + batch)
        kalman.step(parameters, x[rows], y[rows] - x[rows] @ parameters, weights=weights[rows])
    normal = x.T * weights @ x + np.eye(size) / 0.25
    assert_allclose(parameters, np.linalg.solve(normal, x.T * weights @ y), atol=1e-11)
    assert_allclose(kalman.covariance(), np.linalg.inv(normal), atol=1e-11)


@pytest.mark.parametrize("layers", [[143], [3, 0, 135, 5]])
def test_the_decoupled_form_drops_the_covariance_between_layers(layers):
    random = np.random.default_rng(0)
    layer_of = np.arange(len(layers)).repeat(layers)
    kalman = Kalman(decoupled=True, p_initial=2, lambda_=0.9, nu=1, q0=0.01, qtau=0)
    kalman.prepare(layers)
    parameters, expected, p = np.zeros(143), np.zeros(143), 2 * np.eye(143)
    for _ in range(10):
        h, errors = random.normal(size=(6, 143)), random.normal(size=6)
        kalman.step(parameters, h, errors)
        gain = p @ h.T @ np.linalg.inv(h @ p @ h.T + 0.9 * np.eye(6))
        expected += gain @ errors
        p = (p - gain @ h @ p) * (layer_of == layer_of[:, None]) / 0.9 + 0.01 * np.eye(143)
    assert_allclose(parameters, expected, atol=1e-12)
    assert_allclose(kalman.covariance(), p, atol=1e-12)


@pytest.mark.parametrize(
    ("keys", "ceiling"), [({}, 1e7), ({"decoupled": True}, 1e7), ({"p_max": 1e3}, 1e3)]
)
@pytest.mark.slow
def test_endless_forgetting_keeps_the_covariance_symmetric_positive_and_useful(keys, ceiling):
    # The rows span 6 of 131 directions. Unchecked, the others would grow by a factor of 1e200.
    random = np.random.default_rng(0)
    basis = random.normal(size=(6, 131)) * np.logspace(-2, 2, 131)
    basis[:, 0] = 0
    kalman = Kalman(lambda_=0.5, nu=1, **keys)
    kalman.prepare([2, 129])
    parameters = np.zeros(131)
    for step in range(600):
        if step % 300 == 0:
            truth = random.normal(size=131)
        h = (random.normal(size=(4, 6)) @ basis).repeat(2, axis=0)
        kalman.step(parameters, h, h @ (truth - parameters))
    p = kalman.covariance()
    assert_array_equal(p, p.T)
    assert np.linalg.eigvalsh(p).min() > 0
    assert ceiling / 100 < p.max() <= ceiling
    assert_allclose(basis @ parameters, basis @ truth, atol=1e-6)


def test_rounding_does_not_make_the_covariance_negative():
    # These rows shrink P by a factor of 1e20, which is more than float64 resolves.
    random = np.random.default_rng(0)
    kalman, parameters, truth = Kalman(lambda_=1), np.zeros(20), random.normal(size=20)
    for h in 1e9 * random.normal(size=(50, 20)):
        kalman.step(parameters, h, h @ (truth - parameters))
    assert np.linalg.eigvalsh(kalman.covariance()).min() > 0
    assert_allclose(parameters, truth, atol=1e-9)


@pytest.mark.slow
def test_the_default_keys_fit_a_small_net_closely():
    def predict(w, x):
        return torch.tanh(x @ w[:24].view(2, 12) + w[24:36]) @ w[36:]

    random = torch.Generator().manual_seed(0)
    x = torch.rand(200, 32, 2, generator=random) * 2 - 1
    y = torch.sin(2 * x[..., 0]) * x[..., 1]
    kalman, w = Kalman(), torch.randn(48, generator=random) * 0.3
    for rows, targets in zip(x[1:], y[1:], strict=True):
        kalman.step(w, torch.func.jacrev(predict)(w, rows), targets - predict(w, rows))
    assert (predict(w, x[0]) - y[0]).std() < 0.01 * y.std()


@pytest.mark.parametrize(("clipping", "error"), [({"clip_norm": 10}, 2), ({"clip_value": 2}, 0.5)])
def test_clipping_shrinks_only_the_errors_that_are_too_large(clipping, error):
    h = np.array([[3.0, -4.0], [1.0, 1.0]])
    clipped = Kalman(**clipping).step(np.zeros(2), h, [-100, 1])
    assert_allclose(clipped, Kalman().step(np.zeros(2), h, [-error, 1]))


def test_a_count_weighs_one_vector_like_that_many_rows():
    counted = Kalman().step(np.zeros(2), [1, 2], 0.5, count=3)
    assert_allclose(counted, Kalman().step(np.zeros(2), [[1, 2]] * 3, [0.5] * 3, count=3))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([100] * 1000, r"100,000 weights takes 37.3 GiB.* Add decoupled=true.* takes 76.3 MiB"),
        ([50_000] * 2, "Even with decoupled=true it takes 18.7 GiB. Use a smaller model, or adam"),
    ],
)
def test_a_covariance_beyond_the_jobs_memory_is_refused(monkeypatch, layers, message):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "16000")
    with pytest.raises(InputError, match=message):
        Kalman().prepare(layers)


def test_a_covariance_beyond_any_memory_is_refused_without_prepare():
    with pytest.raises(InputError, match=r"takes 14\.6 TiB"):
        Kalman().step(np.zeros(2_000_000), np.ones(2_000_000), 1)


def test_memory_limits_come_from_both_versions_of_cgroups(tmp_path):
    files = {
        "membership": "0::/job/step\n4:memory:/old\n3:cpu:/other\n",
        "job/step/memory.max": "max\n",
        "job/memory.max": "1000\n",
        "memory/old/memory.limit_in_bytes": "2000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_limits(tmp_path / "membership", tmp_path)) == [1000, 2000]


@pytest.mark.parametrize("keys", [{"decoupled": True}, {"qtau_per_epoch": 1}])
def test_keys_that_need_prepare_say_so(keys):
    with pytest.raises(InputError, match=r"prepare\(sizes"):
        Kalman(**keys).step(np.zeros(2), np.ones(2), 1)


@pytest.mark.parametrize("load_first", [False, True])
@pytest.mark.parametrize(
    ("keys", "layers", "message"),
    [
        ({"form": "standard"}, [2, 1], "has form=fading"),
        ({"decoupled": True}, [2, 1], r"blocks of \[3\] weights, not \[2, 1\]"),
        ({}, [2, 2], r"set up for \d parameters"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(keys, layers, message, load_first):
    earlier, later = Kalman(), Kalman(**keys)
    earlier.step(np.zeros(3), np.ones(3), 1)
    calls = [lambda: later.prepare(layers), lambda: later.load_state_dict(earlier.state_dict())]
    with pytest.raises(InputError, match=message):
        for call in reversed(calls) if load_first else calls:
            call()
