"""Recognises files of structures, and picks the reader for each."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from hpctrain.atoms.packing.frame import ParsedStructure
from hpctrain.atoms.packing.runner import is_runner_data, runner_frames
from hpctrain.atoms.packing.through_ase import ase_frames, output_format, xyz_frames
from hpctrain.base.errors import InputError
from hpctrain.pack.text import TableFormat, TextFile

RUNNER, XYZ = "runner", "extxyz"
_COMPRESSED = r"(\.gz|\.bz2|\.xz)?$"
_XYZ_NAME = re.compile(rf"\.(ext)?xyz{_COMPRESSED}", re.IGNORECASE)
# Names that no table has. Other formats must be asked for.
_ASE_NAME = re.compile(
    rf"(\.(traj|db|cif|pdb|vasp|xsf|pwo|castep|lammpstrj)|vasprun[^.]*\.xml){_COMPRESSED}"
    r"|^(OUTCAR|POSCAR|CONTCAR|XDATCAR)(?!.*\.(csv|tsv|txt|dat|npy|npz|h5|parquet))"
)
_TABLE_NAME = re.compile(rf"\.(csv|tsv){_COMPRESSED}", re.IGNORECASE)
_FIRST_CHARACTERS = 50_000  # as many as ASE looks at


class StructureFile(NamedTuple):
    """A file of structures. `kind` is its format's name, or None to let ASE find it."""

    text: TextFile
    kind: str | None

    def frames(self) -> Iterator[ParsedStructure]:
        if self.kind == RUNNER:
            return runner_frames(self.text)
        if self.kind in (XYZ, "xyz"):
            return xyz_frames(self.text)
        return ase_frames(self.text.path, self.kind)


def as_structures(path: Path, kind: str | None, encoding: str) -> StructureFile | None:
    """Return the file as a StructureFile, or None if it holds something else.

    The content is checked as well as the name: point clouds are named .xyz too, and tables .data.
    """
    text = TextFile(path, TableFormat(encoding=encoding))
    if not path.is_file():
        return None
    if kind or _ASE_NAME.search(path.name):
        return StructureFile(text, kind)
    with suppress(InputError), closing(text.lines()) as lines:
        said = (line for line in islice(lines, 1000) if line.strip()[:1] not in ("", "#"))
        if is_runner_data(start := list(islice(said, 2))):
            return StructureFile(text, RUNNER)
        if start and _XYZ_NAME.search(path.name) and start[0].strip().isdecimal():
            return StructureFile(text, XYZ)
        if start and not _TABLE_NAME.search(path.name) and find_spec("ase"):
            early = takewhile(lambda _: text.characters_read < _FIRST_CHARACTERS, said)
            if kind := output_format("".join([*start, *early])):
                return StructureFile(text, kind)
    return None
