"""Twelve toxicity assays at once, with missing labels, stopped when ROC-AUC no longer rises.

python tox21.py TABLE.csv
mpirun -n 4 python tox21.py TABLE.csv

The table has a header, and then a name, some descriptors and the 12 labels of each compound. An
empty cell is a missing label. MoleculeNet has the labels, and RDKit computes descriptors.
"""

import sys

import numpy as np

from hpctrain import DistributedTrainer

ASSAYS = 12


def main(path: str) -> None:
    table = np.genfromtxt(path, delimiter=",", skip_header=1)[:, 1:]
    table = np.random.default_rng(0).permutation(table)
    test, rest = table[:1000], table[1000:]

    trainer = DistributedTrainer(
        hidden=[128, 128],
        loss="bce",
        nan_as_missing=True,
        metrics=["roc_auc", "pr_auc"],
        monitor="roc_auc",
        patience=4,
        valid_fraction=0.15,
        batch_size=128,
        lr=0.005,
        ema=0.95,
        print_epoch_loss=5,
    )
    trainer.fit((rest[:, :-ASSAYS], rest[:, -ASSAYS:]))

    scores = trainer.evaluate((test[:, :-ASSAYS], test[:, -ASSAYS:]))
    if trainer.rank == 0:
        print(f"Test ROC-AUC: {scores['roc_auc']:.4f}")
        print(f"Test PR-AUC: {scores['pr_auc']:.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
