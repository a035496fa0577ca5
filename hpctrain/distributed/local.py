"""Runs a function on ranks of this machine, for callers that no launcher started.

Run as a program, this module is one of those ranks. The function and its result travel over a
socket in a folder that only this user can enter.
"""

import codecs
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Client, Connection, Listener
from typing import TypeVar

import cloudpickle

from hpctrain.base.errors import InputError, Interrupted, RunError
from hpctrain.cluster import signals
from hpctrain.cluster.launcher import local_environment
from hpctrain.distributed import failure
from hpctrain.distributed.startup import join

T = TypeVar("T")


class RanksFailed(RunError):
    """The local ranks have failed, and have already printed the reason."""

    def __init__(self, status: int) -> None:
        super().__init__(f"The local ranks ended with status {status}, for the reason above.")
        self.status = status


def run_on_ranks(ranks: int, work: Callable[[], T], saves: bool = True) -> T:
    """Run `work` on new local ranks, and return rank 0's result. They never outlive this process.

    `saves` says that the work saves on a signal. Signals to this process then go on to the ranks.
    """
    if not shutil.which("mpirun"):
        raise InputError(f"ranks={ranks} needs mpirun on PATH. Install or load an MPI.")
    try:
        payload = cloudpickle.dumps(work)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The model, data or a callback cannot be sent to other ranks: {error}. "
            "Open files on first use, or start the script with mpirun instead of ranks."
        ) from None
    pids: list[int] = []
    outcomes: list[bytes] = []
    # A socket's path is short, and TMPDIR on a cluster often is not.
    with (
        tempfile.TemporaryDirectory(prefix="hpctrain-", dir="/tmp") as folder,
        Listener(f"{folder}/ranks", backlog=ranks) as listener,
        signals.deferring() if saves else nullcontext(),
    ):
        arguments = (listener, ranks, payload, pids, outcomes)
        server = threading.Thread(target=_serve, args=arguments, daemon=True)
        server.start()
        status = _supervise(ranks, str(listener.address), pids)
        server.join(0 if status else None)
    if status:
        raise RanksFailed(status if status > 0 else 128 - status)
    outcome = pickle.loads(outcomes[0])
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _supervise(ranks: int, address: str, pids: list[int]) -> int:
    """Run mpirun, pass on signals and output, and return its exit status.

    Signals go straight to the ranks, since mpirun would kill them a second later. The output comes
    through this process, since mpirun crashes on a closed pipe.
    """
    words = ["mpirun", "-n", str(ranks), sys.executable, "-m", __name__, address]
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    passed_on: set[tuple[int, int]] = set()
    with subprocess.Popen(
        words,
        env=local_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as job:
        assert job.stdout
        try:
            while True:
                for delivery in {(p, n) for p in pids[:] for n in [*signals.received]} - passed_on:
                    passed_on.add(delivery)
                    with suppress(ProcessLookupError):
                        os.kill(*delivery)
                has_ended = job.poll() is not None
                if select.select([job.stdout], [], [], 0.02)[0]:
                    if not (output := os.read(job.stdout.fileno(), 1 << 16)):
                        return job.wait()
                    signals.write_out(decode(output))
                elif has_ended:
                    return job.returncode
        except BaseException:
            job.terminate()
            job.communicate()
            raise


def _serve(
    listener: Listener, ranks: int, payload: bytes, pids: list[int], outcomes: list[bytes]
) -> None:
    job = {name: value for name, value in os.environ.items() if name.startswith("SLURM_")}
    with suppress(OSError, EOFError):  # mpirun's status tells of a rank that died
        connections = {}
        for _ in range(ranks):
            connection = listener.accept()
            rank, pid = connection.recv()
            connections[rank] = connection
            pids.append(pid)
            connection.send((sys.path, job, payload))
        outcomes.append(connections[0].recv_bytes())
        pids.clear()
        for connection in connections.values():
            connection.send_bytes(b"")


def _be_a_rank(address: str) -> None:
    signals.listen()
    group, parent = join(), Client(address)
    parent.send((group.rank, os.getpid()))
    sys.path[:], job, payload = parent.recv()
    os.environ.update(job)  # hidden from MPI until now, and needed to requeue
    dismissal = threading.Thread(target=_end_with, args=(parent,), daemon=True)
    dismissal.start()
    outcome: object
    try:
        with failure.failing_together(group):
            outcome = pickle.loads(payload)()
    except (InputError, Interrupted) as error:
        outcome = error
    except BaseException as error:
        outcome = RunError(failure.agree_on_error(group, error).reason)
        if group.rank == 0:
            sys.stderr.write(failure.agree_on_error(group, error).report)
    if group.rank == 0:
        parent.send_bytes(cloudpickle.dumps(outcome))
    dismissal.join()


def _end_with(parent: Connection) -> None:
    try:
        parent.recv_bytes()
    except (EOFError, OSError):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _be_a_rank(sys.argv[1])
