"""A disk without room, through a limit on the size of files or through /dev/full."""

import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from hpctrain.runs.lease import Lease, is_in_use


@contextmanager
def full_disk():
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_lease_that_cannot_be_written_keeps_nobody_out(tmp_path):
    with pytest.raises(OSError, match="too large"), full_disk():
        Lease(tmp_path)
    assert not is_in_use(tmp_path)
    assert Lease(tmp_path).is_held()


TALKATIVE = """
from hpctrain.cluster import signals
from hpctrain.base.log import logger
for _ in range(2000):
    signals.write_out("Epoch: 1\\n")
    logger.warning("Cannot write a checkpoint.")
raise SystemExit(75)
"""


def test_a_log_without_room_changes_neither_the_job_nor_its_status(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("w") as log:
        done = subprocess.run([sys.executable, "-c", TALKATIVE], stdout=log, stderr=log, timeout=60)
    assert done.returncode == 75
