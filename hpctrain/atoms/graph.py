"""The neighbour lists of a batch of structures, for models of the user's."""

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.extras import require_extra


def neighbour_graph(
    positions: Tensor, cell: Tensor, pbc: Tensor, lengths: Tensor, cutoff: float | Tensor
) -> dict[str, Tensor]:
    """Return all pairs of atoms within a cutoff, for structures whose atoms lie end to end.

    The search runs on the CPU, and the result lies where `positions` does. Its names are those of
    MACE and PyTorch Geometric:

    - `edge_index`, [2, pairs]: the two atoms of each pair, which comes in both directions.
    - `unit_shifts` and `shifts`, [pairs, 3]: what leads to the second atom's periodic image, in
      cell vectors and as a vector.
    - `vectors`, [pairs, 3]: from the first atom to that image. They have gradients by the
      positions and the cell.
    - `batch` and `ptr`: each atom's structure, and where each structure starts and the last ends.
    - `positions`, `cell` and `pbc`, as they were given.
    """
    vesin = require_extra("vesin", "atoms", "neighbour_graph")
    search = vesin.NeighborList(cutoff=float(cutoff), full_list=True)
    places, boxes, periodic, counts = (v.numpy(force=True) for v in (positions, cell, pbc, lengths))
    starts = np.append(0, counts.cumsum())
    shapes = [array.shape for array in (places, boxes, periodic)]
    if shapes != [(starts[-1], 3), (len(counts), 3, 3), (len(counts), 3)]:
        raise InputError(
            "neighbour_graph takes positions [atoms, 3], cell [structures, 3, 3] and pbc "
            f"[structures, 3], for {starts[-1]} atoms in {len(counts)} structures, not {shapes}."
        )
    if not (np.isfinite(places).all() and np.isfinite(boxes).all()):
        raise InputError("A structure's positions or cell hold NaN or infinity.")
    found = [np.empty((0, 5), np.int64)]
    for start, stop, box, axes in zip(starts, starts[1:], boxes, periodic != 0, strict=False):
        pairs, cells = search.compute(places[start:stop], _completed(box, axes), axes, "PS")
        found.append(np.column_stack([pairs.astype(np.int64) + start, cells]))
    table = torch.from_numpy(np.concatenate(found)).to(positions.device)
    (first, second), unit_shifts = table[:, :2].T, table[:, 2:].to(positions.dtype)
    batch = torch.from_numpy(np.arange(len(counts)).repeat(counts)).to(positions.device)
    shifts = torch.einsum("pi,pij->pj", unit_shifts, cell[batch[first]])
    return {
        "edge_index": torch.stack([first, second]),
        "unit_shifts": unit_shifts,
        "shifts": shifts,
        "vectors": positions[second] - positions[first] + shifts,
        "batch": batch,
        "ptr": torch.from_numpy(starts).to(positions.device),
        "positions": positions,
        "cell": cell,
        "pbc": pbc,
    }


def _completed(cell: np.ndarray, periodic: np.ndarray) -> np.ndarray:
    """Return the cell with unit normals along its open axes, where files often have zeros."""
    lattice, cell = cell[periodic], cell.astype(np.float64)
    if len(lattice) and np.linalg.matrix_rank(lattice) < len(lattice):
        raise InputError(
            "A structure is periodic, and its cell is flat or zero. Check cell and pbc."
        )
    cell[~periodic] = np.linalg.svd(cell * periodic[:, None]).Vh[len(lattice) :]
    return cell
