"""Gathered optimizers on real ranks. Each rank's outcomes go to FILE, as one pickled list.

Without ranks, the tests import `trained` to get what one process computes.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from hpctrain.optim.gathered import GatheredAdam, GatheredSGD, Kalman

LAYERS = [8, 8]
FORMS = {
    "fading": (Kalman, {}),
    "standard": (Kalman, {"form": "standard"}),
    "decoupled": (Kalman, {"decoupled": True, "clip_norm": 2}),
    "adam": (GatheredAdam, {"lr": 0.01, "clip_value": 0.5}),
}


def trained(name, comm=None, root=0, resume_at=None):
    """Fit y = tanh(x A) B, with two outputs and weighted rows, in batches of 1 to 7 samples."""
    rank, ranks = (comm.rank, comm.size) if comm else (0, 1)
    kind, keys = FORMS[name]
    random = np.random.default_rng(0)
    parameters, saved = random.normal(size=sum(LAYERS)), None
    for step in range(30):
        if step in (0, resume_at):
            optimizer = kind(comm, root=root, **keys)
            optimizer.prepare(LAYERS, updates_per_epoch=10)
            if saved and rank == root:
                optimizer.load_state_dict(saved)
        batch = random.uniform(0.1, 1, size=(1 + step % 7, 3))
        mine = np.array_split(batch, ranks)[rank]
        x, weights = mine[:, :2], mine[:, 2].repeat(2)
        first, second = parameters[:8].reshape(2, 4), parameters[8:].reshape(4, 2)
        hidden = np.tanh(x @ first)
        errors = (np.sin(3 * x) - hidden @ second).ravel()
        by_first = np.einsum("si,sh,ho->soih", x, 1 - hidden**2, second).reshape(-1, 8)
        by_second = np.einsum("sh,op->sohp", hidden, np.eye(2)).reshape(-1, 8)
        jacobian = np.hstack([by_first, by_second])
        rows = jacobian if kind.uses_jacobian else -errors[:, None] * jacobian
        optimizer.step(parameters, rows, errors, weights=weights)
        saved = optimizer.state_dict()
    return parameters


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Failing(GatheredSGD):
    def update(self, parameters, gradients, losses, weights):
        parameters += 1
        raise self.error


def raised(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def outcomes(comm):
    rank, last = comm.rank, comm.size - 1
    found = {name: trained(name, comm) for name in FORMS}
    found |= {f"{name} resumed": trained(name, comm, last, resume_at=11) for name in FORMS}

    # Rank r starts from 10 r and has the gradient r + 1.
    def stepped(root=0, **options):
        parameters = np.full(2, 10.0 * rank)
        GatheredSGD(comm, root=root, lr=1).step(parameters, np.full(2, rank + 1.0), 0, **options)
        return parameters[0]

    found["mean"] = stepped()
    found["last is root"] = stepped(root=last)
    found["only last flagged"] = stepped(update_flag=rank == last)
    found["none flagged"] = stepped(update_flag=False)
    found["counted"] = stepped(count=[5, 0, 3][rank])

    parameters, ones = np.zeros(2), np.ones(2)
    failing = Failing(comm)
    for name, failing.error in {"plain": KeyError("a"), "odd": UnpicklableError("a", "b")}.items():
        found[f"{name} error"] = raised(failing.step, parameters, ones, 0)
    sgd = GatheredSGD(comm, lr=1)
    found["nan"] = raised(sgd.step, parameters, ones * (np.nan if rank == last else 1), 0)
    found["sizes"] = raised(sgd.step, np.zeros(rank + 1), None, None)
    found["too large"] = raised(Kalman(comm).prepare, [10**8])
    found["after errors"] = sgd.step(parameters, ones, 0)[0]
    return found


if __name__ == "__main__":
    from mpi4py import MPI

    if gathered := MPI.COMM_WORLD.gather(outcomes(MPI.COMM_WORLD)):
        Path(sys.argv[1]).write_bytes(pickle.dumps(gathered))
