"""The package as users install it."""

import shutil
import sys

from tests.support import ROOT, finish, python, start
from tests.training import flags, summary, uneven_shards


def test_a_wheel_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "hpctrain", source / "hpctrain")
    for name in ("setup.cfg", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("hpctrain-*-py3-none-any.whl")
    python("-m", "pip", "install", *offline, "--target", tmp_path / "site", wheel)
    shutil.rmtree(source)

    elsewhere = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}
    assert str(tmp_path) in python("-c", "import hpctrain; print(hpctrain)", **elsewhere).stdout
    words = flags(train=uneven_shards(tmp_path / "data"), epochs=2, ranks=2, out="run")
    done = finish(start(sys.executable, tmp_path / "site/bin/hpctrain", "fit", *words, **elsewhere))
    assert (summary(tmp_path / "run")["ranks"], done.stderr) == (2, "")
    assert (tmp_path / "run" / "report.html").exists()


def test_one_rank_trains_without_mpi_or_horovod(tmp_path):
    script = """
import sys
sys.modules["mpi4py"] = sys.modules["horovod"] = None
from hpctrain.cli.main import main
status = main(sys.argv[1:])
assert status == 0 and "torch._dynamo" not in sys.modules
"""
    words = flags(train=uneven_shards(tmp_path / "data"), epochs=1, out=tmp_path / "run")
    assert "Backend: mpi" in python("-c", script, "fit", *words).stdout
