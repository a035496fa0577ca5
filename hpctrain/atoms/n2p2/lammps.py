"""The lines with which LAMMPS uses an exported potential."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path

from hpctrain.atoms.chemistry import IN_ANGSTROMS, IN_ELECTRONVOLTS, SYMBOLS
from hpctrain.atoms.hdnnp.description import Description

# By default LAMMPS stops at the first function that is outside its range in training.
_WARNINGS = "showew no showewsum 1000 resetew yes maxew 1000"


def lammps_lines(
    folder: Path, description: Description, energy_unit: str | None, length_unit: str | None
) -> list[str]:
    """Return the lines for a potential in these units. Unknown units leave a choice of two."""
    energy, length = _size(energy_unit, IN_ELECTRONVOLTS), _size(length_unit, IN_ANGSTROMS)
    reach = max(one.cutoff for functions in description.functions.values() for one in functions)
    options = f"dir {shlex.quote(str(folder))} {_WARNINGS}"

    def pair_style(energy: float, length: float) -> str:
        cutoff = math.floor(100 * reach * length + 1.5) / 100  # a little more than the potential's
        return f"pair_style hdnnp {cutoff} {options} cflength {1 / length} cfenergy {1 / energy}"

    if energy and length:
        styles = [pair_style(energy, length)]
    else:
        styles = [
            "# The training files named no units. For eV and angstrom:",
            f"# {pair_style(1, 1)}",
            "# For hartree and bohr:",
            f"# {pair_style(IN_ELECTRONVOLTS['hartree'], IN_ANGSTROMS['bohr'])}",
        ]
    symbols = " ".join(SYMBOLS[element] for element in description.functions)
    return ["units metal", *styles, f"pair_coeff * * {symbols}  # the element of each atom type"]


def _size(unit: str | None, sizes: Mapping[str, float]) -> float | None:
    return {name.lower(): size for name, size in sizes.items()}.get(str(unit).lower())
