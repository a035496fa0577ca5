"""The main job in short. `make test-oldest-torch` and `make test-mpich` run this alone."""

import h5py
import pytest

from hpctrain.cli.main import main
from tests.ranks import on_ranks
from tests.support import PROGRAMS, hpctrain
from tests.training import assert_close, flags, saved_weights, summary, uneven_shards

BACKENDS = ("horovod", "mpi", "torch")


def fit_resume_and_predict(job, folder):
    for backend in BACKENDS:
        run = folder / backend
        ways = [{}, {"bucket_size": 128}, {"bucket_size": 128, "shard_optimizer": True}]
        for epochs, way in enumerate(ways, 1):
            assert main(["fit", *flags(**job | way, out=run, epochs=epochs, backend=backend)]) == 0
        assert main(["predict", *flags(run=run, data=job["train"], out=run / "found.h5")]) == 0


@pytest.mark.slow
def test_two_ranks_on_each_backend_give_the_result_of_one(tmp_path):
    job = {
        "train": uneven_shards(tmp_path / "data"), "valid_fraction": 0.2, "batch_size": 8,
        "model": f"{PROGRAMS}/models.py:net", "dtype": "float64", "standardize": True,
    }  # fmt: skip
    one = tmp_path / "one"
    assert main(["fit", *flags(**job, out=one, epochs=3)]) == 0
    assert main(["predict", *flags(run=one, data=job["train"], out=one / "found.h5")]) == 0
    for kind in ("torchscript", "pt2"):  # each checks its own file
        assert main(["export", *flags(run=one, format=kind, out=one / f"exported.{kind}")]) == 0
    on_ranks(2, fit_resume_and_predict, job | {"report": False}, tmp_path)
    for run in (tmp_path / backend for backend in BACKENDS):
        assert (summary(run)["ranks"], summary(run)["backend"]) == (2, run.name)
        assert_close(saved_weights(run), saved_weights(one))
        assert_close(*(h5py.File(folder / "found.h5")["prediction"] for folder in (run, one)))
    print(summary(tmp_path / "horovod")["versions"])

    local = job | {"dtype": "float32", "report": False, "out": tmp_path / "local", "epochs": 2}
    assert "Ranks: 2 | Backend: horovod" in hpctrain("fit", *flags(**local, ranks=2)).stdout
