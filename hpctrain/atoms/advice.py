"""The flags that `inspect` suggests for files of structures, and one that `fit` misses."""

from collections.abc import Iterable, Set
from pathlib import Path

from hpctrain.atoms.packing.conventions import WEIGHTS
from hpctrain.base.errors import listing
from hpctrain.base.log import logger
from hpctrain.data.reader.holdings import holds_any

_STRUCTURE_FIELDS = {"numbers", "numbers_lengths", "positions", "cell", "pbc"}


def advice_for_structures(fields: Set[str]) -> tuple[dict[str, list[str]], str] | None:
    """Return flags and a note if these are the fields that `pack` writes for structures."""
    if not fields >= _STRUCTURE_FIELDS:
        return None
    if "energy" not in fields:
        return {}, (
            "These are structures, but no field is called energy, so they do not say what to "
            "learn. Pack them again, and name the energy and the forces in --targets."
        )
    flags = {
        "model": ["hdnnp"],
        "model_args": ["input_nn=input.nn"],
        "optimizer_file": ["input.nn"],
    }
    if "forces" not in fields:
        flags["targets"] = ["energy"]
    if "weight" in fields:
        flags["weights"] = ["weight"]
    return flags, "These are structures. Your input.nn describes the potential."


def warn_of_unused_weights(shards: Iterable[str]) -> None:
    """Warn if a set has weights, for a run that names none. One shard speaks for its folder."""
    paths = {Path(path).parent: path for path in shards}.values()
    if held := [name for name in WEIGHTS if any(holds_any(path, [name]) for path in paths)]:
        logger.warning(
            f"The structures have {listing(held)}, and this run weighs them all alike. To apply "
            "that, give --weights one field, or one for each target."
        )
