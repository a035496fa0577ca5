"""What a sweep is, once its file has been read."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

# Each metric that can rank trials, and whether more of it is better.
METRICS = {
    "valid_rmse": False,
    "valid_mae": False,
    "valid_r2": True,
    "valid_accuracy": True,
    "valid_loss": False,
    "train_loss": False,
    "train_seconds": False,
    "rows_per_second": True,
}


@dataclass(frozen=True)
class Sweep:
    """Plain values only, so that it can be stored as it is.

    Attributes:
        directory: Where relative paths start.
        source: The file's content.
        settings: What all trials share, as it was written.
        identity: The part of that which shapes results.
        optimizer_files: The lines that each named file had.
        keys: The swept settings, in the file's order.
        grid: The values of those that were given as lists.
        drawn: The samples of the others, in lists of equal length.
    """

    out: Path
    directory: str
    source: dict[str, Any]
    settings: dict[str, Any]
    identity: dict[str, Any]
    optimizer_files: dict[str, list[str]]
    keys: list[str]
    grid: dict[str, list[Any]]
    drawn: dict[str, list[Any]]
    metric: str | None
    slurm: dict[str, Any]

    @cached_property
    def count(self) -> int:
        samples = max(map(len, self.drawn.values()), default=1)
        return samples * math.prod(map(len, self.grid.values()))

    def values(self, number: int) -> dict[str, Any]:
        """The last list turns fastest and the samples slowest, so more samples only add trials."""
        found = {}
        for key, values in reversed(self.grid.items()):
            number, place = divmod(number, len(values))
            found[key] = values[place]
        return {key: found[key] if key in found else self.drawn[key][number] for key in self.keys}

    def identity_of(self, number: int) -> dict[str, Any]:
        """All that shapes this trial's result."""
        found = dict(self.identity)
        for key, value in self.values(number).items():
            is_merged = isinstance(value, dict) and isinstance(found.get(key), dict)
            found[key] = found[key] | value if is_merged else value
        if lines := self.optimizer_files.get(str(found.get("optimizer_file"))):
            found["optimizer_file"] = lines
        return found


def changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """How two identities differ, in words."""
    if old == new:
        return []
    texts = {key: (_written(old, key), _written(new, key)) for key in old | new}
    return [f"{key} was {was} and is now {now}" for key, (was, now) in texts.items() if was != now]


def _written(identity: dict[str, Any], key: str) -> str:
    return json.dumps(identity[key], sort_keys=True) if key in identity else "unset"
