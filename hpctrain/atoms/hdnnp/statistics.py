"""The statistics that a potential needs of its training data. They add up with `+`."""

from dataclasses import dataclass

import numpy as np

from hpctrain.base.moments import Moments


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
        functions: The statistics of each element's symmetry functions.
        energies: A row for each structure, with its share of each element and then its energy per
            atom, or any rows with the same least squares.
        forces: The statistics of all force components.
    """

    structures: int
    functions: list[ColumnStatistics]
    energies: np.ndarray
    forces: ColumnStatistics

    def __add__(self, other: "DataStatistics") -> "DataStatistics":
        return DataStatistics(
            self.structures + other.structures,
            [ours + theirs for ours, theirs in zip(self.functions, other.functions, strict=True)],
            np.linalg.qr(np.vstack([self.energies, other.energies])).R,
            self.forces + other.forces,
        )

    def fitted_energies(self) -> tuple[np.ndarray, float]:
        """Fit an energy to each element, and return those with the remaining error per atom.

        Where several fits are equally good, the one with the smallest norm is taken.
        """
        shares, energies = self.energies[:, :-1], self.energies[:, -1]
        fitted = np.linalg.lstsq(shares, energies, rcond=1e-8)[0]
        return fitted, float(
            np.linalg.norm(shares @ fitted - energies) / max(self.structures, 1) ** 0.5
        )
