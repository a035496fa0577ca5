"""Reads extended XYZ, and the other formats that ASE knows."""

import io
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from hpctrain.atoms.packing.frame import MOST_ATOMS, ParsedStructure, place_in
from hpctrain.base.errors import InputError, near_choices
from hpctrain.base.extras import require_extra
from hpctrain.pack.text import TextFile

_PER_ATOM = ("forces", "charges", "magmoms", "energies", "stresses")  # among a calculator's results
# Outputs whose banner no table has. ASE's marks of some others are words such as "Geometry".
_OUTPUTS = (
    *("espresso-out", "aims-output", "abinit-out", "gaussian-out", "gpaw-out", "nwchem-out"),
    *("onetep-out", "orca-output", "qbox", "lammps-dump-text"),
)


def output_format(start: str) -> str | None:
    """Return ASE's name for the output of a program that starts with this text, if it is one."""
    formats = require_extra("ase.io.formats", "atoms", "Reading structures").ioformats
    known = (name for name in _OUTPUTS if name in formats)
    return next((name for name in known if formats[name].match_magic(start.encode())), None)


def xyz_frames(file: TextFile) -> Iterator[ParsedStructure]:
    """Yield the structures of an XYZ file.

    The file is split here, since ASE would read all of it first and knows no line numbers.
    """
    ase_io = require_extra("ase.io", "atoms", f"Reading {file.path}")
    lines = file.lines()
    for number, first in enumerate(filter(str.strip, lines), 1):
        start, place = file.line, place_in(file.path, number, file.line)
        if not (first.strip().isdecimal() and len(first.strip()) < 12 and int(first) <= MOST_ATOMS):
            raise InputError(
                f"{place}: it must start with its number of atoms, up to {MOST_ATOMS:,}, and not "
                f"with {first.strip()[:60]!r}. Is the number of the one before right?"
            )
        header, *rows = [*islice(lines, int(first) + 1)] or [""]
        if len(rows) < int(first):
            raise InputError(f"{place}: the file ends after {len(rows)} of its {int(first)} atoms.")
        if "=" not in header:
            header = "\n"  # ASE would take each word of a comment for a key
        try:
            atoms = _parsed(ase_io, header, rows)
        except Exception as error:
            line = start + _first_broken(ase_io, header, rows)
            raise InputError(f"{place_in(file.path, number, line)}: {_cause(error)}") from None
        yield _frame(place, atoms)


def ase_frames(path: Path, kind: str | None) -> Iterator[ParsedStructure]:
    ase_io = require_extra("ase.io", "atoms", f"Reading {path}")
    readable = [
        name for name, one in ase_io.formats.ioformats.items() if name == kind and one.can_read
    ]
    if kind and not readable:
        raise InputError(
            f"ASE reads no format {kind!r}. {near_choices(kind, ase_io.formats.ioformats)}"
        )
    each = ase_io.iread(
        str(path.absolute()), ":", kind, parallel=False, do_not_split_by_at_sign=True
    )
    for number in count(1):
        try:
            atoms = next(each, None)
        except Exception as error:
            raise InputError(f"{place_in(path, number)}: {_cause(error)}") from None
        if atoms is None:
            return
        yield _frame(place_in(path, number), atoms)


def _parsed(ase_io: Any, header: str, rows: list[str]) -> Any:
    text = io.StringIO("".join([f"{len(rows)}\n", header, *rows]))
    return ase_io.read(text, format="extxyz", parallel=False)


def _first_broken(ase_io: Any, header: str, rows: list[str]) -> int:
    """Return the first unreadable line, counted from the line with the number of atoms.

    If no atom's line can be read, the header is to blame.
    """

    def is_broken(row: str) -> bool:
        try:
            _parsed(ase_io, header, [row])
        except Exception:
            return True
        return False

    if all(map(is_broken, rows)):
        return 1
    return next((offset for offset, row in enumerate(rows, 2) if is_broken(row)), 1)


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"ASE does not know {error}."
    return f"ASE cannot read it ({str(error).strip()[:200] or type(error).__name__})."


def _frame(place: str, atoms: Any) -> ParsedStructure:
    if len(atoms) > MOST_ATOMS:
        raise InputError(f"{place}: A structure may have up to {MOST_ATOMS:,} atoms.")
    results = dict(getattr(atoms.calc, "results", {}))
    per_atom = {
        **atoms.arrays,
        **{name: results.pop(name) for name in _PER_ATOM if name in results},
    }
    return ParsedStructure(
        place, per_atom, {**atoms.info, **results, "cell": atoms.cell.array, "pbc": atoms.pbc}
    )
