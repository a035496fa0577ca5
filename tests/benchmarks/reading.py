"""Shuffled epochs of data larger than the default budget, in one process with a warm cache."""

import json
import os
import shutil
from functools import partial
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import psutil
from torch.utils.data import DataLoader, Dataset

from hpctrain.data import ShardedDataset, ShardWriter
from tests.benchmarks.measure import Ratio, interleave, seconds
from tests.support import python, write_h5

BATCH = 256
SHARDS, SHARD_BYTES = 16, 2**26
# The shape of a row, the rows of a gzip chunk, and the target against the DataLoader.
LAYOUTS = {"table": ((32,), 4096, 200), "images": ((3, 32, 32), 32, 10)}

EPOCH_IN_A_NEW_PROCESS = """
import json, re, sys, time
from hpctrain.data import ShardedDataset
start = time.perf_counter()
for batch in ShardedDataset(sys.argv[1], "x").batches(256):
    pass
seconds = time.perf_counter() - start
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([seconds, int(peak) / 1024]))
"""


class OneReadPerRow(Dataset):
    def __init__(self, files):
        self.shards = [h5py.File(path)["x"] for path in files]
        self.rows = len(self.shards[0])

    def __len__(self):
        return self.rows * len(self.shards)

    def __getitem__(self, row):
        return self.shards[row // self.rows][row % self.rows]


def copies(original, folder, count, copy=shutil.copyfile):
    folder.mkdir()
    files = [folder / f"{number}.h5" for number in range(count)]
    for path in files:
        copy(original, path)
    return files


def write_shards(folder, shape, chunk_rows=None):
    values = np.random.default_rng(0).standard_normal(
        (SHARD_BYTES // 4 // np.prod(shape), *shape), "f4"
    )
    options = chunk_rows and {"chunks": (chunk_rows, *shape), "compression": "gzip"}
    files = copies(write_h5(folder.with_suffix(".h5"), options, x=values), folder, SHARDS)
    os.sync()  # So that writing back does not run beside the timings.
    return files


def our_rate(files, readers=0):
    data = ShardedDataset(files, "x")
    assert data.streams
    batches = data.batches(BATCH, readers=readers)
    return len(data) / seconds(lambda: sum(len(batch["x"]) for batch in batches))


def loader_rate(files, batches=100):
    """A part of an epoch, after the first batch has paid for the shuffle."""
    loader = iter(DataLoader(OneReadPerRow(files), BATCH, shuffle=True))
    next(loader)
    return batches * BATCH / seconds(lambda: sum(map(len, islice(loader, batches))))


def sequential_rate(files, rows_at_once):
    shards = OneReadPerRow(files)
    starts = range(0, shards.rows, rows_at_once)
    reads = (x[start : start + rows_at_once] for x in shards.shards for start in starts)
    return len(shards) / seconds(lambda: sum(map(len, reads)))


def plain(folder, layout):
    shape, chunk_rows, target = LAYOUTS[layout]
    files = write_shards(folder / "plain", shape)
    contenders = {
        "ours": partial(our_rate, files),
        "threads": partial(our_rate, files, readers=2),
        "loader": partial(loader_rate, files),
        "unshuffled": partial(sequential_rate, files, 4 * chunk_rows),
    }
    ours, threads, loader, unshuffled = interleave(contenders, 7, warm_up=True).values()
    return [
        Ratio(f"Plain {layout} against a DataLoader", ours, loader, "rows/s", at_least=target),
        Ratio(f"Plain {layout}, 2 readers, against a DataLoader", threads, loader, "rows/s"),
        Ratio(
            f"Plain {layout}: unshuffled h5py against a DataLoader", unshuffled, loader, "rows/s"
        ),
    ]


def gzip(folder, layout):
    shape, chunk_rows, _ = LAYOUTS[layout]
    files = write_shards(folder / "gzip", shape, chunk_rows)
    peer = partial(sequential_rate, files, 4 * chunk_rows)
    rates = interleave({"ours": partial(our_rate, files), "peer": peer}).values()
    rate = Ratio(f"Gzip {layout} against unshuffled h5py", *rates, "rows/s", at_least=1.2)

    data, process = ShardedDataset(files, "x"), psutil.Process()
    before = process.io_counters().read_chars
    rows = sum(len(b.index) for rank in range(8) for b in data.batches(BATCH, rank=rank, size=8))
    read = process.io_counters().read_chars - before
    assert rows == len(data)
    sizes = [read / 2**20], [sum(path.stat().st_size for path in files) / 2**20]
    return [
        rate,
        Ratio(f"Gzip {layout}: read by 8 ranks against stored", *sizes, "MiB", at_most=1.2),
    ]


def growth(folder):
    files = write_shards(folder / "small", LAYOUTS["table"][0])
    (folder / "large").mkdir()
    for number, path in enumerate(files * 10):  # Links keep 10 GiB of rows in the cache.
        os.link(path, folder / "large" / f"{number}.h5")

    def epoch(name):
        return json.loads(python("-c", EPOCH_IN_A_NEW_PROCESS, folder / name).stdout)

    figures = interleave({name: partial(epoch, name) for name in ("large", "small")})
    times, peaks = zip(*(zip(*runs, strict=True) for runs in figures.values()), strict=True)
    return [
        Ratio("Peak memory at 10 times the rows", *peaks, "MiB", at_most=1.1),
        Ratio("Time at 10 times the rows", *times, "s", at_most=11),
    ]


def open_each(files, fields=()):
    for path in files:
        with h5py.File(path) as file:
            for field in fields:
                len(file[field])


def first_batch(folder, layout):
    rows = {"x": np.ones((512, 32), "f4"), "y": np.ones(512, "f4")}
    if layout == "plain":
        original = write_h5(folder / "one.h5", **rows)
    else:
        with ShardWriter(folder) as writer:
            writer.append(**rows)
        (original,) = writer.paths
    files = copies(original, folder / "many", 10_000)
    os.sync()
    contenders = {
        "ours": partial(seconds, lambda: next(ShardedDataset(folder / "many").batches(BATCH))),
        "opening": partial(seconds, partial(open_each, files)),
        "counting": partial(seconds, partial(open_each, files, ["x", "y"])),
    }
    ours, opening, counting = interleave(contenders, 5).values()
    name = f"First batch of 10,000 {layout} shards against"
    return [
        Ratio(f"{name} opening each", ours, opening, "s", at_most=1.5),
        Ratio(f"{name} counting their rows", ours, counting, "s"),
    ]


PARTS = [
    *(partial(part, layout=layout) for part in (plain, gzip) for layout in LAYOUTS),
    growth,
    *(partial(first_batch, layout=layout) for layout in ("plain", "chunked")),
]


def run(folder: Path) -> list[Ratio]:
    ratios = []
    for part in PARTS:
        (folder / "part").mkdir()
        ratios += part(folder / "part")
        shutil.rmtree(folder / "part")
    return ratios
