"""Streams structures into shards, in which the fields of the atoms lie end to end."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import h5py
import numpy as np

from hpctrain.atoms.chemistry import IN_ANGSTROMS, IN_ELECTRONVOLTS
from hpctrain.atoms.packing.field_types import FieldCollector, FieldForm
from hpctrain.atoms.packing.files import RUNNER, StructureFile
from hpctrain.atoms.packing.frame import require_sound
from hpctrain.base.errors import InputError, listing
from hpctrain.data.writer import ShardWriter
from hpctrain.pack.folder import SIGNATURE, OutputFolder
from hpctrain.pack.source import BLOCK_BYTES

_Fields = dict[str, np.ndarray]
# The powers of energy and of length in the fields whose units are known.
_DIMENSIONS = {
    **dict.fromkeys(["positions", "cell"], (0, 1)),
    **dict.fromkeys(["energy", "free_energy", "energies", "virial"], (1, 0)),
    **dict.fromkeys(["stress", "stresses"], (1, -3)),
    "forces": (1, -1),
}


class Packed(NamedTuple):
    """A summary of what was packed, which the command prints."""

    structures: int
    fields: list[str]
    notes: list[str]
    shards: list[Path]
    replaced: int


def pack_structures(
    files: Sequence[StructureFile],
    targets: Sequence[str],
    to_atomic: bool,
    out: OutputFolder,
    on_structure: Callable[[], object],
    new_writer: Callable[..., ShardWriter],
) -> Packed:
    """Write the structures of the files as shards in `out`.

    They first go to a temporary file, since a field may first appear in the last structure.
    """
    of_runner = [file.text.path for file in files if file.kind == RUNNER]
    if of_runner and to_atomic:
        raise InputError(f"{of_runner[0]} is in atomic units already. Remove --units.")
    if 0 < len(of_runner) < len(files):
        raise InputError(f"{of_runner[0]} is in other units than ASE's formats. Pack it by itself.")
    units = ("hartree", "bohr") if of_runner or to_atomic else ("eV", "angstrom")
    schema = FieldCollector()
    with out.staging() as staging, tempfile.TemporaryFile(dir=staging) as spool:
        for file in files:
            before = schema.structures
            for frame in file.frames():
                require_sound(frame)
                pickle.dump(schema.take(frame), spool)
                on_structure()
            if schema.structures == before:
                raise InputError(f"There are no structures in {file.text.path}.")
        layout = schema.settled(targets)
        factors = {name: _factor(name) for name in layout if to_atomic and name in _DIMENSIONS}
        ragged = [name for name, (_, form) in layout.items() if form.per_atom]
        with new_writer(staging, attrs=SIGNATURE, ragged=ragged) as writer:
            for block in _blocks(spool, schema.structures):
                writer.append(
                    **{name: _column(block, *layout[name], factors.get(name)) for name in layout}
                )
        for shard in writer.paths:
            _note_units(shard, *units)
        replaced = out.replace_shards(writer.paths)
    notes = _notes(schema, layout, to_atomic)
    how = "Converted to" if to_atomic else "The units are taken to be"
    shards = [out.path / shard.name for shard in writer.paths]
    fields = [_described(name, *layout[name], schema) for name in layout]
    return Packed(
        schema.structures, fields, [f"{how} {' and '.join(units)}.", *notes], shards, replaced
    )


def _blocks(spool: IO[bytes], count: int) -> Iterator[list[_Fields]]:
    spool.seek(0)
    block, start = [], 0
    for number in range(1, count + 1):
        block.append(pickle.load(spool))  # our own, and never a user's
        if spool.tell() - start > BLOCK_BYTES or number == count:
            yield block
            block, start = [], spool.tell()


def _column(
    block: list[_Fields], source: str, form: FieldForm, factor: float | None
) -> list[np.ndarray] | np.ndarray:
    rows = [
        one[source].astype(form.dtype) if source in one else form.missing(len(one["numbers"]))
        for one in block
    ]
    if factor and not form.dtype.hasobject:
        rows = [row * factor for row in rows]
    return rows if form.per_atom else np.stack(rows)


def _factor(name: str) -> float:
    energy, length = _DIMENSIONS[name]
    return IN_ELECTRONVOLTS["hartree"] ** -energy * IN_ANGSTROMS["bohr"] ** -length


def _note_units(shard: Path, energy: str, length: str) -> None:
    spelled = {
        (0, 1): length,
        (1, 0): energy,
        (1, -1): f"{energy}/{length}",
        (1, -3): f"{energy}/{length}^3",
    }
    with h5py.File(shard, "r+", locking=False) as file:
        for name in _DIMENSIONS.keys() & file.keys():
            file[name].attrs["units"] = spelled[_DIMENSIONS[name]]


def _described(name: str, source: str, form: FieldForm, schema: FieldCollector) -> str:
    kind = "text" if form.dtype.hasobject else form.dtype.name
    shape = (schema.atoms if form.per_atom else schema.structures, *form.shape)
    origin = "" if source == name else f", from {source}"
    per_atom = ", for each atom" if form.per_atom else ""
    return f"{name}: {kind} {shape}{per_atom}{origin}"


def _notes(
    schema: FieldCollector, layout: Mapping[str, tuple[str, FieldForm]], to_atomic: bool
) -> list[str]:
    notes = []
    for name in ("energy", "forces"):
        if name not in layout:
            notes.append(f"There is no field {name}.")
        elif missing := schema.structures - schema.counts[layout[name][0]]:
            notes.append(f"{name} is NaN in {missing:,} of them. Train with --nan_as_missing.")
    others = [name for name, (_, form) in layout.items() if form.dtype.kind == "f"]
    if to_atomic and (others := [name for name in others if name not in _DIMENSIONS]):
        notes.append(f"These stay in their own units: {listing(others)}.")
    for reason in dict.fromkeys(schema.left_out.values()):
        names = (name for name, why in schema.left_out.items() if why == reason)
        notes.append(f"Left out ({reason}): {listing(names)}.")
    return notes
