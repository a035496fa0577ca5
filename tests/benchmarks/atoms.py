"""hdnnp beside n2p2 2.3.0 from the same files, on the same splits and the same two cores.

n2p2 comes from conda-forge, into runs/n2p2, unless N2P2 names an environment that has it.
"""

import os
import re
import shutil
from pathlib import Path

import ase.io
import numpy as np

from tests.atoms.structures import BOHR, HARTREE, carbon, oracle, silicon
from tests.benchmarks.measure import Ratio, interleave, seconds
from tests.support import ROOT, finish, hpctrain, start
from tests.training import flags, metrics

N2P2 = Path(os.environ.get("N2P2", ROOT / "runs" / "n2p2"))
KEYS = ("valid_rmse/energy", "valid_rmse/forces")
IN_MEV_AND_EV_PER_ANGSTROM = np.array([1000 * HARTREE, HARTREE / BOHR])
AUTHORS = (6.93, 0.170)


def n2p2(folder, *words, ranks=None):
    launcher = [N2P2 / "bin/mpirun", "-n", ranks] if ranks else []
    env = {"OMP_NUM_THREADS": "1", "OMPI_MCA_btl": "self,sm"}
    return finish(
        start(*launcher, N2P2 / "bin" / words[0], *words[1:], cwd=folder, env=env), 0, 900
    )


def n2p2_folder(folder, data, input_nn, **keys):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "input.data").write_text(data)
    kept = [
        line for line in input_nn.read_text().splitlines() if line.partition(" ")[0] not in keys
    ]
    (folder / "input.nn").write_text("\n".join(kept + [f"{k} {v}" for k, v in keys.items()]) + "\n")
    return folder


def as_input_data(path):
    lines = []
    for atoms in ase.io.read(path, ":"):
        lines += ["begin", *("lattice {} {} {}".format(*vector) for vector in atoms.cell / BOHR)]
        for place, force in zip(
            atoms.positions / BOHR, atoms.get_forces() * BOHR / HARTREE, strict=True
        ):
            lines.append("atom {} {} {} Si 0 0 {} {} {}".format(*place, *force))
        lines += [f"energy {atoms.get_potential_energy() / HARTREE}", "charge 0", "end"]
    return "\n".join(lines) + "\n"


def n2p2_on_silicon(folder):
    """Its seconds, and its test errors. It gets to keep its symmetry functions, as we do."""
    keys = {
        "epochs": 8,
        "memorize_symfunc_results": "",
        "write_trainpoints": 0,
        "write_trainforces": 0,
        "write_neuronstats": 0,
    }
    train = n2p2_folder(folder / "train", as_input_data(silicon("train.xyz")), silicon(), **keys)
    took = seconds(lambda: [n2p2(train, *w, ranks=2) for w in (["nnp-scaling", 10], ["nnp-train"])])
    test = n2p2_folder(folder / "test", as_input_data(silicon("test.xyz")), silicon())
    shutil.copy(train / "scaling.data", test)
    shutil.copy(train / "weights.014.000008.out", test / "weights.014.data")
    said = n2p2(test, "nnp-dataset", 0).stdout
    errors = [float(re.search(rf"^{name}\s+(\S+)", said, re.M)[1]) for name in ("ENERGY", "FORCES")]
    return took, np.array(errors)


def ours(folder, sources, input_nn, epochs, *options):
    """The seconds of pack and fit, and each epoch's test errors."""
    shutil.rmtree(run := folder / "run", ignore_errors=True)
    settings = {"model": "hdnnp", "model_args": f"input_nn={input_nn}", "optimizer_file": input_nn}
    settings |= {"train": folder / "0", "valid": folder / "1", "epochs": epochs, "out": run}

    def work():
        for number, source in enumerate(sources):
            hpctrain("pack", source, "--out", folder / str(number), *options)
        hpctrain("fit", *flags(**settings), ranks=2, timeout=900)

    return seconds(work), np.array([[epoch[key] for key in KEYS] for epoch in metrics(run)])


def on_silicon(folder):
    def fit(epochs):
        sources = silicon("train.xyz"), silicon("test.xyz")
        return ours(folder, sources, silicon(), epochs, "--units", "atomic")

    first_seconds, theirs = n2p2_on_silicon(folder)
    took, curve = fit(8)
    print(
        "  n2p2:",
        theirs * IN_MEV_AND_EV_PER_ANGSTROM,
        *curve * IN_MEV_AND_EV_PER_ANGSTROM,
        sep="\n  ",
    )
    needed = 1 + list((curve <= theirs).all(1)).index(True)
    race = {"ours": lambda: fit(needed)[0], "n2p2": lambda: n2p2_on_silicon(folder)[0]}
    times = interleave(race, repeats=1)
    errors = zip(
        ("energy", "forces"),
        curve[-1] * IN_MEV_AND_EV_PER_ANGSTROM,
        AUTHORS,
        ("meV/atom", "eV/angstrom"),
        strict=True,
    )
    return [
        *(
            Ratio(f"Silicon, {n}, against the authors'", [a], [b], unit, at_most=1)
            for n, a, b, unit in errors
        ),
        Ratio("Silicon, 8 epochs, against 6 minutes", [took], [360], "s", at_most=1),
        Ratio(
            f"Silicon, time to n2p2's errors ({needed} epochs)",
            [*times["ours"], fit(needed)[0]],
            [first_seconds, *times["n2p2"]],
            "s",
            at_most=1,
        ),
    ]


def on_carbon(folder):
    text, found = carbon("input.data").read_text(), []
    structures = [f"begin{rest}" for rest in text.split("begin")[1:]]
    for one in oracle()["learning_curve"]["runs"]:
        place = n2p2_folder(folder / "n2p2", text, carbon(), random_seed=one["random_seed"])
        n2p2(place, "nnp-scaling", 10)
        n2p2(place, "nnp-train")
        assert (place / "test.data").read_text().count("begin") == len(one["test_structures"])
        theirs = np.loadtxt(place / "learning-curve.out")[-1, [2, 10]]
        for name, is_test in (("train", False), ("test", True)):
            kept = (s for n, s in enumerate(structures) if (n in one["test_structures"]) == is_test)
            (folder / f"{name}.data").write_text("".join(kept))
        _, curve = ours(folder, (folder / "train.data", folder / "test.data"), carbon(), 10)
        found.append([*curve[-1], *theirs])
    energy, forces, their_energy, their_forces = (1000 * np.array(found).T).tolist()
    return [
        Ratio("Carbon chain, energy, five splits", energy, their_energy, "mHa/atom", at_most=1),
        Ratio("Carbon chain, forces, five splits", forces, their_forces, "mHa/bohr", at_most=0.5),
    ]


def run(folder: Path) -> list[Ratio]:
    if not N2P2.exists():
        words = "micromamba", "create", "-qy", "-p", N2P2, "-c", "conda-forge", "n2p2=2.3.0"
        finish(start(*words), timeout=900)
    return [*on_silicon(folder), *on_carbon(folder)]
