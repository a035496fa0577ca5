"""A structure's symmetry functions, and their derivatives by the positions and the strain.

With g(r) = exp(-eta (r - rs)^2) fc(r), type 2 sums g over an atom's neighbours. Type 9 sums
2^(1 - zeta) (1 + lambda cos)^zeta g g over the pairs of them, and type 3 has a third g, for the
distance between the two.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hpctrain.atoms.chemistry import VOIGT
from hpctrain.atoms.hdnnp.cutoffs import faded
from hpctrain.atoms.hdnnp.description import NARROW, RADIAL, Description, SymmetryFunction
from hpctrain.atoms.hdnnp.neighbours import Pairs, Structure, find_pairs

_TRIPLETS_AT_ONCE = 1 << 14  # so that the work stays in the processor's cache

_Columns = dict[int, SymmetryFunction]


class Descriptors(NamedTuple):
    """A structure's symmetry functions and their derivatives.

    The rows of an element that has fewer functions than another are padded with zeros.

    Attributes:
        values: [atoms, functions].
        by_strain: [atoms, 6, functions]: how they change with a strain, in the order of `VOIGT`.
        slopes: [blocks, 3, functions]: how the functions of atom `centre` change with the position
            of atom `moved`. The blocks are sorted by `moved`.
    """

    values: np.ndarray
    by_strain: np.ndarray
    slopes: np.ndarray
    centre: np.ndarray
    moved: np.ndarray


class SymmetryFunctions:
    """Computes a structure's descriptors.

    Functions that see the same neighbours form a group, whose geometry is computed once.
    """

    def __init__(self, description: Description) -> None:
        self._fading = description.cutoff_type, description.cutoff_alpha
        self.width = max(map(len, description.functions.values()))
        self._groups: dict[tuple[int, int, float, tuple[int, ...]], _Columns] = defaultdict(dict)
        for element, functions in description.functions.items():
            for column, one in enumerate(functions):
                self._groups[element, one.kind, one.cutoff, one.neighbours][column] = one
        self.cutoff = max(cutoff for _, _, cutoff, _ in self._groups)

    def __call__(self, structure: Structure) -> Descriptors:
        numbers, pairs = structure.numbers, find_pairs(structure, self.cutoff)
        values = np.zeros((len(numbers), self.width))
        by_pair = np.zeros((len(pairs.centre), 3, self.width))  # the slopes by its vector
        centres, others = numbers[pairs.centre], numbers[pairs.other]
        for (element, kind, cutoff, neighbours), columns in self._groups.items():
            is_seen = (others == neighbours[0]) | (others == neighbours[-1])
            seen = np.flatnonzero((centres == element) & is_seen & (pairs.distances < cutoff))
            for some in _by_centres(seen, pairs.centre):
                near = pairs.picked(some)
                if kind == RADIAL:
                    terms, slopes = self._radial(near, columns)
                else:
                    kinds = others[some] if neighbours[0] != neighbours[1] else None
                    terms, slopes = self._angular(near, kinds, columns)
                starts = np.flatnonzero(np.diff(near.centre, prepend=-1))
                values[near.centre[starts, None], list(columns)] = np.add.reduceat(terms, starts)
                by_pair[some[:, None], :, list(columns)] = slopes.swapaxes(1, 2)
        atoms = len(numbers)
        return Descriptors(
            values, _by_strain(pairs, by_pair, atoms), *_by_atoms(pairs, by_pair, atoms)
        )

    def _radial(self, pairs: Pairs, columns: _Columns) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's term in its centre's functions, and the slopes by its vector."""
        r = pairs.distances[:, None]
        eta, shift = np.array([(one.eta, one.shift) for one in columns.values()]).T
        g, slope = _gaussian(r, eta, shift, *self._faded(columns, r))
        return g, (pairs.vectors / r)[:, :, None] * slope[:, None]

    def _angular(
        self, pairs: Pairs, kinds: np.ndarray | None, columns: _Columns
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's term in its centre's angular functions, and the slopes.

        If `kinds` is given, only two neighbours of different elements make an angle.
        """
        functions = list(columns.values())
        angles = _Angles(pairs, kinds, functions[0].cutoff if functions[0].kind == NARROW else None)
        fade = self._faded(columns, pairs.distances)
        fade_across = self._faded(columns, angles.across) if angles.is_narrow else None
        shapes = {(f.sign, f.zeta): None for f in functions}
        of_angle = {shape: _angle_factor(angles.cosine, *shape) for shape in shapes}
        terms = np.empty((len(pairs.centre), len(functions)))
        slopes = np.empty((len(pairs.centre), 3, len(functions)))
        for eta, shift in dict.fromkeys((f.eta, f.shift) for f in functions):
            alike = [n for n, f in enumerate(functions) if (f.eta, f.shift) == (eta, shift)]
            factors = np.stack([of_angle[functions[n].sign, functions[n].zeta] for n in alike], -1)
            across = _gaussian(angles.across, eta, shift, *fade_across) if fade_across else None
            sums = angles.summed(_gaussian(pairs.distances, eta, shift, *fade), across, factors)
            terms[:, alike], slopes[:, :, alike] = sums[:, 0], sums[:, 1:]
        return terms, slopes

    def _faded(self, columns: _Columns, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return faded(*self._fading, next(iter(columns.values())).cutoff, r)


class _Angles:
    """The angles between every two pairs that share a centre. Vectors are [3, angles]."""

    def __init__(self, pairs: Pairs, kinds: np.ndarray | None, within: float | None) -> None:
        count = self._count = len(pairs.centre)
        later = pairs.centre.searchsorted(pairs.centre, "right") - np.arange(count) - 1
        first = np.arange(count).repeat(later)
        second = np.arange(len(first)) + (np.arange(count) + 1 - later.cumsum() + later).repeat(
            later
        )
        vectors = np.ascontiguousarray(pairs.vectors.T)
        between = vectors.take(second, 1) - vectors.take(first, 1)
        across = np.sqrt((between * between).sum(0))
        is_kept = across < (within or np.inf)
        if kinds is not None:
            is_kept &= kinds[first] != kinds[second]
        kept = np.flatnonzero(is_kept)
        self.is_narrow, self.across = within is not None, across[kept]
        self._ends = first, second = first[kept], second[kept]
        self._between = between.take(kept, 1) / self.across
        self._units = a, b = [(vectors / pairs.distances).take(end, 1) for end in self._ends]
        self.cosine = np.clip((a * b).sum(0), -1, 1)
        self._turning = (
            (b - self.cosine * a) / pairs.distances[first],
            (a - self.cosine * b) / pairs.distances[second],
        )
        # `summed` gives each pair 4 rows: its part of the sum, and the slope along each axis.
        rows = np.stack([4 * first + n for n in range(4)] + [4 * second + n for n in (1, 2, 3)])
        self._rows = np.concatenate([rows.T.ravel()] * 2).astype(np.int32)

    def summed(
        self,
        radial: tuple[np.ndarray, np.ndarray],
        across: tuple[np.ndarray, np.ndarray] | None,
        factors: np.ndarray,
    ) -> np.ndarray:
        """Sum the angles of functions that differ only in their angular factor.

        The result is [pairs, 4, functions]: each pair's term, and its slope along each axis.

        `factors` is [2, angles, functions]: that factor, and its slope by the cosine. The result
        is linear in them, so one sparse product serves all the functions.
        """
        (g, h), (dg, dh) = ([values[end] for end in self._ends] for values in radial)
        third, third_slope = across or (1.0, 0.0)
        whole, stretching = g * h * third, g * h * third_slope * self._between
        entries = np.empty((2, 7, len(g)))
        entries[0, 0], entries[1, 0] = whole, 0
        np.subtract(dg * h * third * self._units[0], stretching, out=entries[0, 1:4])
        np.add(g * dh * third * self._units[1], stretching, out=entries[0, 4:])
        np.multiply(whole, self._turning[0], out=entries[1, 1:4])
        np.multiply(whole, self._turning[1], out=entries[1, 4:])
        starts = np.arange(0, entries.size + 1, 7, dtype=np.int32)
        matrix = sparse.csc_array(
            (entries.swapaxes(1, 2).ravel(), self._rows, starts), (4 * self._count, 2 * len(g))
        )
        functions = factors.shape[-1]
        return (matrix @ factors.reshape(-1, functions)).reshape(self._count, 4, functions)


def _gaussian(
    r: np.ndarray,
    eta: np.ndarray | float,
    shift: np.ndarray | float,
    fade: np.ndarray,
    fade_slope: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return g(r), the Gaussian times the cutoff function, and its slope."""
    offset = r - shift
    bell = np.exp(-eta * offset * offset)
    return bell * fade, bell * (fade_slope - 2 * eta * offset * fade)


def _angle_factor(cosine: np.ndarray, sign: float, zeta: float) -> np.ndarray:
    """Return 2^(1 - zeta) (1 + lambda cos)^zeta, stacked on its slope by the cosine."""
    half = 0.5 + (0.5 * sign) * cosine
    lower = half ** (zeta - 1)
    return np.stack([2 * half * lower, (zeta * sign) * lower])


def _by_centres(seen: np.ndarray, centre: np.ndarray) -> Iterator[np.ndarray]:
    """Split the pairs `seen` into pieces of bounded work, keeping each centre's together."""
    counts = np.bincount(centre[seen])
    pieces = ((counts * counts // 2).cumsum() // _TRIPLETS_AT_ONCE)[centre[seen]]
    edges = [*np.flatnonzero(np.diff(pieces, prepend=-1)), len(seen)]
    return (seen[start:stop] for start, stop in pairwise(edges))


def _by_strain(pairs: Pairs, by_pair: np.ndarray, atoms: int) -> np.ndarray:
    """Turn slopes by the pairs' vectors into each centre's slopes by a strain.

    A strain changes each vector in proportion to itself, also one that points to an image.
    """
    count, _, width = by_pair.shape
    rows = (3 * pairs.centre[:, None] + np.arange(3)).ravel()
    matrix = sparse.csc_array(
        (pairs.vectors.ravel(), rows, 3 * np.arange(count + 1)), (3 * atoms, count)
    )
    whole = (matrix @ by_pair.reshape(count, 3 * width)).reshape(atoms, 9, width)
    return whole.take(VOIGT, 1)  # It is symmetric, since a rotation changes no function.


def _by_atoms(pairs: Pairs, by_pair: np.ndarray, atoms: int) -> tuple[np.ndarray, ...]:
    """Turn slopes by the pairs' vectors into blocks of slopes by the atoms' positions.

    A pair's vector grows with the other atom's position, and shrinks with the centre's.
    """
    count, shape = len(by_pair), by_pair.shape[1:]
    keys = np.concatenate([pairs.other, pairs.centre]) * atoms + np.tile(pairs.centre, 2)
    blocks, block = np.unique(keys, return_inverse=True)
    signs = np.repeat([1.0, -1.0], count)
    matrix = sparse.csr_array((signs, (block, np.tile(np.arange(count), 2))), (len(blocks), count))
    slopes = matrix @ by_pair.reshape(count, shape[0] * shape[1])
    return slopes.reshape(len(blocks), *shape), blocks % atoms, blocks // atoms
