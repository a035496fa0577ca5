"""Ways to start real processes and ranks, and to find the public test files."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
PROGRAMS = ROOT / "tests" / "programs"

# Tests may run as root, on fewer cores than ranks, and stay on loopback.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}

# Time limits only catch hangs. Beside other workers, a test has a part of the machine.
PATIENCE = 2 if "PYTEST_XDIST_WORKER" in os.environ else 1

# conftest.py sets this. Benchmarks, and tests that run without it, always start Python anew.
fork_servers = None

# With --device, the name of the simulated GPU that forked processes get.
simulated_name = None


def unavailable(reason):
    """Skip the test, except in CI, which must have everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(relative):
    if not (SHARED / relative).exists():
        unavailable(f"the public test file shared/{relative} is not beside this checkout")
    return SHARED / relative


def start(*command, env=None, cwd=None):
    return subprocess.Popen(
        [str(word) for word in command],
        env={**os.environ, **LOCAL_MPI, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def kill_tree(process):
    """SIGKILL a process that a test started, and everything below it."""
    try:
        victims = [*psutil.Process(process.pid).children(recursive=True), process]
    except psutil.NoSuchProcess:
        return
    for victim in victims:
        try:
            os.kill(victim.pid, signal.SIGKILL)
        except ProcessLookupError:
            continue


def finish(process, status=0, timeout=120):
    """Wait for a process and check its exit status. `status=None` takes any but 0."""
    timeout *= PATIENCE
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill_tree(process)
        out, err = process.communicate()
        pytest.fail(f"still running after {timeout} s: {process.args}\n{out}\n{err}")
    as_expected = process.returncode != 0 if status is None else process.returncode == status
    assert as_expected, f"status {process.returncode} from {process.args}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)


def python_on(ranks):
    """The words that start Python on that many ranks, or without a launcher for None."""
    return [*_mpirun(ranks), sys.executable]


def forked_module_on(ranks):
    """Like `python_on(ranks)` followed by -m, in processes that need not import torch."""
    if fork_servers is None:
        return [*python_on(ranks), "-m"]
    words = [*_mpirun(ranks), *fork_servers.python_m(ranks or 1)]
    if simulated_name:
        words += ["tests.simulation", simulated_name, ranks or 1, "tests.simulated_suite"]
    return words


def _mpirun(ranks):
    return ["mpirun", "-n", ranks] if ranks else []


def python(*words, ranks=None, status=0, timeout=120, env=None, cwd=None):
    return finish(start(*python_on(ranks), *words, env=env, cwd=cwd), status, timeout)


def hpctrain(*words, ranks=None, status=0, timeout=120, env=None, cwd=None):
    """A plain fit or predict is forked. Tests of start-up, failure and exit start Python anew."""
    if words[:1] in (("fit",), ("predict",)) and status == 0 and env is None:
        python_m = forked_module_on(ranks)
    else:
        python_m = [*python_on(ranks), "-m"]
    return finish(start(*python_m, "hpctrain", *words, env=env, cwd=cwd), status, timeout)


def write_h5(path, options=None, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **(options or {}))
    return path


def numbered_shards(folder, sizes, chunk=None):
    """Shards in which row i has x = (i, i / 2) and y = -i. With `chunk` they are gzipped."""
    first = 0
    for number, size in enumerate(sizes):
        rows = np.arange(first, first + size)
        first += size
        path = write_h5(folder / f"part{number}.h5")
        with h5py.File(path, "a") as file:
            for name, values in {"x": np.stack([rows, rows / 2], axis=1), "y": -rows}.items():
                chunks = (min(chunk, size), *values.shape[1:]) if chunk and size else None
                file.create_dataset(name, data=values, chunks=chunks, compression=chunks and "gzip")
    return folder
