"""n2p2's compact symmetry functions, types 20 to 25."""

import numpy as np
import pytest
from ase import Atoms
from numpy.testing import assert_allclose

from hpctrain import InputError
from hpctrain.atoms.hdnnp.description import read_description
from hpctrain.atoms.hdnnp.neighbours import Structure
from hpctrain.atoms.hdnnp.symmetry import SymmetryFunctions
from tests.atoms.structures import TWO_ELEMENTS
from tests.atoms.test_hdnnp import potential, predicted, water
from tests.atoms.test_stress import slopes_by_strain

# Out of order, and such that sorting by other keys than n2p2's would give another order.
COMPACT = [
    f"symfunction_short O {words}"
    for words in """\
25 0.5 3.5 30 150 p2, 25 -1 4 10 120 p2, 25 0.5 3.5 20 170 p2, 25 0.5 3.5 20 160 p2
25 1 4.5 0 180 p1a, 25 0 3.5 40 140 p2, 24 -4 4 -90 90 p4a, 24 0.5 4.5 0 180 e
24 -4 4.5 5 170 e, 24 1 4 10 170 e, 23 0 4 p3, 23 1 3 p3, 23 -1 4 p3, 23 1 4.5 e
22 O H 0 4 20 160 p3, 22 H H 1 4.5 30 150 p3, 22 H H 0 4 40 170 p3, 22 H O 0 4 10 170 p3
22 O O -4 4.5 0 180 p2a, 21 O O 0 4 0 180 p1, 21 H O 1 4.5 10 150 p1, 21 H H -4 4 90 270 p3a
21 H O 1 4 20 160 p1, 21 H O 0 4.5 30 140 p1, 21 H O 1 4 20 140 p1, 21 H O 1 4 10 170 p1
20 O 0 3 p2, 20 H 1 4 p2, 20 H 0 4 p2, 20 H 2 3.5 p2, 20 H -4 4 p4, 20 O 1 4 p2a, 20 O 0 4.5 e
2 H 0.3 0.0 4.0, 9 H O 0.1 1 2 4.0""".replace("\n", ", ").split(", ")
]
OTHERS = [line for line in TWO_ELEMENTS if "symfunction" not in line]
OTHERS += ["symfunction_short H 20 O 0 4 p1"]
# The first atom's functions for `water(False)` and `water(True)` of tests/atoms/test_hdnnp.py.
# From `nnp-predict 0` of n2p2 2.3.0, with these lines but no scaling: that atom's energy in
# nnatoms.out, for a linear network whose weights pick one function after another.
N2P2 = """
    0.0334948061 0.0249952487 0.988242653 1.69872491 1.25653521 1.83159258 0.216580037 0.999992881
    0.164432065 0.624528932 0.67169105 0.546884438 0.51930561 0.923262604 0 0 0 0.0884329651
    1.11876039 0.96718337 0.881198523 10.5232832 4.21130542 6.51413757 8.72037252 7.4671907
    2.14177078 10.6888772 1.74193305e-08 11.3074213 1.09581632 3.10013492 2.89195236 2.60081087
    3.48424929

    1.43349628 1.83233622 6.86275438 6.34556556 9.05257335 9.51243825 1.33880293 3.74693035
    3.6075601 6.86217076 6.71637928 5.98838678 12.1396505 16.7837258 1.63193531 1.46371611e-05
    0.0823354388 20.2935608 42.2038029 25.2065109 22.8438233 73.4835099 14.293537 35.4712156
    46.4030863 350.064829 193.690064 751.401553 0.0785025384 565.894362 177.213332 252.894913
    262.464916 235.274482 226.583921
"""


def functions_of(atoms, lines=COMPACT):
    structure = Structure(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc)
    return SymmetryFunctions(read_description(OTHERS + lines))(structure)


@pytest.mark.parametrize("pbc", [False, True])
def test_they_have_n2p2s_values_and_order(pbc):
    expected = np.array(N2P2.split(), float).reshape(2, -1)[int(pbc)]
    assert_allclose(functions_of(water(pbc)).values[0], expected, rtol=1e-8, atol=1e-12)


def test_forces_and_stress_are_slopes_of_the_energy():
    model, atoms = potential(*COMPACT[:-2]), water()
    model.networks["O"].highest.fill_(500)  # or else the weighted functions saturate the network
    _, forces, (stress,) = predicted(model, atoms)
    slopes = slopes_by_strain(lambda one: predicted(model, one)[0][0], atoms)
    assert_allclose(stress, slopes, rtol=1e-6, atol=1e-8)
    move, ends = np.random.default_rng(1).normal(size=(6, 3)), [atoms.copy(), atoms.copy()]
    ends[0].positions += 1e-6 * move
    ends[1].positions -= 1e-6 * move
    above, below = predicted(model, *ends)[0]
    assert (below - above) / 2e-6 == pytest.approx((forces * move).sum(), rel=1e-6)


def test_they_do_not_jump_where_three_atoms_lie_in_a_line():
    straight, bent = (
        functions_of(
            Atoms("OHH", [(0, 0, 0), (1, 0, 0), (-1, aside, 0)]),
            ["symfunction_short O 22 H H 0 2 90 270 p1"],
        )
        for aside in (0, 1e-7)
    )
    assert straight.values[0, 0] == pytest.approx(1)
    for ours, theirs in zip(straight, bent, strict=True):
        assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("20 H 0 4", "takes rl, rc and a subtype"),
        ("23 0 4 ea", "The subtypes are e, p1, p2, p3, p4, p1a"),
        ("23 4 4 p1", "rc above rl"),
        ("25 0 4 -30 90 p1", "centred on one of those"),
    ],
)
def test_a_wrong_line_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        potential(f"symfunction_short O {words}")
