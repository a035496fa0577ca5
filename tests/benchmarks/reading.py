"""Shuffled epochs of data larger than the default budget, in one process with a warm cache."""

import json
import os
import shutil
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import deflate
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
from_disk = re.search(r"read_bytes:\\s*(\\d+)", open("/proc/self/io").read())[1]
print(json.dumps([seconds, int(peak) / 1024, int(from_disk)]))
"""


class OneReadPerRow(Dataset):
    def __init__(self, files):
        self.shards = [h5py.File(path)["x"] for path in files]
        self.rows = len(self.shards[0])

    def __len__(self):
        return self.rows * len(self.shards)

    def __getitem__(self, row):
        return self.shards[row // self.rows][row % self.rows]


def copies(original, folder, count):
    folder.mkdir()
    files = [folder / f"{number}.h5" for number in range(count)]
    for path in files:
        shutil.copyfile(original, path)
    return files


def write_shards(folder, shape, chunk_rows=None):
    values = np.random.default_rng(0).standard_normal(
        (SHARD_BYTES // 4 // np.prod(shape), *shape), "f4"
    )
    options = chunk_rows and {"chunks": (chunk_rows, *shape), "compression": "gzip"}
    files = copies(write_h5(folder.with_suffix(".h5"), options, x=values), folder, SHARDS)
    os.sync()  # So that writing back does not run beside the timings.
    return files


def our_rate(files, readers=0, batch=BATCH, lanes=None):
    data = ShardedDataset(files, "x", lanes=lanes)
    assert data.streams
    batches = data.batches(batch, readers=readers)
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


def copying_rate(files):
    """A limit: only the copy from the page cache, in order, into a third of the budget."""
    pool = np.ones((85, 2**20), np.uint8)

    def copy_all():
        places = cycle(pool)
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(next(places)):
                    pass

    return len(OneReadPerRow(files)) / seconds(copy_all)


def inflating_rate(files):
    """A limit: only fetching and inflating each chunk, in order."""
    shards = OneReadPerRow(files)
    rows, size = shards.shards[0].chunks[0], 4 * np.prod(shards.shards[0].chunks)
    zeros = (0,) * (shards.shards[0].ndim - 1)
    corners = [(start, *zeros) for start in range(0, shards.rows, rows)]
    chunks = (x.id.read_direct_chunk(corner)[1] for x in shards.shards for corner in corners)
    return len(shards) / seconds(lambda: sum(len(deflate.zlib_decompress(c, size)) for c in chunks))


def plain(folder, layout):
    shape, chunk_rows, target = LAYOUTS[layout]
    files = write_shards(folder / "plain", shape)
    contenders = {
        "ours": partial(our_rate, files),
        "threads": partial(our_rate, files, readers=2),
        "loader": partial(loader_rate, files),
        "unshuffled": partial(sequential_rate, files, 4 * chunk_rows),
        "copying": partial(copying_rate, files),
    }
    ours, threads, loader, unshuffled, copying = interleave(contenders, 7, warm_up=True).values()
    return [
        Ratio(f"Plain {layout} against a DataLoader", ours, loader, "rows/s", at_least=target),
        Ratio(f"Plain {layout}, 2 readers, against a DataLoader", threads, loader, "rows/s"),
        Ratio(
            f"Plain {layout}: unshuffled h5py against a DataLoader", unshuffled, loader, "rows/s"
        ),
        Ratio(f"Plain {layout}: copying alone against a DataLoader", copying, loader, "rows/s"),
    ]


def gzip(folder, layout):
    shape, chunk_rows, _ = LAYOUTS[layout]
    files = write_shards(folder / "gzip", shape, chunk_rows)
    contenders = {
        "ours": partial(our_rate, files),
        "peer": partial(sequential_rate, files, 4 * chunk_rows),
        "inflating": partial(inflating_rate, files),
    }
    ours, peer, inflating = interleave(contenders).values()

    data, process = ShardedDataset(files, "x"), psutil.Process()
    before = process.io_counters().read_chars
    rows = sum(len(b.index) for rank in range(8) for b in data.batches(BATCH, rank=rank, size=8))
    read = process.io_counters().read_chars - before
    assert rows == len(data)
    sizes = [read / 2**20], [sum(path.stat().st_size for path in files) / 2**20]
    return [
        Ratio(f"Gzip {layout} against unshuffled h5py", ours, peer, "rows/s", at_least=1.2),
        Ratio(f"Gzip {layout}: inflating alone against unshuffled h5py", inflating, peer, "rows/s"),
        Ratio(f"Gzip {layout}: read by 8 ranks against stored", *sizes, "MiB", at_most=1.2),
    ]


def large_batches(folder, chunk_rows):
    """What the lanes that many ranks need cost a single one."""
    files, ratios = write_shards(folder / "table", LAYOUTS["table"][0], chunk_rows), []
    for batch in (16_384, 32_768) if chunk_rows else (32_768, 262_144):
        rates = {str(n): partial(our_rate, files, batch=batch, lanes=n) for n in (None, 64)}
        name = f"{'Gzip' if chunk_rows else 'Plain'} table, batches of {batch:,}, against 64 lanes"
        ratios.append(Ratio(name, *interleave(rates).values(), "rows/s"))
    return ratios


def growth(folder):
    files = write_shards(folder / "small", LAYOUTS["table"][0])
    copies(files[0], folder / "large", 10 * SHARDS)  # The page cache must have room for 11 GiB.
    os.sync()

    def epoch(name):
        """One from the page cache, which a kernel may empty although it has room."""
        for _ in range(5):
            output = python("-c", EPOCH_IN_A_NEW_PROCESS, folder / name).stdout
            *figures, bytes_from_disk = json.loads(output)
            if bytes_from_disk < SHARD_BYTES / 8:
                return figures
        raise RuntimeError(f"The page cache does not keep {folder / name}.")

    figures = interleave({name: partial(epoch, name) for name in ("large", "small")}, 5)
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
    *(partial(large_batches, chunk_rows=rows) for rows in (None, LAYOUTS["table"][1])),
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
