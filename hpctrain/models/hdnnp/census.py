"""What a potential must know of its training data. The parts of the data add up with `+`."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spread:
    """Of each column of some rows."""

    count: int
    lowest: np.ndarray
    highest: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # around the mean

    @classmethod
    def of(cls, rows: np.ndarray) -> "Spread":
        mean = rows.sum(0) / max(len(rows), 1)
        ends = rows.min(0, initial=np.inf), rows.max(0, initial=-np.inf)
        return cls(len(rows), *ends, mean, np.square(rows - mean).sum(0))

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / max(self.count - 1, 1))

    def __add__(self, other: "Spread") -> "Spread":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / max(count, 1)
        return Spread(
            count,
            np.minimum(self.lowest, other.lowest),
            np.maximum(self.highest, other.highest),
            self.mean + share * gap,
            self.squares + other.squares + self.count * share * gap * gap,
        )


@dataclass(frozen=True)
class Census:
    """Of some structures.

    Attributes:
        functions: For each element.
        energies: A row for each structure, with its share of each element and then its energy per
            atom, or any rows with the same least squares.
        forces: Of their components.
    """

    structures: int
    functions: list[Spread]
    energies: np.ndarray
    forces: Spread

    def __add__(self, other: "Census") -> "Census":
        return Census(
            self.structures + other.structures,
            [ours + theirs for ours, theirs in zip(self.functions, other.functions, strict=True)],
            np.linalg.qr(np.vstack([self.energies, other.energies])).R,
            self.forces + other.forces,
        )

    def fitted_energies(self) -> tuple[np.ndarray, float]:
        """The smallest energies of the elements that fit best, and the error per atom."""
        shares, energies = self.energies[:, :-1], self.energies[:, -1]
        fitted = np.linalg.lstsq(shares, energies, rcond=1e-8)[0]
        return fitted, float(
            np.linalg.norm(shares @ fitted - energies) / max(self.structures, 1) ** 0.5
        )
