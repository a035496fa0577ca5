"""From RuNNer's files to a potential in use."""

import json

import h5py
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.calculators.fd import calculate_numerical_stress
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from hpctrain import DistributedTrainer, InputError, load_model
from hpctrain.ase import Calculator
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from tests.atoms.structures import BOHR, HARTREE, TWO_ELEMENTS, carbon, inputs_of, read_runner
from tests.support import hpctrain
from tests.training import fit_here, flags, metrics, saved_weights, summary


def settings(folder, **more):
    files = {"model_args": f"input_nn={carbon()}", "optimizer_file": carbon()}
    return {"train": folder / "shards", "valid_fraction": 0.1, "model": "hdnnp", **files} | more


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("carbon")
    assert (
        main(
            [
                "pack",
                str(carbon("input.data")),
                "--out",
                str(folder / "shards"),
                "--units",
                "atomic",
            ]
        )
        == 0
    )
    fit_here(**settings(folder, out=folder / "run", epochs=2, report=True))
    return folder


@pytest.fixture(scope="module")
def molecules():
    return read_runner(carbon("input.data"))


def in_angstrom(molecule):
    return Atoms(molecule["numbers"], molecule["positions"] * BOHR)


@pytest.mark.slow
def test_two_epochs_beat_n2p2s_ten_and_predict_gives_those_errors(folder, molecules, command):
    out = folder / "all.h5"
    said = command("predict", "--run", folder / "run", "--data", folder / "shards", "--out", out)
    assert "rows lie outside the range of the training data" in said
    held_out = ShardedDataset(folder / "shards", ["energy"]).split(0.1)[1]
    rows = np.concatenate([batch.index for batch in held_out.batches(99)])
    with h5py.File(out) as file:
        assert list(file["lengths"]) == [len(one["numbers"]) for one in molecules]
        energies, forces = (
            file["energy"][:],
            np.split(file["forces"][:], file["lengths"][:].cumsum()),
        )
    per_atom = [(energies[n] - molecules[n]["energy"]) / len(forces[n]) for n in rows]
    components = np.concatenate([forces[n] - molecules[n]["forces"] for n in rows])
    found = summary(folder / "run")
    assert found["valid_rmse/energy"] == pytest.approx(np.sqrt(np.mean(np.square(per_atom))))
    assert found["valid_rmse/forces"] == pytest.approx(np.sqrt(np.mean(np.square(components))))
    assert found["valid_rmse/energy"] < 1.9e-4 and found["valid_rmse/forces"] < 7.8e-3
    again = ShardedDataset(out, {"forces": Field("forces", concatenate=True)})
    assert len(again) == len(molecules)
    series = json.loads((folder / "run" / "comparison.json").read_text())["series"]
    assert [one["name"] for one in series] == ["energy", "forces"]


@pytest.mark.slow
def test_three_ranks_that_resume_agree_with_one(folder, tmp_path):
    run = tmp_path / "run"
    first = hpctrain("fit", *flags(**settings(folder, out=run, epochs=1, report=False)), ranks=3)
    assert first.stderr.count("are not used: ") == 1
    assert "force_weight" in first.stderr and "loss_weights" in first.stderr
    assert "kalman" not in first.stderr
    hpctrain("fit", *flags(**settings(folder, out=run, epochs=2, report=False)), ranks=2)
    assert_allclose(saved_weights(run), saved_weights(folder / "run"), rtol=1e-5, atol=1e-6)
    for ours, theirs in zip(metrics(run), metrics(folder / "run"), strict=True):
        assert ours["valid_rmse/forces"] == pytest.approx(theirs["valid_rmse/forces"], rel=1e-6)


@pytest.mark.slow
def test_the_calculator_speaks_ev_and_angstrom_and_conserves_energy(folder, molecules):
    atoms = in_angstrom(molecules[0])
    atoms.calc = Calculator(folder / "run")
    energy, forces, _ = load_model(folder / "run")(*inputs_of([atoms], BOHR))
    assert atoms.get_potential_energy() == pytest.approx(energy.item() * HARTREE, abs=1e-8)
    assert_allclose(atoms.get_forces(), forces * HARTREE / BOHR, atol=1e-9)
    assert atoms.get_potential_energy() == pytest.approx(molecules[0]["energy"] * HARTREE, abs=0.2)
    dynamics, totals, kinetic = VelocityVerlet(atoms, 0.1 * units.fs), [], []
    for _ in range(20):
        totals.append(atoms.get_total_energy())
        kinetic.append(atoms.get_kinetic_energy())
        dynamics.run(5)
    assert np.ptp(totals) < 0.005 * np.ptp(kinetic)


def dimers(count=12):
    """A dict of arrays, which says nothing of units."""
    lengths = np.linspace(0.8, 2, count)
    return {
        "numbers": [np.array([1, 8 if n % 2 else 1]) for n in range(count)],
        "positions": [np.array([[0, 0, 0], [r, 0, 0]]) for r in lengths],
        "cell": np.zeros((count, 3, 3)),
        "pbc": np.zeros((count, 3), bool),
        "energy": 0.01 * (lengths - 1) ** 2 - np.where(np.arange(count) % 2, 80.5, 1),
        "forces": [0.02 * (r - 1) * np.array([[1, 0, 0], [-1, 0, 0]]) for r in lengths],
    }


def trained(out=None, data=None, **more):
    given = {"model_args": {"input_nn": TWO_ELEMENTS}, "epochs": 1, "report": False} | more
    trainer = DistributedTrainer("hdnnp", out=out, **given)
    trainer.fit(data or dimers())
    return trainer


def test_hdnnp_takes_a_gpu_only_if_it_is_named():
    assert next(trained(epochs=0).model.parameters()).is_cpu


def test_reference_energies_are_fitted_if_the_file_has_none():
    assert_allclose(trained(epochs=0).model.atom_energies, [-0.5, -80], atol=0.01)


def test_a_calculator_asks_for_units_and_averages_runs(tmp_path):
    runs = [tmp_path / name for name in "ab"]
    models = [trained(run, seed=seed).model.eval() for seed, run in enumerate(runs)]
    with pytest.raises(InputError, match=r"does not know its unit of energy. Give .* energy_unit"):
        Calculator(runs[0])
    atoms = Atoms(
        "HO", [[0, 0, 0], [1.2, 0.3, 0]], cell=[[3, 0, 0], [1, 3, 0], [0, 1, 3]], pbc=True
    )
    atoms.calc = Calculator(runs, energy_unit="eV", length_unit="Angstrom")
    each = [model(*inputs_of([atoms])) for model in models]
    energies, forces = (np.array([one[n].numpy() for one in each]) for n in (0, 1))
    assert atoms.get_potential_energy() == pytest.approx(energies.mean())
    assert_allclose(atoms.get_forces(), forces.mean(0))
    assert_allclose(atoms.calc.results["forces_deviation"], forces.std(0, ddof=1))
    assert atoms.calc.results["energy_deviation"] == pytest.approx(energies.std(ddof=1))
    assert atoms.calc.results["outside_training_range"]
    assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms), atol=1e-8)
    assert_allclose(load_model(runs)(*inputs_of([atoms])).forces, forces.mean(0))


def test_each_element_can_have_its_own_optimizer(tmp_path, capsys):
    file = tmp_path / "input.nn"
    file.write_text("\n".join([*TWO_ELEMENTS, "updater_type 1", "update_strategy 1"]))
    trainer = trained(model_args={"input_nn": str(file)}, optimizer_file=file, epochs=5)
    assert "on 36 parameters, coupled with 2 kalman form=fading, on 51 p" in capsys.readouterr().out
    assert trainer.evaluate(dimers())["rmse/forces"] < 0.003  # 0.008 without any force


def test_energies_alone_and_missing_forces_train():
    without = {name: values for name, values in dimers().items() if name != "forces"}
    assert (
        trained(data=without, targets="energy", optimizer="kalman").evaluate(without)["rmse"] < 0.01
    )
    gaps = dimers() | {"forces": [np.full((2, 3), np.nan), *dimers()["forces"][1:]]}
    model = trained(data=gaps, nan_as_missing=True, optimizer="kalman").model
    assert all(values.isfinite().all() for values in model.state_dict().values())


def test_predict_warns_only_outside_the_range(caplog):
    trainer, data = trained(), dimers()
    energies, forces, stress = trainer.predict(data)
    assert stress.shape == (12, 6) and np.isnan(stress).all()
    assert (energies.shape, forces.shape, caplog.messages) == ((12,), (24, 3), [])
    data["positions"][3] = data["positions"][3] / 4
    trainer.predict(data)
    assert caplog.messages[0].startswith("1 of the 12 rows") and caplog.messages[0].endswith(" 3.")


def test_the_run_does_not_depend_on_units():
    scaled = dimers()
    scaled["energy"], scaled["forces"] = 27 * scaled["energy"], [27 * f for f in scaled["forces"]]
    first, second = (trained(data=data, optimizer="kalman").model for data in (dimers(), scaled))
    torch.testing.assert_close(first.networks.state_dict(), second.networks.state_dict())


@pytest.mark.slow
def test_mistakes(folder, command, tmp_path):
    said = command("fit", *flags(train=folder / "shards", model="hdnnp", out=tmp_path), status=2)
    assert "Add --model_args input_nn=input.nn" in said
    words = "--run", folder / "run", "--out", tmp_path / "model.pt", "--format", "pt2"
    assert "cannot be exported" in command("export", *words, status=2)
    without = settings(folder, epochs=0, out=tmp_path / "adam", report=False)
    del without["optimizer_file"]
    said = command("fit", *flags(**without))
    assert "kalman_q0" in said and "settings for those are optimizer_file" in said
    command("check", *flags(**settings(folder)))
