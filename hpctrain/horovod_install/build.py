"""Builds Horovod's last release, unmodified, with the tools at hand and a much newer torch."""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from hpctrain.base.atomic import replacing
from hpctrain.base.errors import InputError, RunError, file_errors, listing

VERSION = "0.28.1"
ARCHIVE = f"horovod-{VERSION}.tar.gz"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

_MOST_JOBS = 8  # login nodes are shared
_BYTES_PER_JOB = 2 * 2**30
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
    """The paths of NCCL, NVIDIA's library of collectives."""

    header: Path
    library: Path


@dataclass(frozen=True)
class Toolchain:
    """The tools and libraries of one build."""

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


def check_archive(archive: Path) -> None:
    """Refuse any file but the release's own archive, since its setup.py will be run."""
    with file_errors(f"Cannot read {archive}"), archive.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != SHA256:
        raise InputError(f"{archive} is not {ARCHIVE}: its SHA-256 is {digest}, not {SHA256}.")


def install(archive: Path | None, rebuild: bool) -> None:
    """Install the cached wheel, or else build one from `archive` or from a download."""
    build = Build(find_toolchain())
    wheel = None if rebuild else build.cached_wheel()
    if not wheel:
        print(f"Building Horovod {VERSION}, which takes minutes. Log: {build.log}", flush=True)
        wheel = build.make_wheel(archive)
    print(f"Installing {wheel}", flush=True)
    build.install(wheel)


class Build:
    """The wheel for one toolchain, and the log of making it, in the user's cache."""

    def __init__(self, tools: Toolchain) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        self.tools = tools
        self.folder = cache / "hpctrain" / "horovod" / tools.key
        self.log = self.folder / "build.log"
        advice = "Set XDG_CACHE_HOME to a folder that you can write to."
        with file_errors(f"Cannot make {self.folder}", advice):
            self.folder.mkdir(parents=True, exist_ok=True)

    def cached_wheel(self) -> Path | None:
        return next(self.folder.glob(f"horovod-{VERSION}-*.whl"), None)

    def make_wheel(self, archive: Path | None) -> Path:
        """Compile a checked archive, or else a download, and cache the wheel."""
        self.log.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(prefix="hpctrain-horovod-") as name:
            scratch = Path(name)
            archive = archive.absolute() if archive else self._download(scratch)
            self._pip(
                # pip's own cache would hand back a wheel made for another torch.
                "wheel --no-cache-dir --no-build-isolation --no-index --verbose",
                f"--wheel-dir={scratch}",
                archive,
                failure="Horovod did not compile.",
                env=_build_environment(self.tools, scratch),
            )
            [built] = scratch.glob("*.whl")
            wheel = self.folder / built.name
            with replacing(wheel) as partial:
                shutil.copyfile(built, partial)
        return wheel

    def install(self, wheel: Path) -> None:
        self._pip(
            "install --no-index --force-reinstall", wheel, failure=f"pip could not install {wheel}."
        )

    def _download(self, scratch: Path) -> Path:
        # Given a hash, pip checks the archive before it runs the setup.py inside.
        requirements = scratch / "requirements.txt"
        requirements.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        self._pip(
            "download --no-binary=horovod --no-build-isolation",
            f"--requirement={requirements}",
            f"--dest={scratch}",
            failure=f"pip could not fetch {ARCHIVE}. Offline, bring that file and pass --source.",
        )
        return scratch / ARCHIVE

    def _pip(
        self, command: str, *paths: str | Path, failure: str, env: dict[str, str] | None = None
    ) -> None:
        with self.log.open("a") as log:
            done = subprocess.run(
                [sys.executable, "-m", "pip", *command.split(), "--no-deps", *paths],
                env=env,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        if done.returncode:
            raise RunError(f"{failure} See {self.log}")


def _build_environment(tools: Toolchain, scratch: Path) -> dict[str, str]:
    # Horovod asks for C++14, which torch's headers have outgrown. The last -std wins.
    launcher = _script(scratch / "launcher", 'exec "$@" -std=c++20 -g0')
    definitions: dict[str, str | Path] = {
        "CMAKE_CXX_COMPILER_LAUNCHER": launcher,
        "CCACHE_PROGRAM": "OFF",  # Horovod would put ccache in the launcher's place
        "MPI_CXX_COMPILER": tools.mpicxx,
    }
    variables = {
        "CMAKE_GENERATOR": "Unix Makefiles",
        "MAKEFLAGS": f"-j{_jobs()}",
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_MPI": "1",
        "HOROVOD_WITHOUT_GLOO": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
    }
    if tools.cuda:
        # The first picks Horovod's nvcc, the second the headers and libraries that torch names.
        variables["HOROVOD_CUDA_HOME"] = variables["CUDA_HOME"] = str(tools.cuda)
    if tools.nccl:
        variables["HOROVOD_GPU_OPERATIONS"] = "NCCL"
        # Horovod's own search wants a libnccl.so, and pip's NCCL has only libnccl.so.2.
        definitions["NCCL_INCLUDE_DIR"] = tools.nccl.header.parent
        definitions["NCCL_LIBRARY"] = tools.nccl.library
    cmake = _cmake_with(definitions, tools.cmake, scratch)
    return {**os.environ, **variables, "HOROVOD_CMAKE": str(cmake)}


def _cmake_with(definitions: dict[str, str | Path], cmake: Path, scratch: Path) -> Path:
    """Write a cmake wrapper that adds `definitions`, since Horovod's setup.py passes none on."""
    flags = shlex.join(f"-D{name}={value}" for name, value in definitions.items())
    run = f'exec {shlex.quote(str(cmake))} "$@"'
    return _script(scratch / "cmake", f'[ "$1" = --build ] && {run}\n{run} {flags}')


def _script(path: Path, body: str) -> Path:
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def _jobs() -> int:
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores, psutil.virtual_memory().available // _BYTES_PER_JOB, _MOST_JOBS))


def find_toolchain() -> Toolchain:
    """Return the tools on PATH, or raise one InputError that lists all that is missing."""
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
    """Return the CUDA toolkit to build with, if torch is a CUDA build."""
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
    """Return the NCCL to build with, if there is a CUDA toolkit too."""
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
    """Return the version of the MPI that `mpicxx` links, which must also be mpi4py's."""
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
