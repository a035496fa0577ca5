"""The built-in potential against n2p2's numbers and against physics."""

import copy

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.data import chemical_symbols
from ase.neighborlist import neighbor_list
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from hpctrain import InputError
from hpctrain.atoms.chemistry import SYMBOLS
from hpctrain.atoms.hdnnp.description import read_description
from hpctrain.atoms.hdnnp.neighbours import Structure, find_pairs
from hpctrain.atoms.hdnnp.potential import HDNNP
from hpctrain.atoms.hdnnp.symmetry import SymmetryFunctions
from tests.atoms.structures import (
    BOHR,
    TWO_ELEMENTS,
    carbon,
    inputs_of,
    oracle,
    read_runner,
    silicon,
)


def water(pbc=True, seed=0):
    """In a sheared cell that is thinner than the cutoff, with atoms outside it."""
    positions = np.random.default_rng(seed).uniform(-4, 8, (6, 3))
    cell = [[2.6, 0, 0], [3.1, 4.0, 0], [-1.0, 2.0, 5.0]]
    return Atoms("OHHOHH", positions if np.any(pbc) else positions / 3, cell=cell, pbc=pbc)


def potential(*more):
    torch.manual_seed(0)
    keys = [line.split()[0] for line in more]
    return HDNNP([line for line in TWO_ELEMENTS if line.split()[0] not in keys] + list(more)).eval()


def predicted(model, *structures):
    return [values.numpy(force=True) for values in model(*inputs_of(structures))]


@pytest.mark.parametrize("name", ["carbon_chain", "silicon", "silicon_type_9"])
def test_the_symmetry_functions_are_n2p2s(name):
    case = oracle()["symmetry_functions"][name]
    if name == "carbon_chain":
        structures = [
            Atoms(s["numbers"], s["positions"]) for s in read_runner(carbon("input.data"))
        ]
        description, length = read_description(carbon()), 1
    else:
        structures, length = ase.io.read(silicon("test.xyz"), ":"), BOHR
        others = [line for line in read_description(silicon()).lines if "symfunction" not in line]
        description = read_description(others + case["lines"]["Si"][::-1])
    for one in case["atoms"]:
        atoms = structures[one["structure"]]
        structure = Structure(
            atoms.numbers, atoms.positions / length, atoms.cell.array / length, atoms.pbc
        )
        found = SymmetryFunctions(description)(structure).values[one["atom"]]
        assert_allclose(found[: len(one["values"])], one["values"], rtol=0, atol=1e-9)


def test_with_the_authors_weights_it_gives_their_energies_and_forces():
    model, expected = HDNNP(silicon()).eval(), oracle()["silicon_potential"]
    network = model.networks["Si"]
    weights = torch.tensor(np.loadtxt(silicon("weights.014.data"), usecols=0))
    for layer in network.layers:
        matrix, bias, weights = weights.tensor_split(
            [n := layer.weight.numel(), n + len(layer.bias)]
        )
        layer.load_state_dict({"weight": matrix.view(layer.weight.shape[::-1]).T, "bias": bias})
    for buffer, values in zip(
        network.buffers(), np.loadtxt(silicon("scaling.data")).T[2:], strict=True
    ):
        buffer.copy_(torch.tensor(values))
    structures = ase.io.read(silicon("test.xyz"), ":")
    energies, forces, _ = model(*inputs_of(structures, BOHR))
    assert_allclose(energies, expected["energies"], rtol=0, atol=1e-7)
    of_structure = forces.split(list(map(len, structures)))[expected["forces"]["structure"]]
    assert_allclose(of_structure, expected["forces"]["values"], rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "line",
    [f"cutoff_type {kind} {0.2 * (kind % 2)}" for kind in range(9)]
    + [f"global_activation_short {letter} l" for letter in "spgcSeh"],
)
def test_forces_are_the_slope_of_the_energy(line):
    model, atoms = potential(line), water()
    moves = np.random.default_rng(1).normal(size=(4, len(atoms), 3))
    moved = [atoms.copy() for _ in range(2 * len(moves))]
    for one, move in zip(moved, [*moves, *-moves], strict=True):
        one.positions += 1e-6 * move
    above, below = predicted(model, *moved)[0].reshape(2, -1)
    slopes = -(moves * predicted(model, atoms)[1]).sum((1, 2))
    assert np.abs(slopes).max() > 1e-3
    assert_allclose((above - below) / 2e-6, slopes, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("pbc", [True, False, [True, False, True]])
def test_energies_ignore_rotation_translation_and_order(pbc):
    model, atoms, order = potential(), water(pbc), [4, 0, 5, 2, 3, 1]
    turn = Rotation.from_rotvec([0.3, -1.2, 2.0]).as_matrix()
    other = atoms[order]
    other.positions, other.cell = other.positions @ turn + [30, -7, 2], other.cell.array @ turn
    energies, forces, _ = predicted(model, atoms, other)
    assert energies[0] == pytest.approx(energies[1], abs=1e-11)
    assert_allclose(forces[6:], forces[order] @ turn, atol=1e-10)


def test_the_energy_doubles_with_the_cell():
    atoms = water()
    energies, forces, stress = predicted(potential(), atoms, atoms * (1, 2, 1), atoms * (4, 3, 3))
    assert_allclose(energies, energies[0] * np.array([1, 2, 36]), rtol=1e-11)
    assert_allclose(forces, np.tile(forces[:6], (39, 1)), atol=1e-10)
    assert_allclose(stress, stress[[0, 0, 0]], atol=1e-12)


@given(st.integers(0, 10**6), st.tuples(*[st.booleans()] * 3))
def test_the_neighbours_are_those_that_ase_finds(seed, pbc):
    atoms = water(pbc, seed)
    pairs = find_pairs(Structure(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc), 4.5)
    ours, theirs = (
        sorted(zip(centre, other, distances.round(8), strict=True))
        for centre, other, distances in (
            (*pairs[:2], pairs.distances),
            neighbor_list("ijd", atoms, 4.5),
        )
    )
    assert_allclose(ours, theirs)


def test_the_jacobian_of_many_forces_at_once_is_that_of_each_alone():
    model = potential().train()
    forces, weights = (
        model(*inputs_of([water(), Atoms("H"), water(False)])).forces,
        model.networks["O"].layers[0].weight,
    )

    def row(selected):
        return torch.autograd.grad(forces, weights, selected, retain_graph=True)[0]

    selectors = torch.randn(5, *forces.shape).double() * (torch.rand(5, *forces.shape) < 0.2)
    expected = torch.stack(list(map(row, selectors)))
    assert expected.abs().max() > 1e-3
    assert_allclose(torch.func.vmap(row)(selectors), expected, atol=1e-12)
    with torch.no_grad():
        weights[0, 0] += 1e-6
    moved = model(*inputs_of([water(), Atoms("H"), water(False)])).forces
    slope = ((moved - forces) * selectors).sum((1, 2)).detach() / 1e-6
    assert_allclose(slope, expected[:, 0, 0], atol=1e-5)


@pytest.mark.parametrize("cache", ["1GiB", "3KiB", 0])
def test_remembered_structures_give_the_same(cache):
    model, inputs = (
        HDNNP(TWO_ELEMENTS, cache).eval(),
        inputs_of([water(False), Atoms("O"), water()]),
    )
    fresh = model(*inputs)
    for _ in range(2):
        for one in (model, copy.deepcopy(model)):
            again = one(*inputs, remember=True)
            torch.testing.assert_close(again, fresh, rtol=0, atol=0, equal_nan=True)


def test_an_input_nn_as_people_write_it(tmp_path):
    text = "\r\n\r\n".join(f"\t{line.replace(' ', '   ')} ! why # not" for line in TWO_ELEMENTS)
    text = text.replace("elements", "ELEMENTS").replace("0.05", "5.0d-2").replace(" O ", " o ")
    (tmp_path / "input.nn").write_text(f"### a title\n{text}", encoding="utf-8-sig")
    assert read_description(tmp_path / "input.nn")[:-1] == read_description(TWO_ELEMENTS)[:-1]
    assert chemical_symbols == SYMBOLS


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("use_electrostatics", "line 11 .'use_electrostatics'.: hdnnp has no charges"),
        ("symfunction_short H 12 H 0.1 4", "types 2, 3 and 9, and not 12"),
        ("symfunction_short H 2 C 0.1 0 4", "'C' is not among the file's elements"),
        ("symfunction_short H 2 O 0.3 0.0 4.0", "An earlier line has the same function"),
        ("symfunction_short H 3 H H 0.1 1 4", "takes eta, lambda, zeta, rc and perhaps rs"),
        ("symfunction_short H 2 H 0,1 0 4", "'0,1' is not a number"),
        ("global_nodes_short 5 5", "Give 1 widths"),
        ("number_of_elements 3", "The line with the elements has 2"),
        ("element_nodes_short H 1 7", "Remove element_nodes_short"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused_with_its_line(line, words):
    with pytest.raises(InputError, match=words):
        potential(line)


def test_a_real_file_with_charges_is_refused_with_its_key():
    with pytest.raises(InputError, match=r"nnp_generation|nnp_type"):
        HDNNP(carbon("input.nn.4g"))


@pytest.mark.parametrize(
    ("atoms", "words"),
    [
        (Atoms("C"), "has C, and the elements of input.nn are H, O"),
        (Atoms("H2"), "Atoms 1 and 2 of a structure coincide"),
        (Atoms("H", pbc=True), "its cell is flat or zero"),
        (Atoms("H", cell=[0.5] * 3, pbc=True), "in the same units"),
        (Atoms("H", cell=[0.001] * 3, pbc=True), "in the same units"),
    ],
)
def test_structures_that_it_cannot_take(atoms, words):
    with pytest.raises(InputError, match=words):
        predicted(potential(), atoms)
