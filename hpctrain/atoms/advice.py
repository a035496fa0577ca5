"""The flags that `inspect` suggests for files of structures."""

from collections.abc import Set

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
    return flags, "These are structures. Your input.nn describes the potential."
