"""Builds Horovod's last release, unmodified, against a torch much newer than it."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from hpctrain.atomic import replacing
from hpctrain.errors import InputError
from hpctrain.horovod_install.tools import Toolchain

VERSION = "0.28.1"
ARCHIVE = f"horovod-{VERSION}.tar.gz"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

_MOST_JOBS = 8  # login nodes are shared
_BYTES_PER_JOB = 2 * 2**30


class BuildError(RuntimeError):
    """A step of the installation failed. The message says where its output is."""


def check_archive(archive: Path) -> None:
    try:
        with archive.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {archive}: {error.strerror}.") from None
    if digest != SHA256:
        raise InputError(f"{archive} is not {ARCHIVE}: its SHA-256 is {digest}, not {SHA256}.")


class Build:
    """The wheel for one toolchain, and the log of making it, in the user's cache."""

    def __init__(self, tools: Toolchain) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        self.tools = tools
        self.folder = cache / "hpctrain" / "horovod" / tools.key
        self.log = self.folder / "build.log"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make {self.folder}: {error.strerror}. Set XDG_CACHE_HOME to a folder "
                "that you can write to."
            ) from None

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
            "install --no-index --force-reinstall",
            wheel,
            failure=f"pip could not install {wheel}.",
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
            raise BuildError(f"{failure} See {self.log}")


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
    """A cmake that configures with `definitions`, since Horovod's setup.py passes none on."""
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
