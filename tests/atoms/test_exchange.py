"""Potentials on their way to LAMMPS, and from the files of n2p2 and RuNNer."""

import os
import shutil

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from numpy.testing import assert_allclose

from hpctrain.ase import Calculator
from hpctrain.atoms.n2p2 import writing
from hpctrain.cli.main import main
from tests.atoms.structures import HARTREE, silicon
from tests.manual.pages import blocks
from tests.support import ROOT, finish, start, unavailable
from tests.training import fit_here, flags, metrics

# In bohr. The function with an eta of 50 reaches no neighbour, and so is constant.
INPUT_NN = """\
elements Au Cu
atom_energy Cu -0.01
use_short_forces
cutoff_type 6 0.1
scale_min_short -1
scale_max_short 1
global_hidden_layers_short 2
global_nodes_short 5 4
global_symfunction_short 2 0.05 0.0 9.0
global_symfunction_short 2 0.3 4.5 8.0
symfunction_short Cu 2 Au 50 0.0 9.0
global_symfunction_short 3 0.01 -1 2 9.0
element_symfunction_short Au 9 0.02 1 1.5 8.0 0.5
"""
KALMAN = """\
updater_type 1
kalman_type 0
kalman_epsilon 0.01
kalman_q0 0.01
kalman_qtau 2.302
kalman_qmin 1e-6
kalman_eta 0.01
kalman_etatau 2.302
kalman_etamax 1
"""
BY_RANGE = "scale_symmetry_functions\ncenter_symmetry_functions\nglobal_activation_short t p l\n"
BY_DEVIATION = "scale_symmetry_functions_sigma\nglobal_activation_short s t t\n"
COMPACT = """\
symfunction_short Cu 20 Au 2 8 p2a
symfunction_short Cu 20 Cu -9 9 e
symfunction_short Au 21 Cu Au 1 9 20 140 p1
symfunction_short Au 22 Cu Cu 1 8 -90 90 p3
symfunction_short Au 23 0 9 p4
symfunction_short Cu 24 2 9 30 150 p2
symfunction_short Cu 25 2 8 60 180 p2a
"""
IN_BAR = 1.6021765e6  # LAMMPS's own value of an eV per cubic angstrom


def alloy(seed):
    """Eight atoms in a sheared cell that is thinner than the cutoff, and lies as LAMMPS needs."""
    atoms = bulk("Cu", a=3.85, cubic=True).repeat((2, 1, 1))
    atoms.numbers[np.random.default_rng(seed).permutation(8)[:4]] = 79
    atoms.set_cell(atoms.cell + np.array([[0, 0, 0], [0.3, 0, 0], [-0.2, 0.1, 0]]), True)
    atoms.rattle(0.1, seed=seed)
    atoms.wrap()
    return atoms


def train(folder, name, keys, **more):
    (input_nn := folder / f"{name}.nn").write_text(INPUT_NN + KALMAN + keys)
    settings = {"model": "hdnnp", "model_args": f"input_nn={input_nn}", "optimizer_file": input_nn}
    fit_here(train=folder / "shards", out=folder / name, **settings | {"epochs": 3} | more)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alloy")
    structures = list(map(alloy, range(12)))
    for atoms in structures:
        atoms.calc = EMT()
        atoms.get_forces()
    ase.io.write(folder / "alloy.xyz", structures)
    words = "pack", folder / "alloy.xyz", "--units", "atomic", "--out", folder / "shards"
    assert main(list(map(str, words))) == 0
    train(folder, "run", BY_RANGE)
    train(folder, "other", BY_DEVIATION + COMPACT, epochs=0)
    return folder


def export(command, out, *runs, status=0):
    return command("export", "--run", *runs, "--format", "n2p2", "--out", out, status=status)


def results(run, atoms):
    atoms.calc = Calculator(run)
    return atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress()


def in_lammps(folder, printed, atoms, commands):
    """Run the lines that `export` printed, and return the table of LAMMPS's steps."""
    if not (lmp := shutil.which(os.environ.get("LAMMPS", ROOT / ".venv-lammps/bin/lmp"))):
        unavailable("LAMMPS is missing: `make test` installs it, if there is micromamba")
    units, *pair = printed.partition("in LAMMPS:\n")[2].splitlines()[:3]
    data = {"format": "lammps-data", "specorder": ["Cu", "Au"], "masses": True}
    ase.io.write(folder / "atoms.lmp", atoms, **data)
    lines = [
        *(units, "read_data atoms.lmp", *pair),
        "thermo_style custom pe etotal pxx pyy pzz pyz pxz pxy",
        "thermo_modify format float %.17g",
        *commands,
    ]
    (folder / "in.lmp").write_text("\n".join(lines) + "\n")
    said = finish(start(lmp, "-in", "in.lmp", cwd=folder, env={"OMP_NUM_THREADS": "1"})).stdout
    table = said.partition("Pxy")[2].partition("Loop time")[0].splitlines()
    return np.loadtxt([line for line in table if "NNP" not in line], ndmin=2)


@pytest.mark.parametrize("run", ["run", "other"])
def test_lammps_gives_our_energy_forces_and_stress(folder, run, command, tmp_path):
    printed, atoms = export(command, tmp_path / "a potential", folder / run), alloy(20)
    assert ("centred on 0 or 180 degrees" in printed) == (run == "other")
    dump = "dump 1 all custom 1 forces id fx fy fz", "dump_modify 1 sort id format float %.17g"
    (step,) = in_lammps(tmp_path, printed, atoms, [*dump, "run 0"])
    energy, forces, stress = results(folder / run, atoms)
    assert np.abs(forces).max() > 0.01 and np.abs(stress).min() > 1e-6
    assert_allclose(step[0], energy, rtol=0, atol=1e-8)
    assert_allclose(np.loadtxt(tmp_path / "forces", skiprows=9)[:, 1:], forces, rtol=0, atol=1e-8)
    assert_allclose(-step[2:] / IN_BAR, stress, rtol=0, atol=1e-8)


def test_lammps_conserves_the_energy(folder, command, tmp_path):
    printed = export(command, tmp_path / "potential", folder / "run")
    nve = "velocity all create 300 1", "fix 1 all nve", "timestep 0.001", "thermo 10", "run 200"
    potential, total = in_lammps(tmp_path, printed, alloy(20), nve).T[:2]
    assert np.ptp(potential) > 0.1 and np.ptp(total) < 1e-3 * np.ptp(potential)


def test_the_silicon_authors_files_give_their_errors(command, tmp_path):
    command("pack", silicon("test.xyz"), "--units", "atomic", "--out", tmp_path / "shards")
    settings = {"train": tmp_path / "shards", "valid": tmp_path / "shards"}
    fit_here(**settings, init_from=silicon().parent, epochs=0, out=tmp_path / "run")
    calculator, energies, forces = Calculator(tmp_path / "run"), [], []
    for atoms in ase.io.read(silicon("test.xyz"), ":"):
        error = calculator.get_potential_energy(atoms) - atoms.get_potential_energy()
        energies.append(1000 * error / len(atoms))
        forces.extend(calculator.get_forces(atoms) - atoms.get_forces())
    assert np.sqrt(np.mean(np.square(energies))) == pytest.approx(6.93, abs=0.005)
    assert np.sqrt(np.mean(np.square(forces))) == pytest.approx(0.170, abs=0.0005)


def test_data_in_other_units_gets_a_warning(folder, potential, command, tmp_path):
    command("pack", folder / "alloy.xyz", "--out", tmp_path / "shards")
    words = flags(train=tmp_path / "shards", init_from=potential, epochs=0, out=tmp_path / "run")
    assert "Are both in the same units?" in command("fit", *words, "--report", "false")


def test_each_member_comes_back_as_it_left(folder, command, tmp_path):
    printed = export(command, tmp_path / "both", folder / "run", folder / "other")
    assert f"dir {tmp_path}/both/member-1 " in printed
    for member, run in (("member-1", "run"), ("member-2", "other")):
        start = tmp_path / "both" / member
        fit_here(train=folder / "shards", init_from=start, epochs=0, out=tmp_path / run)
        both = (results(at / run, alloy(20)) for at in (folder, tmp_path))
        for ours, theirs in zip(*both, strict=True):
            assert_allclose(theirs, ours, rtol=0, atol=1e-11)


def test_the_page_exports_and_trains_on(folder, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "shards"):
        (tmp_path / name).symlink_to(folder / name)
    page = ROOT / "docs" / "lammps.md"
    exporting, *fitting = (line.split()[1:] for line in "".join(blocks(page, "sh")).splitlines())
    assert command(*exporting) == blocks(page, "console")[0].replace("/home/me", str(tmp_path))
    edit(tmp_path / "potential" / "input.nn", "elements Cu Au\n", f"elements Cu Au\n{KALMAN}")
    assert all("kalman" in command(*words).lower() for words in fitting)
    fresh, going_on = (metrics(tmp_path / run)[0]["train_loss"] for run in ("run", "further"))
    assert going_on < fresh / 5


@pytest.fixture
def potential(folder, command, tmp_path):
    export(command, tmp_path / "potential", folder / "run")
    return tmp_path / "potential"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_lammps_and_we_read_a_normalised_potential_alike(folder, potential, command, tmp_path):
    printed = export(command, potential, folder / "run")
    edit(potential / "input.nn", "mean_energy 0", "mean_energy -0.25")
    edit(potential / "input.nn", "conv_length 1", "conv_length 3.5")
    fit_here(train=folder / "shards", init_from=potential, epochs=0, out=tmp_path / "run")
    (step,) = in_lammps(tmp_path, printed, alloy(20), ["run 0"])
    assert step[0] == pytest.approx(results(tmp_path / "run", alloy(20))[0], abs=1e-8)
    assert step[0] == pytest.approx(results(folder / "run", alloy(20))[0] - 8 * 0.25 * HARTREE)


def test_runners_files_are_read_or_refused_where_it_differs(folder, potential, command, tmp_path):
    table = np.loadtxt(potential / "scaling.data")[:, :5]
    np.savetxt(potential / "scaling.data", table, "%4d %4d %.17e %.17e %.17e")
    (potential / "scaling.data").write_text((potential / "scaling.data").read_text() + "-1 -0.5\n")
    words = flags(train=folder / "shards", init_from=potential, epochs=0, out=tmp_path / "run")
    assert "RuNNer does not apply scale_min_short" in command("fit", *words, status=2)
    edit(potential / "input.nn", "center_symmetry_functions\n", "")
    assert "without remove_atom_energies" in command("fit", *words, status=2)
    edit(potential / "input.nn", "elements Cu Au", "elements Cu Au\nremove_atom_energies")
    table[:, 3] += table[:, 4] - table[:, 2]  # Scaled from the mean, they are centred again.
    table[:, 2] = table[:, 4]
    np.savetxt(potential / "scaling.data", table, footer="-1 -0.5", comments="")
    assert "same units" not in command("fit", *words, "--report", "false")
    assert_allclose(*(results(at / "run", alloy(20))[1] for at in (folder, tmp_path)), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("input.nn", "nodes_short 5 4", "nodes_short 5 3", "Are they files of the same potential?"),
        ("input.nn", "conv_length 1\n", "", "no line that starts with conv_length"),
        ("scaling.data", "\n2 1 ", "\n1 1 ", "does not list the"),
        ("scaling.data", " 0.0 0.0009765625 ", " 0.0 0.0 ", "function 5 of Cu is constant"),
        ("weights.079.data", "\n", "x\n", "does not start with a number"),
    ],
)
def test_damaged_files_are_refused(folder, potential, command, name, old, new, message):
    edit(potential / name, old, new)
    words = flags(train=folder / "shards", init_from=potential, out=potential.with_name("run"))
    assert message in command("fit", *words, status=2)


def test_only_a_whole_export_replaces_only_an_export(folder, potential, command, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in potential.parent.rglob("*.*")}

    (potential / "in.lammps").write_text("the user's")
    before = contents()
    assert "not known to be an earlier export" in export(
        command, potential, folder / "other", status=2
    )
    del before[potential / "in.lammps"]
    (potential / "in.lammps").unlink()
    with monkeypatch.context() as patch:  # a fault in writing, which the check must find
        patch.setattr(writing, "repr", lambda number: f"{number:.4f}", raising=False)
        assert "give another energy" in export(command, potential, folder / "other", status=2)
    assert contents() == before
    export(command, potential, folder / "other", "--data", folder / "shards")
    assert contents().keys() == before.keys() and contents() != before
