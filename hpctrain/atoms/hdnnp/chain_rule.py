"""Turns the energy's gradient by the symmetry functions into its gradient by the positions.

That is a fixed linear map. Autograd would go through all its blocks for each row of a Kalman
filter's Jacobian, where a force needs only those of its own atom.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


def by_positions(by_functions: Tensor, slopes: Tensor, centre: Tensor, moved: Tensor) -> Tensor:
    """Map gradients of [atoms, functions] to [atoms, 3], through the blocks of `Descriptors`."""
    return _ToPositions.apply(by_functions, slopes, centre, moved)


class _ThroughBlocks(Function):
    """A map that is linear in its first argument, so its backward pass saves only the others."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])


class _ToPositions(_ThroughBlocks):
    generate_vmap_rule = True

    @staticmethod
    def forward(by_functions: Tensor, slopes: Tensor, centre: Tensor, moved: Tensor) -> Tensor:
        parts = (slopes * by_functions.index_select(0, centre)[:, None]).sum(2)
        return parts.new_zeros(len(by_functions), 3).index_add_(0, moved, parts)

    @staticmethod
    def backward(ctx: Any, moves: Tensor) -> tuple[Tensor | None, ...]:
        return _ToFunctions.apply(moves, *ctx.saved_tensors), None, None, None


class _ToFunctions(_ThroughBlocks):
    """The transpose of `_ToPositions`, and so its backward pass."""

    @staticmethod
    def forward(moves: Tensor, slopes: Tensor, centre: Tensor, moved: Tensor) -> Tensor:
        parts = (slopes * moves.index_select(0, moved)[:, :, None]).sum(1)
        return parts.new_zeros(len(moves), slopes.shape[2]).index_add_(0, centre, parts)

    @staticmethod
    def backward(ctx: Any, by_functions: Tensor) -> tuple[Tensor | None, ...]:
        return _ToPositions.apply(by_functions, *ctx.saved_tensors), None, None, None

    @staticmethod
    def vmap(
        info: object,
        axes: tuple[int, ...],
        moves: Tensor,
        slopes: Tensor,
        centre: Tensor,
        moved: Tensor,
    ) -> tuple[Tensor, int]:
        """Apply the map to a batch of moves, and visit only the blocks of nonzero moves."""
        moves = moves.movedim(axes[0], 0)
        (rows, atoms, _), device = moves.shape, moves.device
        row, atom, axis = moves.nonzero().T.contiguous()
        first = torch.searchsorted(moved, atom)
        counts = torch.searchsorted(moved, atom, right=True) - first
        move = torch.repeat_interleave(counts)
        block = torch.arange(len(move), device=device) + (first - counts.cumsum(0) + counts)[move]
        parts = slopes.flatten(0, 1).index_select(0, 3 * block + axis[move])
        parts = parts * moves[row, atom, axis][move, None]
        sums = parts.new_zeros(rows * atoms, slopes.shape[2])
        sums.index_add_(0, row[move] * atoms + centre[block], parts)
        return sums.view(rows, atoms, -1), 0
