"""A disk without room, through a limit on the size of files or through /dev/full."""

import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from hpctrain import DistributedTrainer, Interrupted
from hpctrain.cluster import signals
from hpctrain.runs import attempts
from hpctrain.runs.lease import Lease, is_in_use
from tests.training import metrics, regression, summary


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


def test_a_job_without_room_for_its_last_save_comes_back_from_an_earlier_one(tmp_path, monkeypatch):
    usual, requeued_at = resource.getrlimit(resource.RLIMIT_FSIZE), []
    monkeypatch.setattr(attempts, "requeue", lambda found, *_: requeued_at.append(found["step"]))
    signals.listen()  # as a command does, so that the last fit shows the signal to be spent

    def fit(epochs, *callbacks):
        DistributedTrainer(
            out=tmp_path / "run", epochs=epochs, report=False, epoch_callbacks=list(callbacks)
        ).fit(regression(9))

    def fill_the_disk_and_warn(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, usual[1]))
        signal.raise_signal(signal.SIGUSR1)

    fit(1)
    try:
        with pytest.raises(Interrupted):
            fit(5, fill_the_disk_and_warn)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert requeued_at == [1]
    assert [summary(tmp_path / "run")[key] for key in ("status", "epochs")] == ["interrupted", 1]
    fit(5)
    assert [line["epoch"] for line in metrics(tmp_path / "run")] == [1, 2, 3, 4, 5]
