"""Streams structures into shards, in which the fields of the atoms lie end to end."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import h5py
import numpy as np

from hpctrain.atoms.chemistry import IN_ANGSTROMS, IN_ELECTRONVOLTS
from hpctrain.atoms.packing.conventions import WEIGHTS, in_our_conventions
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
_OF_ASE = "eV", "angstrom"
_SYSTEMS = {"atomic": ("hartree", "bohr"), "metal": _OF_ASE}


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
    named_units: str | None,
    out: OutputFolder,
    on_structure: Callable[[], object],
    new_writer: Callable[..., ShardWriter],
) -> Packed:
    """Write the structures of the files as shards in `out`.

    They first go to a temporary file, since a field may first appear in the last structure.
    `named_units` are those of the shards: input.data is in them, and ASE's formats are converted.
    """
    of_runner = [file.text.path for file in files if file.kind == RUNNER]
    if 0 < len(of_runner) < len(files):
        raise InputError(
            f"{of_runner[0]} may be in any units, unlike the others. Pack it by itself."
        )
    units = _units(named_units) if named_units else None if of_runner else _OF_ASE
    converted = None if of_runner or units == _OF_ASE else units
    schema = FieldCollector()
    with out.staging() as staging, tempfile.TemporaryFile(dir=staging) as spool:
        for file in files:
            before = schema.structures
            for frame in file.frames():
                require_sound(frame)
                pickle.dump(schema.take(in_our_conventions(frame)), spool)
                on_structure()
            if schema.structures == before:
                raise InputError(f"There are no structures in {file.text.path}.")
        layout = schema.settled(targets)
        factors = {name: _factor(name, *converted) for name in _DIMENSIONS} if converted else {}
        ragged = [name for name, (_, form) in layout.items() if form.per_atom]
        with new_writer(staging, attrs=SIGNATURE, ragged=ragged) as writer:
            for block in _blocks(spool, schema.structures):
                writer.append(
                    **{name: _column(block, *layout[name], factors.get(name)) for name in layout}
                )
        if units:
            for shard in writer.paths:
                _note_units(shard, *units)
        replaced = out.replace_shards(writer.paths)
    notes = [_note_of_units(units, bool(converted)), *_notes(schema, layout, bool(converted))]
    shards = [out.path / shard.name for shard in writer.paths]
    fields = [_described(name, *layout[name], schema) for name in layout]
    return Packed(schema.structures, fields, notes, shards, replaced)


def _units(named: str) -> tuple[str, str]:
    """Return the units of energy and length, as they are spelled in the shards."""
    pairs = {f"{e},{n}".lower(): (e, n) for e in IN_ELECTRONVOLTS for n in IN_ANGSTROMS}
    if units := (_SYSTEMS | pairs).get(named.lower()):
        return units
    raise InputError(
        f"--units takes atomic, metal or ENERGY,LENGTH, and not {named!r}. The energies are "
        f"{listing(IN_ELECTRONVOLTS)}, and the lengths {listing(IN_ANGSTROMS)}."
    )


def _note_of_units(units: tuple[str, str] | None, is_converted: bool) -> str:
    if not units:
        return (
            "input.data names no units. Training needs none, but ASE and LAMMPS do: add --units "
            "atomic for hartree and bohr, or --units metal for eV and angstrom."
        )
    return (
        f"{'Converted to' if is_converted else 'The units are taken to be'} {' and '.join(units)}."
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
        one[source].astype(form.dtype)
        if source in one
        else form.missing(source, len(one["numbers"]))
        for one in block
    ]
    if factor and not form.dtype.hasobject:
        rows = [row * factor for row in rows]
    return rows if form.per_atom else np.stack(rows)


def _factor(name: str, energy_unit: str, length_unit: str) -> float:
    energy, length = _DIMENSIONS[name]
    return IN_ELECTRONVOLTS[energy_unit] ** -energy * IN_ANGSTROMS[length_unit] ** -length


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
    schema: FieldCollector, layout: Mapping[str, tuple[str, FieldForm]], is_converted: bool
) -> list[str]:
    notes = []
    for name in ("energy", "forces"):
        if name not in layout:
            notes.append(
                f"There is no field {name}. If it has another name, give --targets ENERGY FORCES."
            )
        elif missing := schema.structures - schema.counts[layout[name][0]]:
            notes.append(f"{name} is NaN in {missing:,} of them. Train with --nan_as_missing.")
    others = [name for name, (_, form) in layout.items() if form.dtype.kind == "f"]
    others = [n for n in others if n.removeprefix("config_") not in WEIGHTS]
    if is_converted and (others := [n for n in others if n not in _DIMENSIONS]):
        notes.append(f"These stay in their own units: {listing(others)}.")
    for reason in dict.fromkeys(schema.left_out.values()):
        names = (name for name, why in schema.left_out.items() if why == reason)
        notes.append(f"Left out ({reason}): {listing(names)}.")
    return notes
