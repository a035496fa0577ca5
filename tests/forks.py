"""Python processes that are forked from a server in which torch is already imported.

A launcher starts this file in place of `python -m MODULE`. That stand-in hands its streams,
environment, folder and cores to a fork, passes signals on, and ends as the fork does. Each fork is
a new process that imports hpctrain and starts MPI itself, so no test sees another's state.
"""

import gc
import importlib
import json
import os
import random
import runpy
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# Python and the numerical libraries read these as they load, which is too early for a fork.
_READ_ON_LOADING = ("PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_")
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


class ForkServers:
    """Several servers, so that ranks and launches differ in hash seed as real processes do."""

    def __init__(self, folder, count=3):
        self._paths = [f"{folder}/fork-server-{number}" for number in range(count)]
        self._variables, self._processes = _loading_variables(), {}

    def python_m(self, ranks):
        """The words that stand for `python -m` in one launch of that many ranks."""
        if _loading_variables() != self._variables:
            return [sys.executable, "-m"]
        self._paths.append(self._paths.pop(0))
        paths = self._paths[:ranks]
        for path in paths:
            if path not in self._processes:
                self._processes[path] = _start_server(path)
        return [sys.executable, "-P", "-S", __file__, "stand-in", os.pathsep.join(paths)]

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.communicate()


def _loading_variables():
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_ON_LOADING)}


def _start_server(path):
    Path(path).unlink(missing_ok=True)  # --quick may have stopped an earlier start
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        words = [sys.executable, "-P", __file__, "serve", str(listener.fileno())]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        return subprocess.Popen(words, pass_fds=[listener.fileno()], cwd="/", **streams)


def _stand_in(paths, *words):
    if "PMI_FD" in os.environ:  # MPICH talks to its ranks through a descriptor that they inherit
        os.execv(sys.executable, [sys.executable, "-m", *words])
    paths, rank = paths.split(os.pathsep), int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
    request = {
        "words": words, "env": dict(os.environ), "cwd": str(Path.cwd()), "umask": os.umask(0),
        "cores": sorted(os.sched_getaffinity(0)),
    }  # fmt: skip
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as answers:
        connection.connect(paths[rank % len(paths)])
        socket.send_fds(connection, [b"\n"], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        pid = int(answers.readline())

        def pass_on(number, _):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

        for number in _PASSED_ON:
            signal.signal(number, pass_on)
        status = int(answers.readline())
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _serve(descriptor):
    """Serve until standard input is closed. A fork leaves through here when its module ends."""
    importlib.import_module("torch._dynamo")  # which torch's optimizers import
    gc.freeze()  # or each fork would copy all pages to collect garbage in them
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=int(descriptor))
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _answer(connection)
            return
        connection.close()


def _answer(connection):
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    if pid := os.fork():
        _watch(pid, connection)
    connection.close()
    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    _run(**request)


def _watch(pid, connection):
    """Tell the stand-in how the fork has ended. If the stand-in dies first, kill the fork."""
    try:
        connection.sendall(b"%d\n" % pid)
        if connection in select.select([connection, os.pidfd_open(pid)], [], [])[0]:
            os.killpg(pid, signal.SIGKILL)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _run(words, env, cwd, umask, cores):
    import numpy as np
    import torch

    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    os.umask(umask)
    os.sched_setaffinity(0, cores)
    if "OMPI_COMM_WORLD_SIZE" in env and env.keys().isdisjoint(_THREAD_COUNTS):
        torch.set_num_threads(1)  # as torch chooses when it is imported under mpirun
    # Ranks whose generators began alike would hide a missing broadcast or seed.
    torch.default_generator.seed()
    np.random.seed()
    random.seed()
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())
    sys.path.insert(0, cwd)
    sys.argv, sys.orig_argv = words, [sys.executable, "-m", *words]
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    {"stand-in": _stand_in, "serve": _serve}[sys.argv[1]](*sys.argv[2:])
