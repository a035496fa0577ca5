"""`make test-gpu`, at a tiny size on the simulated GPU."""

import pytest

from tests import simulation
from tests.gpu import checks
from tests.support import ROOT, python


@pytest.mark.long
def test_checks_and_races_run_without_pytest_mpi_or_horovod(tmp_path):
    for name in ("pytest", "mpi4py", "horovod"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not on this node')")
    # The simulation cannot compile.
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "TORCHDYNAMO_DISABLE": "1"}
    words = ["--tiny", "--only", "one-rank", "two-ranks", "mlp", "transformer"]
    printed = simulation.python("-m", "tests.gpu", *words, gpus=2, env=env, cwd=ROOT, timeout=400)
    verdicts = [line.split()[0] for line in printed.stdout.splitlines()]
    assert verdicts.count("ok") == len(checks.ON_ONE_RANK + checks.ON_TWO_RANKS)
    assert verdicts.count("ran") == 3
    assert verdicts[-1] == "Passed,"


def test_a_node_without_a_gpu_does_not_pass():
    hidden = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"], "")
    assert "sees no GPU" in python("-m", "tests.gpu", env=hidden, cwd=ROOT, status=2).stderr
