"""Checks hpctrain on this node's GPUs, and races it against plain PyTorch."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from tests.gpu import parts

# Each part's seconds, which make less than 10 minutes. Time that is left over goes to the next.
SECONDS = {
    "one-rank": 100, "two-ranks": 50, "mlp": 50, "operator": 120, "unet": 120, "transformer": 120,
}  # fmt: skip
# torchrun needs no MPI, and the ranks meet on this host.
TORCHRUN = [
    sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1",
    "--nproc-per-node=2", "--no-python",
]  # fmt: skip


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECONDS, help="these parts, with all the time")
    parser.add_argument("--device", help="cpu, to try the command without a GPU")
    parser.add_argument("--tiny", action="store_true", help="tiny races, whose speeds mean nothing")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    found, count = parts.find_gpus()
    if not (device := options.device or found):
        parser.error(f"the torch of {sys.executable} sees no GPU. Name another Python in PYTHON.")
    if options.part:
        return 0 if parts.run(options.part, device, options.tiny) else 1

    print(parts.describe(device), flush=True)
    chosen, began, failed = options.only or list(SECONDS), time.monotonic(), []
    deadline, stretch = began, sum(SECONDS.values()) / sum(map(SECONDS.get, chosen))
    for part in chosen:
        deadline += stretch * SECONDS[part]
        if part == "two-ranks" and device != "cpu" and count < 2:
            print(f"skipped {part:13}needs two GPUs", flush=True)
        elif not _passes(part, deadline):
            failed.append(part)
    outcome = f"Failed or missed a target: {', '.join(failed)}" if failed else "Passed"
    print(f"{outcome}, in {time.monotonic() - began:.0f} s.")
    return 1 if failed else 0


def _passes(part, deadline):
    """In a new process, since a fault on a GPU spoils all later work of its process."""
    launcher = TORCHRUN if part == "two-ranks" else []
    words = [*launcher, sys.executable, *sys.orig_argv[1:], "--part", part]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # A part that is killed leaves no data behind, and each run compiles anew.
        process = psutil.Popen(words, stdin=subprocess.DEVNULL, env=os.environ | {"TMPDIR": folder})
        try:
            return process.wait(max(0, deadline - time.monotonic())) == 0
        except psutil.TimeoutExpired:
            for victim in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
            print(f"FAILED  {part:13}ran out of time. Give it more with --only {part}", flush=True)
            return False


if __name__ == "__main__":
    sys.exit(main())
