"""The predictions that MOOSE publishes for its libtorch trainer, through fit and predict."""

import itertools
import json

import h5py
import numpy as np
import pytest
import torch

from hpctrain.cli.main import main
from tests.ranks import on_ranks
from tests.support import shared, write_h5
from tests.training import fit_here


def dataset(name):
    if name == "step":
        x = np.arange(1000)[:, None] / 1000 + np.arange(3) / 3
        return x, (np.linalg.norm(x, axis=1) >= 1.4)[:, None] + np.arange(2) / 2
    if name == "ones":
        return np.ones((1, 3)), np.ones((1, 1))
    x = np.array(list(itertools.product(0.0125 * np.arange(5), repeat=3)))
    return x, np.abs(4 * x - 2).prod(axis=1, keepdims=True)


def write_case(case, folder):
    x, y = dataset(case["inputs"]["dataset"])
    write_h5(folder / case["name"] / "train.h5", x=x, y=y)
    write_h5(folder / case["name"] / "query.h5", x=np.array(case["inputs"]["predict_at"], float))


def run_cases(cases, folder, **settings):
    for case in cases:
        given, here, previous = case["inputs"], folder / case["name"], "none"
        for number in range(given["rounds"]):
            run = here / f"round{number}"
            fit_here(
                train=here / "train.h5", out=run, init_from=previous, seed=given["manual_seed"],
                hidden=given["layers"][1:-1], activation=given["activation"], dtype="float64",
                optimizer=given["optimizer"], lr=given["learning_rate"], shuffle=False,
                epochs=given["num_epochs"], num_batches=given["num_batches"], print_loss=False,
                standardize=given["standardize"], **settings,
            )  # fmt: skip
            previous = run
        words = ["--run", run, "--data", here / "query.h5", "--out", here / "prediction.h5"]
        assert main(["predict", *map(str, words)]) == 0


def run_capped(cases, folder):
    run_cases(cases, folder, parallel_processes=2)


def assert_gold(cases, folder):
    vectorized = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    for case in cases:
        with h5py.File(folder / case["name"] / "prediction.h5") as file:
            error = np.abs(file["prediction"][:] - case["expected"]).max()
        assert error <= case["tolerance"]["abs" if vectorized else "abs_any_cpu"], case["name"]


@pytest.fixture
def cases(tmp_path):
    found = json.loads(shared("oracles/moose_gold.json").read_text())["cases"]
    for case in found:
        write_case(case, tmp_path)
    return found


@pytest.mark.slow
def test_every_case_on_one_rank(cases, tmp_path):
    run_cases(cases, tmp_path)
    assert_gold(cases, tmp_path)


@pytest.mark.parametrize(
    ("ranks", "run"),
    [(2, run_cases), (3, run_cases), (3, run_capped)],
)
@pytest.mark.long
def test_the_four_optimizers_on_more_ranks(cases, tmp_path, ranks, run):
    chosen = [case for case in cases if case["name"].startswith("trainer_")]
    assert len(chosen) == 4
    on_ranks(ranks, run, chosen, tmp_path)
    assert_gold(chosen, tmp_path)
