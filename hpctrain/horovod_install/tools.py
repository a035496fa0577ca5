"""Finds what Horovod is built with, and what its wheel is then tied to."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from hpctrain.errors import InputError, listing

# Horovod's setup.py downloads any of these that it lacks, which fails offline.
_BUILD_MODULES = ("cffi", "packaging", "setuptools", "wheel", "yaml")

_PRINT_MPI_VERSION = """
#include <cstdio>
#include <mpi.h>
int main() {
  char version[MPI_MAX_LIBRARY_VERSION_STRING];
  int length;
  MPI_Get_library_version(version, &length);
  std::puts(version);
}
"""


@dataclass(frozen=True)
class Nccl:
    header: Path
    library: Path


@dataclass(frozen=True)
class Toolchain:
    cmake: Path
    mpicxx: Path
    mpi_version: str
    cuda: Path | None
    nccl: Nccl | None

    @property
    def key(self) -> str:
        """A folder name that differs whenever a wheel built with these tools would not fit."""
        variant = "nccl" if self.nccl else "cuda" if self.cuda else "cpu"
        python = sys.implementation.cache_tag
        words = f"torch {torch.__version__} {python} {self.mpi_version} {platform.machine()}"
        return re.sub(r"[^\w.+]+", "-", f"{words} {variant}").lower()


def find_toolchain() -> Toolchain:
    """The tools on PATH. Raises one InputError that lists all that is missing."""
    # `pip install cmake` counts even if the virtual environment is not activated.
    cmake = shutil.which("cmake") or shutil.which("cmake", path=sysconfig.get_path("scripts"))
    mpicxx = shutil.which("mpicxx")
    compiler = (os.environ.get("CXX") or "c++").split()[0]
    headers = Path(sysconfig.get_path("include"), "Python.h")
    modules = [name for name in _BUILD_MODULES if not importlib.util.find_spec(name)]
    needs = {
        f"{compiler}: load a compiler module, or apt install g++": shutil.which(compiler),
        "make: apt install make": shutil.which("make"),
        "cmake: pip install cmake": cmake,
        "mpicxx: load an MPI module, or apt install libopenmpi-dev": mpicxx,
        "mpirun: load an MPI module, or apt install openmpi-bin": shutil.which("mpirun"),
        "Python's headers: load a Python module, or apt install python3-dev": headers.exists(),
        "pip: python -m ensurepip": importlib.util.find_spec("pip"),
        f"{listing(modules)}: install hpctrain again with its [horovod] extra": not modules,
    }
    if missing := [advice for advice, found in needs.items() if not found]:
        raise InputError("\n  - ".join(["Horovod cannot be built without:", *missing]))
    assert cmake and mpicxx
    return Toolchain(Path(cmake), Path(mpicxx), _mpi_version(mpicxx), find_cuda(), find_nccl())


def find_cuda() -> Path | None:
    """The CUDA toolkit to build with, if torch is a CUDA build."""
    if not torch.version.cuda:
        return None
    nvcc = shutil.which("nvcc")
    for home in _folders(
        os.environ.get("HOROVOD_CUDA_HOME"),
        os.environ.get("CUDA_HOME"),
        nvcc and Path(nvcc).resolve().parents[1],
        "/usr/local/cuda",
    ):
        # The nvcc on PATH may be a wrapper, far from its toolkit.
        headers = [*home.glob("include/cuda.h"), *home.glob("targets/*/include/cuda.h")]
        if headers and (home / "bin" / "nvcc").exists():
            return home
    return None


def find_nccl() -> Nccl | None:
    """The NCCL to build with, if there is a CUDA toolkit too."""
    if not (cuda := find_cuda()):
        return None
    for home in _folders(
        os.environ.get("HOROVOD_NCCL_HOME"),
        Path(torch.__file__).parents[1] / "nvidia" / "nccl",  # the copy that pip's torch loads
        os.environ.get("NCCL_HOME"),
        os.environ.get("NCCL_ROOT"),
        cuda,
        "/usr",
    ):
        header = home / "include" / "nccl.h"
        libraries = [*home.glob("lib*/libnccl.so.2"), *home.glob("lib/*/libnccl.so.2")]
        if header.exists() and libraries:
            return Nccl(header, libraries[0])
    return None


def _folders(*names: str | Path | None) -> list[Path]:
    return [Path(name) for name in names if name]


def _mpi_version(mpicxx: str) -> str:
    """The MPI that `mpicxx` links. It shares a process with mpi4py's, so they must match."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "version.cc"), Path(folder, "version")
        source.write_text(_PRINT_MPI_VERSION)
        _output(f"{mpicxx} cannot compile an MPI program", mpicxx, source, "-o", program)
        linked = _first_clause(_output(f"A program compiled by {mpicxx} does not run", program))
    ask_mpi4py = ("-m", "mpi4py", "--mpi-lib-version")
    loaded = _first_clause(_output("mpi4py cannot load an MPI", sys.executable, *ask_mpi4py))
    if linked != loaded:
        raise InputError(
            f"{mpicxx} belongs to {linked}, but mpi4py loads {loaded}. Put the other mpicxx first "
            "on PATH, or set MPI4PY_LIBMPI to this one's library."
        )
    return linked


def _first_clause(text: str) -> str:
    return " ".join(re.split(r"[,\n]", text.strip())[0].split())


def _output(complaint: str, *command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InputError(f"{complaint}:\n{done.stderr.strip()}")
    return done.stdout
