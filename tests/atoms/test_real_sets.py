"""Data sets as people have them: weighted, incomplete, of several kinds, and growing."""

import json

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from numpy.testing import assert_allclose

from hpctrain import load_model
from hpctrain.atoms.hdnnp.description import INPUTS
from hpctrain.atoms.hdnnp.potential import HDNNP
from hpctrain.cli.main import main
from tests.atoms.structures import inputs_of
from tests.support import hpctrain
from tests.training import assert_close, fit_here, flags, saved_weights, summary

COPPER = """\
elements Cu
cutoff_type 1
global_hidden_layers_short 1
global_nodes_short 3
symfunction_short Cu 2 Cu 0.05 0 4.5
symfunction_short Cu 2 Cu 0.5 2.5 4.5
use_short_forces
""".splitlines()
LINEAR, SCALED = "global_activation_short t l", "scale_symmetry_functions"


def crystals(count, rattle=0.05, keep=("energy", "forces"), **info):
    found = []
    for seed in range(count):
        atoms = bulk("Cu", cubic=True) if seed % 2 else bulk("Cu") * (2, 1, 1)
        atoms.rattle(rattle, seed=seed)
        (calculator := EMT()).get_forces(atoms)
        atoms.calc = SinglePointCalculator(atoms, **{n: calculator.results[n] for n in keep})
        atoms.info.update(info)
        found.append(atoms)
    return found


def packed(folder, structures):
    ase.io.write(source := folder.with_suffix(".traj"), structures)
    assert main(["pack", str(source), "--out", str(folder)]) == 0
    return folder


def fit(out, ranks=1, **settings):
    (input_nn := out.parent / "input.nn").write_text("\n".join([*COPPER, LINEAR, SCALED]))
    usual = {"model": "hdnnp", "model_args": f"input_nn={input_nn}", "epochs": 1, "shuffle": False}
    if ranks > 1:
        hpctrain("fit", *flags(**usual | settings, out=out, report=False), ranks=ranks, timeout=200)
    else:
        fit_here(**usual | settings, out=out)
    return out


def measured(model, structures):
    batch = dict(zip(INPUTS, inputs_of(structures), strict=False))
    batch["energy"] = torch.tensor([one.get_potential_energy() for one in structures])
    batch["forces"] = torch.tensor(np.concatenate([one.get_forces() for one in structures]))
    return model.measure_data(batch)


@pytest.mark.parametrize(
    "lines",
    [
        [LINEAR],
        [LINEAR, "center_symmetry_functions"],
        [LINEAR, SCALED, "scale_min_short -2", "scale_max_short 3"],
        [LINEAR, "scale_symmetry_functions_sigma", "scale_min_short 1", "scale_max_short 3"],
        ["global_activation_short t t", SCALED, "center_symmetry_functions"],
    ],
)
def test_readapting_gives_a_new_runs_statistics_and_keeps_the_function(lines):
    cold, hot = crystals(3, 0.02), crystals(3, 0.2)
    model, fresh = HDNNP(COPPER + lines).eval(), HDNNP(COPPER + lines)
    for values in model.parameters():
        torch.nn.init.normal_(values)
    model.adapt_to_data(measured(model, cold))
    before = model(*inputs_of(hot))
    assert model.outside_training_range.any()

    model.readapt_to_data(measured(model, cold + hot))
    torch.testing.assert_close(model(*inputs_of(hot)), before, rtol=1e-10, atol=1e-10)
    assert not model.outside_training_range.any()
    fresh.adapt_to_data(measured(fresh, cold + hot))
    kept = {"atom_energies"} | (set() if LINEAR in lines else {"output_scale"})
    for name, values in fresh.named_buffers():
        assert name in kept or torch.allclose(model.get_buffer(name), values), name


def test_init_from_renews_the_range_only_if_it_trains(tmp_path):
    hot = crystals(4, 0.2)
    sets = [packed(tmp_path / "cold", crystals(4, 0.02)), packed(tmp_path / "hot", hot)]
    runs = [fit(tmp_path / "first", train=sets[0])]
    files = tmp_path / "n2p2"
    assert main(["export", *flags(run=runs[0], format="n2p2", out=files)]) == 0
    for start, epochs in [(runs[0], 0), (runs[0], 1), (files, 1)]:
        more = {"init_from": start, "epochs": epochs, "optimizer": "sgd", "lr": 1e-30}
        runs.append(fit(tmp_path / f"after{len(runs)}", train=sets, **more))
    models = list(map(load_model, runs))
    energies = [model(*inputs_of(hot)).energy for model in models]
    assert_allclose(energies[1:], [energies[0]] * 3, rtol=1e-10)
    are_outside = [bool(model.outside_training_range.any()) for model in models]
    assert are_outside == [True, True, False, False]


@pytest.mark.parametrize(
    ("units", "problem"),
    [("atomic", "positions in angstrom"), ("kcal/mol,angstrom", "energy in eV")],
)
def test_init_from_refuses_data_in_other_units(tmp_path, capsys, units, problem):
    first = fit(tmp_path / "first", train=packed(tmp_path / "metal", crystals(2)), epochs=0)
    other = tmp_path / "other"
    assert main(["pack", str(tmp_path / "metal.traj"), *flags(units=units, out=other)]) == 0
    assert main(["fit", *flags(train=other, init_from=first, out=tmp_path / "next")]) == 2
    assert problem in capsys.readouterr().err


def test_a_run_brings_its_targets_and_its_split_to_one_that_starts_from_it(tmp_path):
    data = packed(tmp_path / "metal", crystals(4))
    first = fit(tmp_path / "first", train=data, epochs=0, valid_fraction=0.25)
    assert main(["fit", *flags(train=data, init_from=first, epochs=1, out=tmp_path / "next")]) == 0
    record = json.loads((tmp_path / "next/metrics.jsonl").read_text())
    assert record["valid_rows"] == 1 and "valid_rmse/forces" in record


@pytest.mark.parametrize("optimizer", ["adam", "kalman"])
def test_structures_of_weight_zero_leave_no_trace(tmp_path, caplog, optimizer):
    spoilt = crystals(2, 0.3, weight=0.0)
    for atoms in spoilt:
        atoms.calc.results["energy"] += 5
    once = crystals(3, weight=1.0)
    weighed = packed(tmp_path / "weighed", [*once, *spoilt])
    settings = {"optimizer": optimizer, "batch_size": 8, "epochs": 2}
    ours = fit(tmp_path / "ours", train=weighed, weights="weight", **settings)
    assert "weighs them all alike" not in caplog.text
    plain = fit(tmp_path / "plain", train=packed(tmp_path / "once", once), **settings)
    assert "The structures have weight, and this run weighs them all alike" in caplog.text
    assert_close(saved_weights(ours), saved_weights(plain), 1e-8)


def test_sets_that_lack_targets_train_as_if_packed_together_and_are_scored_by_kind(tmp_path):
    kinds = {
        "": crystals(2, 0.1, ["energy"]),
        "bulk": crystals(3, 0.05, ["energy", "forces", "stress"], config_type="bulk"),
        "hot": crystals(3, 0.2, config_type="hot"),
    }
    apart = [packed(tmp_path / f"set{n}", some) for n, some in enumerate(kinds.values())]
    whole = packed(tmp_path / "whole", [one for some in kinds.values() for one in some])
    settings = {"targets": ["energy", "forces", "stress"], "optimizer": "kalman"}
    settings |= {"nan_as_missing": True, "metrics_by": "config_type"}
    ours = fit(tmp_path / "apart", ranks=2, train=apart, valid=apart, **settings)
    together = fit(tmp_path / "together", train=whole, valid=whole, **settings)
    assert_close(saved_weights(ours), saved_weights(together), 1e-8)

    model, scores = load_model(ours), summary(ours)["by_label"]
    assert list(scores) == list(kinds)
    for kind, some in kinds.items():
        energy, forces, _ = (values.numpy(force=True) for values in model(*inputs_of(some)))
        errors = (energy - [one.get_potential_energy() for one in some]) / list(map(len, some))
        assert scores[kind]["valid_rows"] == len(some)
        assert_allclose(scores[kind]["valid_rmse/energy"], np.sqrt(np.mean(errors**2)))
        if kind:
            errors = forces - np.concatenate([one.get_forces() for one in some])
            assert_allclose(scores[kind]["valid_rmse/forces"], np.sqrt(np.mean(errors**2)))
    assert scores[""].get("valid_rmse/forces") is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "there is no field 'forces'"),
        ({"nan_as_missing": True, "targets": ["energy", "stress"]}, "there is no field 'stress'"),
        ({"targets": "energy", "metrics_by": "kind"}, "metrics_by needs validation data"),
        ({"targets": "energy", "metrics_by": "kind", "valid_fraction": 0.5}, "no field 'kind'"),
    ],
)
def test_fields_that_may_not_be_absent_are_refused(tmp_path, capsys, settings, message):
    full, bare = crystals(2), crystals(2, keep=["energy"])
    sets = packed(tmp_path / "full", full), packed(tmp_path / "bare", bare)
    fit(tmp_path / "run", train=sets, status=2, **settings)
    assert message in capsys.readouterr().err
