"""What hdnnp's stress costs, and NPT in ASE beside LAMMPS's `pair_style hdnnp`, on one core.

Both move 216 atoms with the silicon authors' potential, and are measured in processor time.
LAMMPS is the one that `make test` installs, unless LAMMPS names another.
"""

import os
import re
import time
from pathlib import Path

import ase.io
import numpy as np
import torch
from ase import units
from ase.build import bulk
from ase.md.nose_hoover_chain import IsotropicMTKNPT

from hpctrain.ase import Calculator
from tests.atoms.structures import BOHR, HARTREE, silicon
from tests.benchmarks.measure import Ratio, interleave
from tests.support import ROOT, finish, hpctrain, start
from tests.training import flags

LAMMPS = os.environ.get("LAMMPS", ROOT / ".venv-lammps/bin/lmp")
STEPS, KELVIN = 30, 300


def crystal():
    atoms, draw = bulk("Si", cubic=True).repeat(3), np.random.default_rng(0)
    atoms.rattle(0.05, rng=draw)
    atoms.wrap()
    spread = np.sqrt(atoms.get_masses() * units.kB * KELVIN)[:, None]
    atoms.set_momenta(spread * draw.normal(size=(len(atoms), 3)))
    return atoms


def milliseconds(work, count=1):
    began = time.process_time()
    work()
    return 1000 * (time.process_time() - began) / count


def asking(calculator, *names):
    atoms = crystal()

    def work():
        for seed in range(5):
            atoms.rattle(0.001, seed=seed)
            for name in names:
                calculator.get_property(name, atoms)

    return milliseconds(work, 5)


def step_in_ase(calculator):
    atoms = crystal()
    atoms.calc = calculator
    dynamics = IsotropicMTKNPT(
        atoms, units.fs, KELVIN, pressure_au=0, tdamp=100 * units.fs, pdamp=1000 * units.fs
    )
    dynamics.run(1)
    return milliseconds(lambda: dynamics.run(STEPS), STEPS)


def step_in_lammps(folder):
    ase.io.write(folder / "atoms.lmp", crystal(), format="lammps-data", masses=True)
    lines = [
        "units metal",
        "read_data atoms.lmp",
        f"pair_style hdnnp 5.51 dir {silicon().parent} showew no maxew 1000000 "
        f"cflength {1 / BOHR} cfenergy {1 / HARTREE}",
        "pair_coeff * * Si",
        f"velocity all create {KELVIN} 1",
        f"fix 1 all npt temp {KELVIN} {KELVIN} 0.1 iso 0 0 1",
        "timestep 0.001",
        f"run {STEPS}",
    ]
    (folder / "in.lmp").write_text("\n".join(lines) + "\n")
    said = finish(start(LAMMPS, "-in", "in.lmp", cwd=folder, env={"OMP_NUM_THREADS": "1"})).stdout
    loop = float(re.search(r"Loop time of (\S+)", said)[1])
    return 1000 * loop * float(re.search(r"(\S+)% CPU use", said)[1]) / 100 / STEPS


def run(folder: Path) -> list[Ratio]:
    hpctrain("pack", silicon("test.xyz"), "--units", "atomic", "--out", folder / "shards")
    settings = {"train": folder / "shards", "init_from": silicon().parent, "out": folder / "run"}
    hpctrain("fit", *flags(**settings, epochs=0, report=False))
    # One that has been asked for a stress goes on computing it, so the forces get their own.
    for_forces, calculator = (Calculator(folder / "run") for _ in range(2))
    contenders = {
        "forces": lambda: asking(for_forces, "forces"),
        "both": lambda: asking(calculator, "forces", "stress"),
        "ase": lambda: step_in_ase(calculator),
        "lammps": lambda: step_in_lammps(folder),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        took = interleave(contenders, warm_up=True)
    finally:
        torch.set_num_threads(threads)
    return [
        Ratio(
            "Forces with stress, against forces", took["both"], took["forces"], "ms", at_most=1.5
        ),
        Ratio("A step of NPT in ASE, against LAMMPS", took["ase"], took["lammps"], "ms", at_most=5),
    ]
