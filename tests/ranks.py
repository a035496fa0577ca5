"""Calls a test module's function on real ranks. Run as a program, this module is one of them."""

import pickle
import sys
import tempfile
from pathlib import Path


def on_ranks(ranks, function, *arguments, launcher=None, env=None, timeout=180):
    """Each rank's result. The ranks are forked, unless a launcher or variables are given."""
    from tests import support

    if launcher or env is not None:
        python_m = [*(launcher or support.python_on(ranks)), "-m"]
    else:
        python_m = support.forked_module_on(ranks)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        words = [*python_m, __name__, folder]
        support.finish(support.start(*words, env=env, cwd=support.ROOT), timeout=timeout)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def caught(work):
    """The message of the error that `work` must raise."""
    try:
        work()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("no error was raised")


if __name__ == "__main__":
    from hpctrain.distributed.startup import join

    rank = join().rank
    function, arguments = pickle.loads(Path(sys.argv[1], "call").read_bytes())
    Path(sys.argv[1], str(rank)).write_bytes(pickle.dumps(function(*arguments)))
