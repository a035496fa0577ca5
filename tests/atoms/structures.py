"""The public structures, n2p2's results on them, and small potentials."""

import json
from functools import cache

import numpy as np
import torch

from tests.support import shared

BOHR, HARTREE = 0.529177210903, 27.211386245988
TWO_ELEMENTS = """\
elements O H
use_short_forces
cutoff_type 1
scale_symmetry_functions
global_hidden_layers_short 1
global_nodes_short 5
global_activation_short t l
global_symfunction_short 2 0.3 0.0 4.0
global_symfunction_short 3 0.05 -1 2 4.0
element_symfunction_short O 9 0.1 1 1.5 3.5 0.5
""".splitlines()


@cache
def oracle():
    return json.loads(shared("oracles/n2p2.json").read_text())


def carbon(name="input.nn"):
    return shared(f"data/atoms/carbon_chain/{name}")


def silicon(name="input.nn"):
    return shared(f"data/atoms/mlearn_si/{name}")


def read_runner(path):
    """Each structure's numbers, positions, forces and energy, by other code than pack's."""
    found = []
    for text in path.read_text().split("begin")[1:]:
        lines = [line.split() for line in text.splitlines() if line.strip()]
        atoms = [words for words in lines if words[0] == "atom"]
        found.append(
            {
                "numbers": np.array([{"H": 1, "C": 6}[words[4]] for words in atoms]),
                "positions": np.array([words[1:4] for words in atoms], float),
                "forces": np.array([words[7:] for words in atoms], float),
                "energy": next(float(words[1]) for words in lines if words[0] == "energy"),
            }
        )
    return found


def inputs_of(structures, length=1.0):
    """What hdnnp takes, from ASE's Atoms."""
    arrays = (
        np.concatenate([atoms.numbers for atoms in structures]),
        np.concatenate([atoms.positions for atoms in structures]) / length,
        np.array([atoms.cell.array for atoms in structures]) / length,
        np.array([atoms.pbc for atoms in structures]),
        np.array(list(map(len, structures))),
    )
    return tuple(map(torch.tensor, arrays))
