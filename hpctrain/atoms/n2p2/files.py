"""The names of a potential's files, which n2p2 and RuNNer share."""

import os
from pathlib import Path

from hpctrain.runs.folder import RunFolder

INPUT_NN, SCALING = "input.nn", "scaling.data"
NORMALISATION = ("mean_energy", "conv_energy", "conv_length")  # keys of input.nn


def weights_name(element: int) -> str:
    return f"weights.{element:03d}.data"


def holds_potential(folder: object) -> bool:
    """Return whether this is the path of a folder with such files, and not of a run."""
    if not isinstance(folder, str | os.PathLike):
        return False
    run = RunFolder(os.fspath(folder))
    theirs = (Path(folder, name) for name in (INPUT_NN, SCALING))
    is_run = any(map(os.path.exists, (run.model, run.identity)))
    return not is_run and any(map(os.path.exists, theirs))
