"""A private SLURM of two hosts on this machine, whose ranks talk over TCP."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT, unavailable

_SCRIPT = ROOT / "tests" / "slurm-cluster"
_BETWEEN_HOSTS = {
    "OMPI_MCA_btl": "self,vader,tcp",
    "OMPI_MCA_btl_tcp_if_include": "eth0",
    "GLOO_SOCKET_IFNAME": "eth0",
}


class Hosts:
    def __init__(self, folder):
        self.folder = folder

    def control(self, verb, *words):
        command = [_SCRIPT, verb, self.folder, *words]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, check=True, timeout=120, **options).stdout

    def python(self, ranks=2):
        """The words that start Python on that many ranks, spread over both hosts."""
        settings = [f"{name}={value}" for name, value in _BETWEEN_HOSTS.items()]
        srun = ["timeout", 900, "srun", "-N", 2, "-n", ranks]
        return [_SCRIPT, "on", self.folder, "login", "env", *settings, *srun, sys.executable]

    def bytes_sent(self, host="n1"):
        return int(self.control("sent", host))


@contextmanager
def two_hosts():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "munged", "ip", "tc"))):
        unavailable("two hosts need root, and the packages slurm-wlm, munge and iproute2")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        unavailable("two hosts need network namespaces, which cannot be made here")
    with tempfile.TemporaryDirectory(prefix="hosts-") as folder:  # a socket's path must be short
        hosts = Hosts(Path(folder))
        try:
            hosts.control("up")
            yield hosts
        finally:
            hosts.control("down")
