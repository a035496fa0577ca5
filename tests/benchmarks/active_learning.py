"""Going on from half of the silicon structures to all, beside a fresh run on all of them."""

import shutil
from pathlib import Path

import ase.io
import numpy as np

from tests.atoms.structures import silicon
from tests.benchmarks.atoms import IN_MEV_AND_EV_PER_ANGSTROM, KEYS
from tests.benchmarks.measure import Ratio, seconds
from tests.support import hpctrain
from tests.training import flags, metrics

EPOCHS = 8  # as in the section atoms
EPOCHS_ON_HALF = 6


def fit(out, **settings):
    """The seconds of the command, and each epoch's seconds and test errors."""
    shutil.rmtree(out, ignore_errors=True)
    usual = {"model": "hdnnp", "model_args": f"input_nn={silicon()}", "optimizer_file": silicon()}
    words = flags(**usual, valid=out.parent / "test", report=False, out=out, **settings)
    took, epochs = seconds(lambda: hpctrain("fit", *words, ranks=2, timeout=900)), metrics(out)
    errors = np.array([[one[key] for key in KEYS] for one in epochs]) * IN_MEV_AND_EV_PER_ANGSTROM
    print(f"  {out.name}:", *(f"{energy:.2f}/{forces:.3f}" for energy, forces in errors))
    return took, errors


def run(folder: Path) -> list[Ratio]:
    ase.io.write(folder / "half.xyz", ase.io.read(silicon("train.xyz"), "::2"))
    sources = {
        "half": folder / "half.xyz",
        "all": silicon("train.xyz"),
        "test": silicon("test.xyz"),
    }
    for name, source in sources.items():
        hpctrain("pack", source, "--out", folder / name, "--units", "atomic")
    fit(first := folder / "first", train=folder / "half", epochs=EPOCHS_ON_HALF)
    fresh_seconds, fresh = fit(folder / "fresh", train=folder / "all", epochs=EPOCHS)
    going_on = {"train": folder / "all", "init_from": first}
    took, curve = fit(folder / "going_on", epochs=EPOCHS, **going_on)

    reached = np.flatnonzero((curve <= fresh[-1]).all(1))
    needed = int(reached[0]) + 1 if len(reached) else EPOCHS
    if needed < EPOCHS:
        took, _ = fit(folder / "going_on", epochs=needed, **going_on)
    how = f"{needed} epochs" if len(reached) else f"not reached in {EPOCHS} epochs"
    return [
        Ratio(f"Time to a fresh run's errors ({how})", [took], [fresh_seconds], "s", at_most=0.5),
        Ratio("Forces after one epoch", [curve[0, 1]], [fresh[0, 1]], "eV/angstrom"),
        Ratio(f"Forces after {EPOCHS} epochs", [curve[-1, 1]], [fresh[-1, 1]], "eV/angstrom"),
    ]
