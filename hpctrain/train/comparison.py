"""Predictions beside true values, for the report."""

from collections import Counter, defaultdict
from typing import Any

import torch

from hpctrain.train.evaluation import compare
from hpctrain.train.job import Job

_MOST_ROWS = 100_000
_MOST_POINTS = 1500
_MOST_COLUMNS = 6


def sample_comparison(job: Job, target_names: tuple[str, ...]) -> dict[str, Any]:
    """`series` of points for a regression, or `confusion` counts. Collective, for rank 0."""
    loader = job.valid or job.train
    kept_share = _MOST_POINTS / max(1, min(loader.rows, _MOST_ROWS))
    generator = torch.Generator().manual_seed(job.group.rank)
    points: dict[str, list[list[float]]] = defaultdict(list)
    confusion: Counter[tuple[int, int]] = Counter()

    def add(name: str, predicted: torch.Tensor, true: torch.Tensor, known: torch.Tensor) -> None:
        if job.loss.kind in ("classes", "binary"):
            pairs, counts = torch.stack([true, predicted], -1)[known].unique(
                dim=0, return_counts=True
            )
            confusion.update(dict(zip(map(tuple, pairs.tolist()), counts.tolist(), strict=True)))
        elif true.ndim == 2 and 1 < true.shape[1] <= _MOST_COLUMNS:
            for column in range(true.shape[1]):
                add(f"{name}[{column}]", *(v[:, column] for v in (predicted, true, known)))
        else:
            known &= torch.rand(true.shape, generator=generator) < kept_share / true[0].numel()
            points[name] += torch.stack([true[known].real, predicted[known].real], 1).tolist()

    def work() -> None:
        with job.forward.evaluating():
            for part in loader.sample(_MOST_ROWS, job.forward.rows_at_once()):
                found = compare(job.network, job.loss, job.forward(part.inputs), part)
                for index, (predicted, true, weights) in enumerate(found[:_MOST_COLUMNS]):
                    name = (
                        target_names[index] if index < len(target_names) else f"target {index + 1}"
                    )
                    add(name, predicted, true, weights > 0)

    job.group.run_on_all(work)
    for theirs, their_counts in (job.group.gather((dict(points), confusion)) or [])[1:]:
        confusion.update(their_counts)
        for name, pairs in theirs.items():
            points[name] += pairs
    return {
        "data": "validation" if job.valid else "training",
        "series": [
            {"name": name, "true": [p[0] for p in pairs], "predicted": [p[1] for p in pairs]}
            for name, pairs in points.items()
        ],
        "confusion": [[*pair, count] for pair, count in sorted(confusion.items())],
    }
