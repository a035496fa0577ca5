"""install-horovod, short of compiling: every run has an empty cache and no package index."""

import importlib.util
import json
import shutil
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hpctrain.horovod_install.build import ARCHIVE, SHA256, Nccl, find_toolchain
from hpctrain.horovod_install.check import find_fault
from tests import support


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))


@pytest.fixture
def horovod_folder():
    if not (spec := importlib.util.find_spec("horovod")):
        support.unavailable("Horovod is not installed: run hpctrain install-horovod")
    return Path(spec.origin).parent


@pytest.fixture
def wrong_archive(tmp_path):
    """An archive of the right name, whose setup.py leaves a file called `ran` beside it."""
    setup = tmp_path / "setup.py"
    setup.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with tarfile.open(tmp_path / ARCHIVE, "w:gz") as archive:
        archive.add(setup, "horovod/setup.py")
    return tmp_path / ARCHIVE


def test_a_working_horovod_is_tested_and_left_alone(horovod_folder, tmp_path):
    assert "all-reduce on 2 ranks" in support.hpctrain("install-horovod").stdout
    assert not (tmp_path / "cache").exists()


def test_it_works_inside_a_job_step_with_one_task(horovod_folder, slurm, tmp_path):
    command = f"srun {sys.executable} -m hpctrain install-horovod"
    job = slurm.sbatch("--ntasks=1", f"--output={tmp_path / 'log'}", "--wrap", command)
    assert slurm.wait(job, timeout=120) == "COMPLETED", (tmp_path / "log").read_text()


def test_a_horovod_built_for_another_torch_is_a_fault(horovod_folder, tmp_path, monkeypatch):
    copy = shutil.copytree(horovod_folder, tmp_path / "site" / "horovod")
    (copy / "metadata.json").write_text(json.dumps({"pytorch": "1.13.1"}))
    monkeypatch.setenv("PYTHONPATH", str(copy.parent))
    assert f"built for torch 1.13.1, not {torch.__version__}" in find_fault()


def test_missing_tools_are_listed_in_one_message(tmp_path):
    error = support.hpctrain("install-horovod", env={"PATH": str(tmp_path)}, status=2).stderr
    for advice in ("apt install g++", "apt install make", "mpicxx: load", "mpirun: load"):
        assert error.count(advice) == 1
    assert "Traceback" not in error


def test_a_missing_source_is_named(tmp_path):
    error = support.hpctrain("install-horovod", "--source", tmp_path / "no.tgz", status=2).stderr
    assert "no.tgz: No such file" in error


def test_a_wrong_source_is_refused_before_it_runs(wrong_archive, tmp_path):
    done = support.hpctrain("install-horovod", "--force", "--source", wrong_archive, status=2)
    assert SHA256 in done.stderr
    assert not (tmp_path / "ran").exists()


def test_a_wrong_download_is_refused_before_it_runs(horovod_folder, wrong_archive, tmp_path):
    done = support.hpctrain("install-horovod", "--force", status=1)
    [log] = (tmp_path / "cache").rglob("build.log")
    assert str(log) in done.stderr
    assert f"Expected sha256 {SHA256}" in log.read_text()
    assert not (tmp_path / "ran").exists()


def test_the_cache_keeps_apart_wheels_that_do_not_fit_each_other(horovod_folder):
    cpu = replace(find_toolchain(), cuda=None, nccl=None)
    cuda = replace(cpu, cuda=Path("cuda"))
    nccl = replace(cuda, nccl=Nccl(Path("nccl.h"), Path("libnccl.so.2")))
    other_mpi = replace(cpu, mpi_version="Intel(R) MPI Library 2021.10 for Linux* OS")
    assert len({tools.key for tools in (cpu, cuda, nccl, other_mpi)}) == 4
    assert torch.__version__ in cpu.key
    assert sys.implementation.cache_tag in cpu.key
