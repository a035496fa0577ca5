"""Gives stresses and weights one form, whichever program's convention a file follows."""

import re
from contextlib import suppress

import numpy as np

from hpctrain.atoms.chemistry import VOIGT
from hpctrain.atoms.packing.frame import ParsedStructure

WEIGHTS = ("weight", "energy_weight", "forces_weight", "stress_weight")
_TENSOR = re.compile(r"(.*[_-])?(stress|virials?)([_-].*)?", re.IGNORECASE)


def in_our_conventions(frame: ParsedStructure) -> ParsedStructure:
    """Return the structure with each stress in ASE's form, and with MACE's weights by our names.

    A virial also gives a stress of the like name. A structure that is not periodic has no stress.
    """
    whole = dict(frame.whole)
    cell, pbc = np.asarray(whole["cell"]), np.asarray(whole["pbc"])
    volume = abs(np.linalg.det(cell)) if pbc.any() else 0.0
    for name, given in frame.whole.items():
        if name.startswith("config_") and name.removeprefix("config_") in WEIGHTS:
            whole.setdefault(name.removeprefix("config_"), given)
        if not (match := _TENSOR.fullmatch(name)) or (tensor := _voigt(given)) is None:
            continue
        before, kind, after = match.groups("")
        if kind.lower() == "stress":
            whole[name] = tensor
            if not volume:
                del whole[name]
        elif volume:
            whole.setdefault(f"{before}stress{after}", -tensor / volume)
    return frame._replace(whole=whole)


def _voigt(given: object) -> np.ndarray | None:
    with suppress(ValueError, TypeError):
        values = np.asarray(given, float)
        if values.shape in ((9,), (3, 3)):
            matrix = values.reshape(3, 3)
            return (matrix + matrix.T).ravel()[VOIGT] / 2
        if values.shape == (6,):
            return values
    return None
