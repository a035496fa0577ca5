"""The pairs of atoms within a distance, in a cell of any shape and any periodicity."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from hpctrain.base.errors import InputError

_MOST_NEIGHBOURS = 1000  # on average. Diamond has 740 within 10 angstrom.
_MOST_CELLS = 100_000
_WRONG_UNITS = "Are the data and input.nn in the same units?"


class Structure(NamedTuple):
    """The atoms of one structure, with its cell and which of the cell's axes are periodic."""

    numbers: np.ndarray
    positions: np.ndarray
    cell: np.ndarray  # with its vectors as rows
    pbc: np.ndarray


class Pairs(NamedTuple):
    """Pairs of neighbours, each in both directions and sorted by centre atom.

    A vector may point to a periodic image of the atom `other`.
    """

    centre: np.ndarray
    other: np.ndarray
    vectors: np.ndarray  # from the centre
    distances: np.ndarray

    def picked(self, which: np.ndarray | slice) -> "Pairs":
        return Pairs(*(values[which] for values in self))


def find_pairs(structure: Structure, cutoff: float) -> Pairs:
    """Return all pairs of atoms that are closer than the cutoff."""
    if not (np.isfinite(structure.positions).all() and np.isfinite(structure.cell).all()):
        raise InputError("A structure's positions or cell hold NaN or infinity.")
    positions, images, owners = _with_images(structure, cutoff)
    inside, around = cKDTree(positions), cKDTree(images)
    if (count := inside.count_neighbors(around, cutoff)) > _MOST_NEIGHBOURS * len(positions):
        raise InputError(
            f"An atom has about {count // len(positions):,} neighbours within the cutoff, and the "
            f"limit is {_MOST_NEIGHBOURS:,}. {_WRONG_UNITS}"
        )
    found = inside.sparse_distance_matrix(around, cutoff, output_type="ndarray")
    found = found[np.argsort(found["i"] * len(images) + found["j"])]
    centre, other = found["i"], owners[found["j"]]
    vectors = images[found["j"]] - positions[centre]
    pairs = Pairs(centre, other, vectors, np.linalg.norm(vectors, axis=1))
    coincide = pairs.distances < 1e-9 * cutoff
    if (clashes := np.flatnonzero(coincide & (centre != other))).size:
        pair = clashes[0]
        raise InputError(f"Atoms {centre[pair] + 1} and {other[pair] + 1} of a structure coincide.")
    return pairs.picked(~coincide & (pairs.distances < cutoff))


def _with_images(structure: Structure, cutoff: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the atoms wrapped into the cell, their images near it, and each image's atom."""
    positions, lattice = structure.positions, structure.cell[structure.pbc]
    owners = np.arange(len(positions))
    if not len(lattice):
        return positions, positions, owners
    if np.linalg.matrix_rank(lattice) < len(lattice):
        raise InputError(
            "A structure is periodic, and its cell is flat or zero. Check cell and pbc."
        )
    reciprocal = np.linalg.pinv(lattice)
    reach = cutoff * np.linalg.norm(reciprocal, axis=0)  # in cells, across the faces
    if math.prod(2 * reach + 1) > _MOST_CELLS:
        raise InputError(f"A structure's cell is far smaller than the cutoff. {_WRONG_UNITS}")
    positions = positions - np.floor(positions @ reciprocal) @ lattice
    images = positions
    for vector, normal, cells in zip(lattice, reciprocal.T, reach, strict=True):
        shifts = np.arange(-math.ceil(cells), math.ceil(cells) + 1)
        shift, kept = np.nonzero(np.abs(shifts[:, None] + images @ normal - 0.5) <= 0.5 + cells)
        images, owners = images[kept] + shifts[shift, None] * vector, owners[kept]
    return positions, images, owners
