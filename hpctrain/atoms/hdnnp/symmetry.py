"""A structure's symmetry functions, and their derivatives by the positions and the strain.

With g(r) = exp(-eta (r - rs)^2) fc(r), type 2 sums g over an atom's neighbours. Type 9 sums
2^(1 - zeta) (1 + lambda cos)^zeta g g over the pairs of them, and type 3 has a third g, for the
distance between the two. The compact types have the same forms, with other factors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hpctrain.atoms.chemistry import VOIGT
from hpctrain.atoms.hdnnp.compact import COMPACT_NARROW, COMPACT_RADIAL, CompactFunction
from hpctrain.atoms.hdnnp.cutoffs import faded
from hpctrain.atoms.hdnnp.description import (
    NARROW,
    RADIAL,
    AnyFunction,
    Description,
    SymmetryFunction,
)
from hpctrain.atoms.hdnnp.neighbours import Pairs, Structure, find_pairs

_TRIPLETS_AT_ONCE = 1 << 14  # so that the work stays in the processor's cache

_Columns = dict[int, AnyFunction]
_RadialFactors = Callable[[AnyFunction], tuple[np.ndarray, np.ndarray]]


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

    @classmethod
    def empty(cls, atoms: int, functions: int, blocks: int) -> "Descriptors":
        shapes = (atoms, functions), (atoms, 6, functions), (blocks, 3, functions)
        return cls._make([*map(np.empty, shapes), *np.empty((2, blocks), np.int64)])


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
            is_seen = (centres == element) & (pairs.distances < cutoff)
            if neighbours:
                is_seen &= (others == neighbours[0]) | (others == neighbours[-1])
            functions = list(columns.values())
            for some in _by_centres(np.flatnonzero(is_seen), pairs.centre):
                near, elements = pairs.picked(some), others[some]
                radial = self._radial_factors(
                    functions, near.distances, None if neighbours else elements
                )
                if kind == RADIAL or kind in COMPACT_RADIAL:
                    terms, slopes = _radial(near, map(radial, functions))
                else:
                    kinds = elements if len(set(neighbours)) == 2 else None
                    is_narrow = kind == NARROW or kind in COMPACT_NARROW
                    angles = _Angles(near, kinds, cutoff if is_narrow else None)
                    terms, slopes = self._angular(angles, radial, functions)
                starts = np.flatnonzero(np.diff(near.centre, prepend=-1))
                values[near.centre[starts, None], list(columns)] = np.add.reduceat(terms, starts)
                by_pair[some[:, None], :, list(columns)] = slopes.swapaxes(1, 2)
        atoms = len(numbers)
        return Descriptors(
            values, _by_strain(pairs, by_pair, atoms), *_by_atoms(pairs, by_pair, atoms)
        )

    def _angular(
        self, angles: "_Angles", radial: _RadialFactors, functions: list[AnyFunction]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's term in its centre's angular functions, and the slopes."""
        across = self._radial_factors(functions, angles.across) if angles.is_narrow else None
        by_shape = {_angular_shape(one): one for one in functions}
        of_angle = {shape: _angle_factor(angles.cosine, one) for shape, one in by_shape.items()}
        alike = defaultdict(list)
        for column, one in enumerate(functions):
            alike[_radial_shape(one)].append(column)
        sums = np.empty((angles.pairs, 4, len(functions)))
        for columns in alike.values():
            one = functions[columns[0]]
            factors = np.stack([of_angle[_angular_shape(functions[n])] for n in columns], -1)
            sums[..., columns] = angles.summed(
                radial(one), across(one) if across else None, factors
            )
        return sums[:, 0], sums[:, 1:]

    def _radial_factors(
        self, group: list[AnyFunction], r: np.ndarray, weights: np.ndarray | None = None
    ) -> _RadialFactors:
        """Return what gives g and its slope at these distances, for any function of a group."""
        fade = cache(lambda: faded(*self._fading, group[0].cutoff, r))

        def factor(one: AnyFunction) -> tuple[np.ndarray, np.ndarray]:
            if isinstance(one, SymmetryFunction):
                return _gaussian(r, one.eta, one.shift, *fade())
            g, slope = one.of_distance(r)
            return (g, slope) if weights is None else (g * weights, slope * weights)

        return factor


class _Angles:
    """The angles between every two pairs that share a centre. Vectors are [3, angles].

    If `kinds` is given, only two neighbours of different elements make an angle.
    """

    def __init__(self, pairs: Pairs, kinds: np.ndarray | None, within: float | None) -> None:
        count = self.pairs = len(pairs.centre)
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
            (entries.swapaxes(1, 2).ravel(), self._rows, starts), (4 * self.pairs, 2 * len(g))
        )
        functions = factors.shape[-1]
        return (matrix @ factors.reshape(-1, functions)).reshape(self.pairs, 4, functions)


def _radial(
    pairs: Pairs, factors: Iterable[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's term in its centre's radial functions, and the slopes by its vector."""
    g, slope = (np.stack(values, 1) for values in zip(*factors, strict=True))
    return g, (pairs.vectors / pairs.distances[:, None])[:, :, None] * slope[:, None]


def _radial_shape(one: AnyFunction) -> tuple[object, ...]:
    """Return what the functions of a group have in common if their radial factor is the same."""
    return (one.subtype, one.start) if isinstance(one, CompactFunction) else (one.eta, one.shift)


def _angular_shape(one: AnyFunction) -> tuple[object, ...]:
    return (one.subtype, one.angles) if isinstance(one, CompactFunction) else (one.sign, one.zeta)


def _gaussian(
    r: np.ndarray, eta: float, shift: float, fade: np.ndarray, fade_slope: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return g(r), the Gaussian times the cutoff function, and its slope."""
    offset = r - shift
    bell = np.exp(-eta * offset * offset)
    return bell * fade, bell * (fade_slope - 2 * eta * offset * fade)


def _angle_factor(cosine: np.ndarray, one: AnyFunction) -> np.ndarray:
    """Return a function's angular factor, stacked on its slope by the cosine."""
    if isinstance(one, CompactFunction):
        return one.of_cosine(cosine)
    sign, zeta = one.sign, one.zeta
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
