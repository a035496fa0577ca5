"""The ranks of a node share hdnnp's cache."""

from tests.support import python

PROGRAM = """
import sys, tempfile
from mpi4py import MPI
from hpctrain.atoms.hdnnp.symmetry import SymmetryFunctions
from tests.atoms.test_potentials import trained

tempfile.tempdir, computed, compute = sys.argv[1], [], SymmetryFunctions.__call__
SymmetryFunctions.__call__ = lambda *given: computed.append(1) or compute(*given)
trained(epochs=4, backend="mpi")
print("computed", MPI.COMM_WORLD.allreduce(len(computed)), flush=True)
"""


def test_each_structure_is_computed_once_on_a_node_and_no_file_is_left(tmp_path):
    assert "computed 12" in python("-c", PROGRAM, tmp_path, ranks=2).stdout
    assert not list(tmp_path.glob("hpctrain-*"))
