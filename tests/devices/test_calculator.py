"""The ASE calculator on a simulated GPU."""

import pytest
from numpy.testing import assert_allclose

from tests.simulation import counting, on_device

ase = pytest.importorskip("ase")


def on_both_devices(run):
    from hpctrain.ase import Calculator
    from tests.atoms.test_potentials import trained

    trained(run)
    found = {}
    for device in ("cpu", "xpu"):
        calculator = Calculator(run, energy_unit="eV", length_unit="angstrom", device=device)
        atoms = ase.Atoms("HO", [[0, 0, 0], [1.2, 0.3, 0]], calculator=calculator)
        with counting() as counts:
            found[device] = atoms.get_forces(), counts
    return found


def test_the_calculator_computes_on_the_device_that_it_is_given(tmp_path):
    found = on_device(on_both_devices, tmp_path / "run", name="xpu")
    assert [bool(counts.of("to device")) for _, counts in found.values()] == [False, True]
    assert_allclose(found["xpu"][0], found["cpu"][0], atol=1e-12)
