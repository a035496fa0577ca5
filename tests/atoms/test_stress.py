"""The stress, as an output of hdnnp and as its target."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from numpy.testing import assert_allclose

from hpctrain import InputError
from tests.atoms.test_hdnnp import potential, predicted, water
from tests.atoms.test_potentials import dimers, trained

COPPER = """\
elements Cu
use_short_forces
cutoff_type 1
scale_symmetry_functions
center_symmetry_functions
global_hidden_layers_short 1
global_nodes_short 5
global_activation_short t l
symfunction_short Cu 2 Cu 1.5 1.8 5.2
symfunction_short Cu 2 Cu 1.5 3.0 5.2
symfunction_short Cu 2 Cu 1.5 4.2 5.2
""".splitlines()


def slopes_by_strain(energy_of, atoms, step=1e-6):
    """Central differences, in ASE's order and for each unit of volume."""
    slopes = []
    for one, other in ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)):
        strain, ends = np.zeros((3, 3)), [atoms.copy(), atoms.copy()]
        strain[one, other] = step
        for end, sign in zip(ends, (0.5, -0.5), strict=True):
            end.set_cell(atoms.cell @ (np.eye(3) + sign * (strain + strain.T)), scale_atoms=True)
        slopes.append((energy_of(ends[0]) - energy_of(ends[1])) / (2 * step))
    return np.array(slopes) / atoms.get_volume()


@pytest.mark.parametrize("pbc", [True, [True, False, True]])
def test_stress_is_the_slope_of_the_energy_in_a_thin_sheared_cell(pbc):
    model, atoms = potential(), water(pbc)
    expected = slopes_by_strain(lambda one: predicted(model, one)[0][0], atoms)
    assert np.abs(expected).min() > 1e-5
    without_volume, found = predicted(model, Atoms("O"), atoms)[2]
    assert_allclose(found, expected, rtol=1e-6, atol=1e-9)
    assert np.isnan(without_volume).all()


def strained_copper(count=16):
    """Perfect crystals have no forces, so only their stress shows the energy's slope."""
    crystals, draw = [bulk("Cu") for _ in range(count)], np.random.default_rng(0)
    for atoms in crystals:
        atoms.set_cell(atoms.cell @ (np.eye(3) + draw.normal(0, 0.02, (3, 3))))
        atoms.calc = EMT()
    return {
        "numbers": [atoms.numbers for atoms in crystals],
        "positions": [atoms.positions for atoms in crystals],
        "cell": np.array([atoms.cell for atoms in crystals]),
        "pbc": np.ones((count, 3), bool),
        "energy": np.array([atoms.get_potential_energy() for atoms in crystals]),
        "stress": np.array([atoms.get_stress() for atoms in crystals]),
        "matrix": np.array([atoms.get_stress(voigt=False) for atoms in crystals]),
    }


def test_the_filter_learns_from_the_stress_in_either_form():
    data = strained_copper()
    matrices = data.pop("matrix")
    given = {"model_args": {"input_nn": COPPER}, "optimizer": "kalman", "epochs": 6, "seed": 0}
    trainers = [
        trained(data=data | {"stress": stress}, targets=["energy", "stress"], **given)
        for stress in (data["stress"], matrices)
    ]
    of_six, of_matrices = (
        np.sqrt(np.mean(np.square(one.predict(data)["stress"] - data["stress"])))
        for one in trainers
    )
    assert of_six == pytest.approx(trainers[0].evaluate(data)["rmse/stress"])
    assert of_six == pytest.approx(of_matrices)
    without = trained(data=data, targets=["energy"], **given).predict(data)[2]
    assert of_six < 0.7 * np.sqrt(np.mean(np.square(without - data["stress"])))


def test_the_stress_of_a_structure_without_volume_is_not_learnt():
    data = dimers() | {"stress": np.arange(72.0).reshape(12, 6)}
    ours, theirs = (
        trained(data=data, targets=targets, optimizer="kalman").predict(data)[1]
        for targets in (["energy", "forces", "stress"], ["energy", "forces"])
    )
    assert_allclose(ours, theirs)


def test_refusals():
    with pytest.raises(InputError, match="6 values in ASE's order or a 3 by 3 matrix"):
        trained(data=dimers() | {"stress": np.ones((12, 3))}, targets=["energy", "stress"])
    with pytest.raises(InputError, match="Remove precision"):
        trained(dtype="float32", precision="bfloat16")
