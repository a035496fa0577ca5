"""A private SLURM of several hosts on this machine, whose ranks talk over TCP."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.slurm import Slurm
from tests.support import ROOT, unavailable

_SCRIPT = ROOT / "tests" / "slurm-cluster"
_BETWEEN_HOSTS = {
    "OMPI_MCA_btl": "self,vader,tcp",
    "OMPI_MCA_btl_tcp_if_include": "eth0",
    "GLOO_SOCKET_IFNAME": "eth0",
}


class Hosts(Slurm):
    """SLURM's commands run on the login host."""

    def __init__(self, folder):
        super().__init__(folder)
        self.folder = folder

    def run(self, *command, env=None, cwd=None):
        return super().run(*self.on("login"), *command, env=env, cwd=cwd)

    def on(self, host):
        """The words that start a command there."""
        settings = [f"{name}={value}" for name, value in _BETWEEN_HOSTS.items()]
        return [_SCRIPT, "on", self.folder, host, "env", *settings]

    def control(self, verb, *words):
        command = [_SCRIPT, verb, self.folder, *words]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, check=True, timeout=120, **options).stdout

    def python(self, ranks=2):
        """The words that start Python on that many ranks, spread over both hosts."""
        return [
            *self.on("login"),
            "timeout",
            900,
            "srun",
            "-N",
            2,
            f"--ntasks-per-node={ranks // 2}",
            sys.executable,
        ]

    def pids(self, host):
        return [int(word) for word in self.control("pids", host).split()]

    def bytes_sent(self, host="n1"):
        return int(self.control("sent", host))


@contextmanager
def cluster(nodes=2, configuration=""):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "munged", "ip", "tc"))):
        unavailable("several hosts need root, and the packages slurm-wlm, munge and iproute2")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        unavailable("several hosts need network namespaces, which cannot be made here")
    with tempfile.TemporaryDirectory(prefix="hosts-") as folder:  # a socket's path must be short
        hosts = Hosts(Path(folder))
        try:
            (hosts.folder / "more.conf").write_text(configuration)
            hosts.control("up", str(nodes))
            yield hosts
        finally:
            hosts.control("down")
