"""The statistics that a potential needs of its training data. They add up with `+`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hpctrain.atoms.chemistry import VOIGT
from hpctrain.base.moments import Moments
from hpctrain.loaders.named_batch import weights_of
from hpctrain.loaders.weights import require_not_negative, spread


@dataclass(frozen=True)
class ColumnStatistics:
    """The mean, deviation and range of each column of a table."""

    moments: Moments
    lowest: np.ndarray
    highest: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "ColumnStatistics":
        return cls(Moments.of(rows), rows.min(0, initial=np.inf), rows.max(0, initial=-np.inf))

    @property
    def count(self) -> int:
        return int(self.moments.weight.max())

    @property
    def mean(self) -> np.ndarray:
        return self.moments.mean

    @property
    def deviation(self) -> np.ndarray:
        """The standard deviation of each column, which is zero for a constant one."""
        return self.moments.deviation() * (self.moments.squares > 0)

    def __add__(self, other: "ColumnStatistics") -> "ColumnStatistics":
        return ColumnStatistics(
            self.moments + other.moments,
            np.minimum(self.lowest, other.lowest),
            np.maximum(self.highest, other.highest),
        )


@dataclass(frozen=True)
class DataStatistics:
    """The statistics of a set of structures.

    Attributes:
        weight: The sum of the weights of the energies.
        functions: The statistics of each element's symmetry functions.
        energies: A row for each structure, with its share of each element and then its energy per
            atom, times the root of its weight. Or any rows with the same least squares.
        forces: The statistics of all force components.
        stress: Likewise, for the structures whose cell has a volume.
    """

    structures: int
    weight: float
    functions: list[ColumnStatistics]
    energies: np.ndarray
    forces: ColumnStatistics
    stress: ColumnStatistics

    @classmethod
    def of(
        cls,
        batch: Mapping[str, Tensor],
        functions: np.ndarray,
        widths: Mapping[int, int],
        atom_energies: np.ndarray,
    ) -> "DataStatistics":
        """Measure a batch, without the structures that have no target of any weight.

        `functions` has a row for each atom, and `widths` says how many each element has.
        """
        numbers, lengths = batch["numbers"].numpy(), batch["numbers:lengths"].numpy()
        owners = np.arange(len(lengths)).repeat(lengths)
        energies, weights = (one.reshape(-1) for one in _known(batch, "energy", (len(lengths), 1)))
        forces, of_forces = _known(batch, "forces", (len(numbers), 3))
        stress, of_stress = (
            one[:, VOIGT] if one.shape[1] == 9 else one
            for one in _known(batch, "stress", (len(lengths), 6))
        )
        of_stress *= np.linalg.det(batch["cell"].numpy())[:, None] != 0
        counts = weights + of_stress.sum(1) + np.bincount(owners, of_forces.sum(1)) > 0
        shares = np.stack([np.bincount(owners, numbers == n) / lengths for n in widths], 1)
        table = np.column_stack([shares, energies / lengths - shares @ atom_energies])
        return cls(
            int(counts.sum()),
            float(weights.sum()),
            [
                ColumnStatistics.of(functions[(numbers == n) & counts[owners], :width])
                for n, width in widths.items()
            ],
            table * np.sqrt(weights)[:, None],
            ColumnStatistics.of(forces[of_forces > 0, None]),
            ColumnStatistics.of(stress[of_stress > 0, None]),
        )

    def __add__(self, other: "DataStatistics") -> "DataStatistics":
        return DataStatistics(
            self.structures + other.structures,
            self.weight + other.weight,
            [ours + theirs for ours, theirs in zip(self.functions, other.functions, strict=True)],
            np.linalg.qr(np.vstack([self.energies, other.energies])).R,
            self.forces + other.forces,
            self.stress + other.stress,
        )

    def fitted_energies(self) -> tuple[np.ndarray, float]:
        """Fit an energy to each element, and return those with the remaining error per atom.

        Where several fits are equally good, the one with the smallest norm is taken.
        """
        shares, energies = self.energies[:, :-1], self.energies[:, -1]
        fitted = np.linalg.lstsq(shares, energies, rcond=1e-8)[0]
        return fitted, float(np.linalg.norm(shares @ fitted - energies) / (self.weight or 1) ** 0.5)


def _known(
    batch: Mapping[str, Tensor], target: str, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a target's values and weights, which are both 0 where it is missing."""
    if target not in batch:
        return np.zeros(shape), np.zeros(shape)
    values = batch[target].numpy()
    weights = np.isfinite(values).astype(float)
    if (given := weights_of(batch, target)) is not None:
        require_not_negative(given)
        weights *= spread(given, values.shape).numpy()
    return np.where(weights > 0, values, 0).reshape(shape[0], -1), weights.reshape(shape[0], -1)
