"""What following a large folder costs at the start of a pass, with and without new files."""

import contextlib
import io
import os
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from hpctrain.data import ShardWriter
from hpctrain.distributed.startup import join
from hpctrain.runs import file_record
from hpctrain.runs.folder import RunFolder
from hpctrain.settings.run_spec import RunSpec
from hpctrain.train.epoch_record import try_rows
from hpctrain.workflows.fitting import fit
from tests.benchmarks.measure import Ratio, interleave, seconds

ROWS, NEW_FILES, REPEATS = 64, 10, 15


class Followed:
    """A job that has taken its first step on so many shards, and whose record is on the disk."""

    def __init__(self, folder: Path, files: int, memory_budget: str) -> None:
        self.shards, self._numbers = folder / "shards", count()
        with ShardWriter(folder / "one") as writer:
            values = np.random.default_rng(0).normal(size=(ROWS, 9)).astype("f4")
            writer.append(x=values[:, :8], y=values[:, 8:])
        self._one = writer.paths[0]
        self.shards.mkdir()
        self._add(files)
        settings = {"train": self.shards, "out": folder / "run", "follow": True, "report": False}
        settings |= {"valid_fraction": 0.1, "epoch_steps": 1, "epochs": 1, "backend": "mpi"}
        settings |= {"memory_budget": memory_budget, "print_loss": False}
        with contextlib.redirect_stdout(io.StringIO()):
            self._job = fit(RunSpec.of(settings), join()).job
        self._job.supply.keep = lambda new: file_record.append(RunFolder(folder / "run"), new)
        self.take_in()

    def look(self) -> float:
        self._job.progress.close_pass()
        job = self._job
        return 1e3 * seconds(lambda: job.supply.begin_pass(job.progress, partial(try_rows, job)))

    def take_in(self) -> float:
        """The milliseconds until the rows of the new files are ready for a pass and validation."""
        job = self._job
        self._add(NEW_FILES)
        before = job.train.rows + job.valid.rows
        took = self.look() + 1e3 * seconds(self._read_what_is_kept)
        assert job.train.rows + job.valid.rows == before + NEW_FILES * ROWS
        return took

    def _read_what_is_kept(self) -> None:
        for loader in (self._job.train, self._job.valid):
            if not loader.streams:
                loader.data.reader.pin_values(self._job.group, None)

    def _add(self, files: int) -> None:
        for _ in range(files):
            shutil.copyfile(self._one, self.shards / f"shard-00000-{next(self._numbers):05}.h5")


def run(folder: Path) -> list[Ratio]:
    ratios = []
    for kind, budget in (("in memory", "256MiB"), ("streamed", "2MiB")):
        few, many = (Followed(folder / f"{kind}{n}", n, budget) for n in (1_000, 10_000))
        times = interleave({"few": few.take_in, "many": many.take_in}, REPEATS)
        name = f"Taking in 10 files beside 10,000, against 1,000, {kind}"
        ratios.append(Ratio(name, times["many"], times["few"], "ms", at_most=2))

    def listing() -> float:
        return 1e3 * seconds(lambda: os.listdir(many.shards))  # noqa: PTH208

    times = interleave({"look": many.look, "listing": listing}, 4 * REPEATS)
    name = "A look at 10,000 files that finds nothing, against a listing"
    return [Ratio(name, times["look"], times["listing"], "ms", at_most=2), *ratios]
