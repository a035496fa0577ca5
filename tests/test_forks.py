"""Forked ranks must be as independent as ranks that start anew, or other tests would prove less."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from tests.ranks import on_ranks
from tests.support import finish, forked_module_on, start, wait_for


def draw_and_leave_a_mark():
    assert not hasattr(torch, "mark")
    torch.mark = True
    return hash("text"), random.random(), np.random.random(), torch.rand(4).numpy().tobytes()


def test_ranks_share_no_seed_and_keep_no_state():
    first, second = (on_ranks(2, draw_and_leave_a_mark) for _ in range(2))
    hashes, *draws = zip(*first, *second, strict=True)
    assert [len(set(values)) for values in draws] == [4, 4, 4]
    if "PYTHONHASHSEED" not in os.environ:
        assert hashes[1] != hashes[0] != hashes[2]


def fail():
    raise ValueError("it broke")


def test_an_error_on_ranks_fails_the_test():
    with pytest.raises(AssertionError, match="ValueError: it broke"):
        on_ranks(2, fail)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_fork_ends_with_its_stand_in(number, tmp_path):
    note = tmp_path / "pid"
    job = start(*forked_module_on(None), __name__, note, cwd=Path(__file__).parent.parent)
    wait_for(lambda: note.exists() and note.read_text())
    fork = psutil.Process(int(note.read_text()))
    job.send_signal(number)
    finish(job, status=-number)
    wait_for(lambda: not fork.is_running())


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(str(os.getpid()))
    time.sleep(600)
