"""The calculator's stress, and its manners in ASE."""

import copy

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.singlepoint import SinglePointCalculator
from numpy.testing import assert_allclose

from hpctrain import Compare, DistributedTrainer
from hpctrain.ase import Calculator
from tests.atoms.test_hdnnp import water
from tests.atoms.test_potentials import dimers, trained
from tests.atoms.test_stress import slopes_by_strain

ATOMIC = {"energy_unit": "hartree", "length_unit": "bohr"}


def test_a_slab_gets_the_models_own_stress_and_ases_properties(tmp_path):
    trained(tmp_path, epochs=0)
    slab, calculator = water([True, True, False]), Calculator(tmp_path, **ATOMIC)
    expected = slopes_by_strain(calculator.get_potential_energy, slab, step=1e-4)
    slab.calc = calculator
    slab.get_forces()
    assert not calculator.calculation_required(slab, ["stress"])
    assert_allclose(slab.get_properties(["stress"])["stress"], expected, rtol=1e-5, atol=1e-8)
    kept = SinglePointCalculator(slab, **calculator.results)
    assert kept.get_potential_energy() == slab.get_potential_energy()
    assert copy.deepcopy(calculator.results)["outside_training_range"]
    molecule = Atoms("H2", [[0, 0, 0], [0, 0, 1]], calculator=calculator)
    assert "stress" not in molecule.get_properties(["energy"])
    with pytest.raises(PropertyNotImplementedError, match="a cell with a volume"):
        molecule.get_stress()


class Springs(torch.nn.Module):
    """Ties each atom to the first one's image. The offset would spoil a difference in float32."""

    def __init__(self, form="energy"):
        super().__init__()
        self.form, self.stiffness = form, torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, positions, cell):
        cell = cell.detach() if self.form == "detached" else cell
        apart = positions - positions[0] + cell[0].sum(0)
        energy = (self.stiffness * apart.square().sum() - 1e6)[None]
        if self.form == "named":
            return {"stress": torch.arange(9.0).view(1, 3, 3), "energy": energy}
        if self.form in ("retained", "freed") and positions.requires_grad:
            (slope,) = torch.autograd.grad(energy, positions, retain_graph=self.form == "retained")
            return energy, -slope
        return energy


@pytest.fixture(scope="module")
def springs(tmp_path_factory):
    def terms(model, batch):
        return Compare(model(batch["positions"], batch["cell"]), batch["energy"])

    run = tmp_path_factory.mktemp("springs")
    fields = {"inputs": ["positions", "cell"], "targets": "energy", "concatenate": "positions"}
    settings = {"batch_size": 1, "epochs": 0, "report": False}
    DistributedTrainer(Springs(), objective=terms, out=run, **fields, **settings).fit(dimers(2))

    def atoms_with(form):
        atoms = water()
        atoms.calc = Calculator(run, Springs(form), energy_unit="eV", length_unit="angstrom")
        return atoms

    return atoms_with


@pytest.mark.parametrize("form", ["energy", "retained"])
def test_autograd_gives_the_stress_that_a_model_leaves_out(springs, form):
    def energy_of(atoms):
        return 0.5 * np.square(atoms.positions - atoms.positions[0] + atoms.cell.array.sum(0)).sum()

    atoms = springs(form)
    assert_allclose(atoms.get_stress(), slopes_by_strain(energy_of, atoms), rtol=1e-5)
    atoms.rattle()
    atoms.get_forces()
    assert not atoms.calc.calculation_required(atoms, ["stress"])


def test_a_models_own_stress_comes_first(springs):
    assert list(springs("named").get_stress()) == [0, 4, 8, 5, 2, 1]


@pytest.mark.parametrize("form", ["freed", "detached"])
def test_a_stress_that_autograd_cannot_give_is_refused(springs, form):
    atoms = springs(form)
    with pytest.raises(PropertyNotImplementedError, match="an output named stress"):
        atoms.get_stress()
    assert_allclose(atoms.get_forces(), springs("energy").get_forces())
