"""Finds a term that the user's code gives as one number, but that is no mean over rows.

Such a number counts once for each row. If it is a mean over something else, such as the labelled
tokens, then the update depends on how ranks, `step_freq` and `slices` split the batch.
"""

import math
from itertools import pairwise

from torch import Tensor, nn

from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.nested import map_nested, tensors_in
from hpctrain.loaders.randomness import generator_states
from hpctrain.tasks.task import StepIndex, Task

ROWS = 8

_REFUSAL = """\
{what} is one number, but no mean over the rows: the parts of a batch do not add up to the whole. \
The update would depend on how ranks, step_freq and slices split the batch. {remedy} the loss of \
each element, or a mean together with the count of what it averages:
    def objective(model, batch):
        mean = cross_entropy(model(batch["x"]), batch["y"])
        return mean, (batch["y"] != -100).sum()
If each part is meant to be scored by itself, as in a contrastive loss, count its rows."""


def refusal(name: str, task: Task) -> str:
    """Return the message for a term that does not add up."""
    if task.maps_inputs_to_targets:
        return _REFUSAL.format(what="The loss", remedy="Set objective in its place, and return")
    return _REFUSAL.format(what=f"The objective's term {name}".rstrip(), remedy="Return")


def term_that_differs(
    task: Task, batch: MicroBatch, moment: StepIndex, rounding: float
) -> str | None:
    """Return the name of a trained term whose value for the batch is not that of its parts.

    The task must be in evaluation mode. Code that still draws random numbers, keeps a state or
    normalizes by the batch gives other values in any case, and is not judged.
    """
    tensors = tensors_in(batch.members())
    has_rows = all(one.shape[:1] == (batch.rows,) for one in tensors)
    if batch.rows < 2 or not has_rows or not _holds_only_tensors(batch) or _mixes_rows(task):
        return None

    def means(start: int, stop: int) -> dict[str, float]:
        part = batch.map(lambda one: map_nested(lambda v: v[start:stop].clone(), one), stop - start)
        return {
            name: term.total.item() / part.rows
            for name, term in task.run(part, moment).terms.items()
            if term.from_mean and task.weighting.factor(name)
        }

    undrawn = generator_states()
    whole = means(0, batch.rows)
    if not whole or generator_states() != undrawn:
        return None
    count = max(2, batch.rows // 2)
    edges = [batch.rows * number // count for number in range(count + 1)]
    parts = [(means(*ends), ends[1] - ends[0]) for ends in pairwise(edges)]
    if means(0, batch.rows) != whole:
        return None
    # Kernels round differently for other batch sizes, and accelerators may multiply with 10 bits.
    relative = max(4 * rounding, 1e-4 if task.forward.device.type == "cpu" else 5e-3)
    # The root of a small loss has the rounding errors of the targets.
    floats = [one for one in tensors_in(list(batch.targets)) if one.is_floating_point()]
    largest = max([1.0, *(one.nan_to_num(0, 0, 0).abs().max().item() for one in floats)])
    for name, value in whole.items():
        joined = sum(part[name] * rows for part, rows in parts) / batch.rows
        if math.isnan(joined) and math.isfinite(value):  # as a mean over a part without labels is
            return name
        size = max(abs(part[name]) for part, _ in parts)
        noise = relative * size + 16 * rounding * largest * math.sqrt(size)
        if abs(joined - value) > noise + (16 * rounding * largest) ** 2:
            return name
    return None


def _holds_only_tensors(batch: MicroBatch) -> bool:
    return all(
        isinstance(one, Tensor)
        for member in batch.members()
        for one in (member.values() if isinstance(member, dict) else [member])
    )


def _mixes_rows(task: Task) -> bool:
    """Whether a layer normalizes by the batch even in evaluation mode."""
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    return any(isinstance(m, kinds) and m.running_mean is None for m in task.modules.modules())
