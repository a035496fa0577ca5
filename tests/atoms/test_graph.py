"""Neighbour lists for the user's models, and MACE on top of them."""

import ast
import importlib.util
import shlex

import h5py
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.neighborlist import neighbor_list
from numpy.testing import assert_allclose

from hpctrain import InputError, neighbour_graph
from tests.atoms.structures import inputs_of
from tests.atoms.test_real_sets import crystals, packed
from tests.support import ROOT, python
from tests.training import metrics


def test_the_pairs_are_ases_for_any_cell():
    thin, slab, wire = bulk("Si"), fcc111("Cu", (1, 2, 2)), molecule("CO")
    thin.positions[1] += [3, -2, 5] @ thin.cell  # far outside
    wire.cell, wire.pbc = [(0, 0, 0), (1, 2, 1), (0, 0, 0)], (False, True, False)
    structures = [thin, molecule("CH4"), Atoms("H"), slab, wire]
    graph = neighbour_graph(*inputs_of(structures)[1:], 4.5)

    assert graph["ptr"].diff().tolist() == list(map(len, structures))
    first, second = graph["edge_index"]
    for number, (atoms, start) in enumerate(zip(structures, graph["ptr"], strict=False)):
        own = graph["batch"][first] == number
        columns = first - start, second - start, graph["unit_shifts"], graph["vectors"]
        found = np.column_stack([column[own] for column in columns])
        expected = np.column_stack(neighbor_list("ijSD", atoms, 4.5))
        assert_allclose(sorted(found.tolist()), sorted(expected.tolist()), atol=1e-12)


def test_a_periodic_structure_without_a_cell_is_refused():
    with pytest.raises(InputError, match="cell is flat or zero"):
        neighbour_graph(*inputs_of([Atoms("H", pbc=True)])[1:], 3)


# In a process of its own, as importing MACE changes what torch.load does.
_FIT_AND_PREDICT = """
import sys
from hpctrain.cli.main import main

assert main(sys.argv[1:]) == 0
assert main(["predict", "--run", "mace_run", "--data", "cells", "--out", "cells.h5"]) == 0
"""


@pytest.mark.skipif(not importlib.util.find_spec("mace"), reason="needs mace-torch")
def test_the_example_trains_mace(tmp_path):
    one = crystals(1)[0]
    packed(tmp_path / "shards", crystals(10))
    packed(tmp_path / "cells", [one, one * (1, 2, 1)])
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    said = ast.get_docstring(ast.parse((ROOT / "docs/examples/mace_potential.py").read_text()))
    words = shlex.split(said.partition("\nhpctrain ")[2].replace("\\\n", ""))
    python(
        "-c",
        _FIT_AND_PREDICT,
        *words,
        "--epochs",
        6,
        "--report",
        "false",
        cwd=tmp_path,
        timeout=500,
    )

    errors = [epoch["valid_rmse/forces"] for epoch in metrics(tmp_path / "mace_run")]
    assert errors[-1] < 0.7 * errors[0]
    with h5py.File(tmp_path / "cells.h5") as file:
        assert_allclose(file["energy"][1], 2 * file["energy"][0])
