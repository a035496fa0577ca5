"""How a count is divided: evenly, and by the two rules of MOOSE's libtorch trainer."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from hpctrain.base.errors import InputError

T = TypeVar("T")


def share(total: int, part: int, parts: int) -> range:
    """Return one of `parts` contiguous pieces of `range(total)`. The first take the remainder."""
    size, extra = divmod(total, parts)
    start = part * size + min(part, extra)
    return range(start, start + size + (part < extra))


def ceil_div(numerator: int, denominator: int) -> int:
    """Return the quotient, rounded up."""
    return -(-numerator // denominator)


def in_lists(items: Iterable[T], most: int) -> Iterator[list[T]]:
    """Yield the items in lists of at most `most`."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, most)), [])


def edges_of(sizes: np.ndarray) -> np.ndarray:
    """Lay pieces of these sizes end to end. Return where each starts, and where the last ends."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=edges[1:])
    return edges


def compute_batch_size(num_samples: int, num_batches: int) -> int:
    """Return the batch size that MOOSE picks to get about `num_batches` batches."""
    if num_batches < 1:
        raise InputError(f"num_batches must be at least 1, not {num_batches}.")
    size, left_over = divmod(num_samples, num_batches)
    if size <= 1:
        return 1
    smaller = size - 1
    # MOOSE compares two fractions; cross-multiplied, the comparison is exact.
    smaller_fills_better = (num_samples % smaller) * size > left_over * smaller
    return smaller if left_over and smaller_fills_better else size


def compute_local_batch_size(batch_size: int, num_ranks: int) -> int:
    """Return the most rows that one rank gets of a batch. As in MOOSE, each must get a row."""
    if not 1 <= num_ranks <= batch_size:
        raise InputError(
            f"num_ranks must be between 1 and batch_size ({batch_size}), not {num_ranks}."
        )
    return ceil_div(batch_size, num_ranks)
