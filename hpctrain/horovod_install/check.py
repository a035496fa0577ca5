"""Tests the installed Horovod on real ranks. Run as a program, this module is one of them."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

from hpctrain.cluster.launcher import local_environment

RANKS = 2
_SECONDS = 180  # the first import of torch from a parallel file system can take minutes


def find_fault() -> str | None:
    """Return why the installed Horovod cannot be trusted, or None if its all-reduce is right."""
    if not importlib.util.find_spec("horovod"):
        return "Horovod is not installed."
    if not shutil.which("mpirun"):
        return "There is no mpirun on PATH."
    with subprocess.Popen(
        ["mpirun", "-n", str(RANKS), sys.executable, "-m", "mpi4py", "-m", __name__],
        env=local_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as mpirun:
        try:
            output, _ = mpirun.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            mpirun.terminate()  # unlike a kill, this lets it end its ranks
            return f"The ranks did not finish in {_SECONDS} s."
    return f"The ranks failed:\n{output.strip()}" if mpirun.returncode else None


def _test_this_rank() -> None:
    from mpi4py import MPI  # isort: skip  # starts MPI before Horovod does, as in training
    import horovod.torch as hvd
    import torch

    from hpctrain.horovod_install.build import find_nccl

    # Horovod only warns of another torch, and may crash much later.
    metadata = Path(hvd.__file__).parents[1] / "metadata.json"
    built_for = json.loads(metadata.read_text()).get("pytorch")
    if built_for != torch.__version__:
        raise RuntimeError(f"Horovod was built for torch {built_for}, not {torch.__version__}")
    if find_nccl() and not hvd.nccl_built():
        raise RuntimeError("NCCL is here, and Horovod was built without it")

    hvd.init(MPI.COMM_WORLD)
    if hvd.size() != RANKS:
        raise RuntimeError(f"mpirun belongs to another MPI: {hvd.size()} of {RANKS} ranks joined")

    devices = ["cpu"]
    if hvd.nccl_built() and torch.cuda.device_count() >= RANKS:
        devices.append(f"cuda:{hvd.local_rank()}")
    for device in devices:
        values = torch.arange(1000.0, device=device)
        total = hvd.allreduce(values * (hvd.rank() + 1), op=hvd.Sum)
        if not torch.equal(total, values * sum(range(1, RANKS + 1))):
            raise RuntimeError(f"The all-reduce on {device} gave a wrong sum")
    hvd.shutdown()


if __name__ == "__main__":
    _test_this_rank()
