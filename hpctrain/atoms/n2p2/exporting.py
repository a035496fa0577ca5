"""Exports a run's potential, and checks that its files give the same numbers."""

import math
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hpctrain.atoms.hdnnp.compact import CompactFunction
from hpctrain.atoms.hdnnp.description import INPUTS, AnyFunction, Description, read_description
from hpctrain.atoms.hdnnp.potential import HDNNP
from hpctrain.atoms.n2p2.files import INPUT_NN, SCALING
from hpctrain.atoms.n2p2.lammps import lammps_lines
from hpctrain.atoms.n2p2.reading import description_in, load_potential
from hpctrain.atoms.n2p2.writing import MARK, write_potential
from hpctrain.atoms.units import unit_of
from hpctrain.base.errors import InputError
from hpctrain.base.log import logger
from hpctrain.data import Field, ShardedDataset
from hpctrain.models.scaled import ScaledModel
from hpctrain.settings.definitions import Settings

_STRUCTURES = 8  # of the user's, to check on
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-9}  # of an output's greatest value


class N2P2Export:
    """One run's potential, on its way into a folder."""

    def __init__(self, settings: Settings, scaled: ScaledModel) -> None:
        if not isinstance(scaled.model, HDNNP):
            raise InputError(
                f"Only the model hdnnp can be exported as n2p2, and this is {settings.model}."
            )
        if settings.constraint:
            raise InputError("n2p2's files cannot hold a constraint. Add --constraint none.")
        self._model, self._fits_forces = scaled.model, "forces" in settings.targets
        self._description = description_in(settings)
        self._units = [unit_of(field, settings, scaled) for field in ("energy", "positions")]

    def write(self, folder: Path, data: Sequence[str] | None) -> None:
        """Write the files, and compare them with the model on `data` or a made-up crystal."""
        energy, length = (unit or "that of the training data" for unit in self._units)
        notes = [f"# Energy unit: {energy}", f"# Length unit: {length}"]
        notes += ["use_short_forces"] * self._fits_forces
        write_potential(folder, self._model, self._description, notes)
        description = read_description(folder / INPUT_NN)
        load_potential(folder, again := HDNNP(description.lines).eval(), self._description)
        inputs = _first_structures(data) if data else _crystal(description)
        expected = self._model(*inputs)
        for name, ours, theirs in zip(expected._fields, expected, again(*inputs), strict=True):
            allowed = _TOLERANCES[ours.dtype] * ours.nan_to_num().abs().max().item()
            if not torch.allclose(theirs, ours.double(), 0, allowed, equal_nan=name == "stress"):
                raise InputError(
                    f"The potential cannot be exported: its files give another {name}, by "
                    f"{(theirs - ours).abs().max():.2g}. Use predict or hpctrain.ase.Calculator."
                )

    def usage(self, folder: Path) -> list[str]:
        """Return the lines for LAMMPS, and warn if it may give other numbers."""
        functions = chain.from_iterable(self._description.functions.values())
        if any(map(_counts_straight_angles, functions)):
            logger.warning(
                "An angular window of input.nn is centred on 0 or 180 degrees. n2p2 and LAMMPS "
                "leave out three atoms in an exact line, so their energy differs from the "
                "model's in a perfect lattice, or in a cell that is shorter than the cutoff."
            )
        return lammps_lines(folder, self._description, *self._units)

    @staticmethod
    def is_export(folder: Path) -> bool:
        """Return whether a folder holds an exported potential, and nothing else."""
        names = {path.name for path in folder.iterdir() if not _is_weights(path)}
        if names != {INPUT_NN, SCALING}:
            return False
        with (folder / INPUT_NN).open("rb") as file:
            return file.read(len(MARK)) == MARK.encode()


def _counts_straight_angles(one: AnyFunction) -> bool:
    return isinstance(one, CompactFunction) and any(not 0 <= end <= 180 for end in one.angles)


def _is_weights(path: Path) -> bool:
    return bool(re.fullmatch(r"weights\.\d{3}\.data", path.name))


def _first_structures(paths: Sequence[str]) -> list[Tensor]:
    fields = {name: Field(name, concatenate=name in INPUTS[:2]) for name in INPUTS[:4]}
    data = ShardedDataset(list(paths), fields)
    if not len(data):
        raise InputError("The data has no rows to take examples from.")
    batch = next(iter(data.subset(0, _STRUCTURES).batches(_STRUCTURES, shuffle=False)))
    return [torch.tensor(batch[name]) for name in INPUTS]


def _crystal(description: Description) -> list[Tensor]:
    """Make up a rattled cubic crystal of all elements, with about 30 neighbours for an atom."""
    elements, random = list(description.functions), np.random.default_rng(0)
    side = max(3, math.ceil(len(elements) ** (1 / 3)))
    spacing = max(one.cutoff for each in description.functions.values() for one in each) / 2
    sites = np.indices([side] * 3).reshape(3, -1).T
    arrays = (
        random.permutation(np.resize(elements, len(sites))),
        spacing * (sites + random.uniform(-0.2, 0.2, sites.shape)),
        spacing * side * np.eye(3)[None],
        np.ones((1, 3), bool),
        np.array([len(sites)]),
    )
    return list(map(torch.tensor, arrays))
