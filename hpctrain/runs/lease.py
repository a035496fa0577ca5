"""Keeps two live jobs out of one run folder, without file locks.

The owner holds a numbered file and keeps touching it. A job takes over by creating the next
number, which only one can do, and an owner that finds its file gone stops writing.

Lustre stamps a file with the clock of the node that touches it, and clocks may be wrong. So a
stamp's age never proves that an owner has died: the lease must also be seen to lie untouched.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from hpctrain.base.errors import InputError, RunError
from hpctrain.cluster import slurm

EXPIRY_SECONDS = 120
_RENEWAL_SECONDS = 10
_WATCH_SECONDS = 2.5 * _RENEWAL_SECONDS
_LOOKS = 25


class Claim(NamedTuple):
    """Lets any rank see whether its job still has the lease."""

    path: Path
    text: str

    def is_held(self) -> bool:
        try:
            return self.path.read_text() == self.text
        except FileNotFoundError:
            return False


class Lease:
    """The right to write in a folder. Creating one fails if a live job has that right."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        text = json.dumps({**_this_process(), "token": os.urandom(16).hex()})
        self._released = threading.Event()
        older = _leases(folder)
        if older:
            self._require_free(older[-1])
        self._path = folder / f".lease-{_number(older[-1]) + 1 if older else 1}"
        try:
            _create(self._path, text)
            if _leases(folder)[-1] != self._path:
                self._path.unlink()
                raise FileExistsError
        except FileExistsError:
            raise InputError(
                f"Another job has just started in {folder}. Set another out."
            ) from None
        self.claim = Claim(self._path, text)
        for path in older:
            path.unlink(missing_ok=True)
        threading.Thread(target=self._renew, daemon=True).start()

    def is_held(self) -> bool:
        return self.claim.is_held()

    def require_held(self) -> None:
        if not self.is_held():
            raise RunError(f"Another job has taken over {self._folder}, so this one stops.")

    def release(self) -> None:
        self._released.set()
        if self.is_held():
            self._path.unlink(missing_ok=True)

    def _renew(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(self._path)

    def _require_free(self, path: Path) -> None:
        owner = _read(path)
        job, alive = owner.get("job"), _is_alive(owner)
        if alive is False or (_is_of_this_cluster(owner) and _has_given_way(owner)):
            return
        with suppress(FileNotFoundError):
            who = f"SLURM job {job}" if job else f"process {owner.get('pid')}"
            refusal = (
                f"{self._folder} is in use by {who} on {owner.get('host')}. Stop that job or "
                "set another out."
            )
            if left := _seconds_to_expiry(path):
                raise InputError(f"{refusal} If it has died, its lease ends in {left:.0f} s.")
            if _is_being_renewed(path):
                raise InputError(refusal)


def is_in_use(folder: Path, live_jobs: dict[str, str] | None = None) -> bool:
    """Whether a live job holds the folder. `live_jobs` is SLURM's answer, where there is one."""
    if not (leases := _leases(folder)):
        return False
    owner = _read(leases[-1])
    if (alive := _is_alive(owner)) is not None:
        return alive
    if live_jobs is not None and _is_mine(owner) and _is_of_this_cluster(owner):
        return live_jobs.get(owner["job"], "PENDING") != "PENDING"
    with suppress(FileNotFoundError):
        return _seconds_to_expiry(leases[-1]) > 0
    return False


def _create(path: Path, text: str) -> None:
    """Create a lease file. If that fails, leave no empty file that would keep the next job out."""
    file = path.open("x")
    try:
        with file:
            file.write(text)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _seconds_to_expiry(path: Path) -> float:
    """Return the time until a lease ends, or 0 if its stamp is far in the past or the future."""
    stamp = _stamp(path)
    age = _now_in(path.parent) - stamp
    return EXPIRY_SECONDS - age if abs(age) < EXPIRY_SECONDS else 0


def _is_being_renewed(path: Path) -> bool:
    first = _stamp(path)
    for _ in range(_LOOKS):
        time.sleep(_WATCH_SECONDS / _LOOKS)
        if _stamp(path) != first:
            return True
    return False


def _stamp(path: Path) -> float:
    with path.open("rb") as file:  # without an open, NFS may answer from its cache
        return os.fstat(file.fileno()).st_mtime


def _now_in(folder: Path) -> float:
    """Return the time of the clock that stamps the folder's files, which on NFS is the server's."""
    probe = folder / f".clock-{os.urandom(16).hex()}"
    try:
        probe.touch()
        now = probe.stat().st_mtime
        probe.unlink()
    except OSError:  # the folder is full, or is someone else's
        return time.time()
    return now


def _is_of_this_cluster(owner: dict[str, Any]) -> bool:
    cluster = owner.get("cluster")
    return bool(owner.get("job")) and (not cluster or cluster == slurm.cluster_name())


def _is_mine(owner: dict[str, Any]) -> bool:
    return owner.get("user") in (None, os.getuid())


def _has_given_way(owner: dict[str, Any]) -> bool:
    """Whether the owner's SLURM job has ended. If it is this job, only a restart proves that."""
    if owner["job"] == slurm.this_job():
        return slurm.restarts() > owner.get("restarts", 0)
    return slurm.has_ended(owner["job"], _is_mine(owner))


def _leases(folder: Path) -> list[Path]:
    return sorted(folder.glob(".lease-[0-9]*"), key=_number)


def _number(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):  # just created, or just released
        return {}


def _this_process() -> dict[str, object]:
    return {
        "host": socket.gethostname(),
        "namespace": _pid_namespace(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "user": os.getuid(),
        "job": slurm.this_job(),
        "restarts": slurm.restarts(),
        "cluster": os.environ.get("SLURM_CLUSTER_NAME"),
    }


def _is_alive(owner: dict[str, Any]) -> bool | None:
    """Whether the owner's process is alive, or None if it cannot be seen from here."""
    if (owner.get("host"), owner.get("namespace")) != (socket.gethostname(), _pid_namespace()):
        return None
    try:
        process = psutil.Process(owner["pid"])
        return process.status() != "zombie" and abs(process.create_time() - owner["started"]) < 2
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def _pid_namespace() -> str | None:
    """Identify the process namespace, since containers may share a host name but no processes."""
    with suppress(OSError):
        return str(Path("/proc/self/ns/pid").readlink())
    return None
