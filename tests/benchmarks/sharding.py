"""A rank's peak memory with a sharded model or optimizer, and the speed against plain FSDP2."""

import re
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from torch import nn

from hpctrain import DistributedTrainer
from hpctrain.distributed.mesh import mesh_of
from hpctrain.distributed.startup import join
from tests.benchmarks.measure import Ratio, interleave
from tests.ranks import on_ranks

WIDTH, LAYERS = 1448, 16  # 128 MiB of weights
MEMORY_RANKS, MEMORY_ROWS = 4, 16
SPEED_RANKS, SPEED_LAYERS, BATCH, STEPS, EPOCHS = 2, 4, 256, 6, 4
WAYS = {
    "unsharded": {"shard_optimizer": False},
    "shard_optimizer": {"shard_optimizer": True},
    "shard_model": {"shard_model": "Linear"},
}
TARGETS = {"shard_optimizer": 0.8, "shard_model": 0.5}


def network(width, layers):
    torch.manual_seed(0)
    pairs = [(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(*(part for pair in pairs for part in pair))


def rows(count, width):
    return tuple(torch.randn(2, count, width, generator=torch.Generator().manual_seed(1)))


def trainer(model, **settings):
    common = {"optimizer": "adam", "backend": "torch", "device": "cpu", "print_loss": False}
    return DistributedTrainer(model, threads=1, **common, **settings)


def peak_mebibytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_above_tiny(way: str, folder: Path) -> float:
    """Train, validate and save in the middle of a run, first a tiny model and then a large one."""
    peaks = []
    for width, layers in ((8, 1), (WIDTH, LAYERS)):
        data, out = rows(3 * MEMORY_ROWS, width), folder / f"{way}-{width}"
        settings = {"batch_size": MEMORY_ROWS, "epochs": 1, "checkpoint_every": 2, "out": out}
        valid = rows(MEMORY_ROWS, width)
        trainer(network(width, layers), **settings, **WAYS[way]).fit(data, valid)
        peaks.append(peak_mebibytes())
    return peaks[1] - peaks[0]


def rows_per_second(starts: list[float]) -> float:
    """From the times at which the steps began, over whole epochs but the first."""
    return median(STEPS * BATCH / (b - a) for a, b in pairwise(starts[STEPS::STEPS]))


def our_speed() -> float:
    model, starts = network(WIDTH, SPEED_LAYERS), []

    def note(module, _):
        if module.training and torch.is_grad_enabled():
            starts.append(time.perf_counter())

    model.register_forward_pre_hook(note)
    settings = {"batch_size": BATCH, "epochs": EPOCHS + 1, **WAYS["shard_model"]}
    trainer(model, **settings).fit(rows(STEPS * BATCH, WIDTH))
    return rows_per_second(starts[-STEPS * (EPOCHS + 1) :])


def plain_speed() -> float:
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    group, model, starts = join(), network(WIDTH, SPEED_LAYERS), []
    mesh = mesh_of(group, torch.device("cpu"))
    for unit in [*model[::2], model]:
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    x, y = rows(STEPS * BATCH, WIDTH)
    for _ in range(EPOCHS + 1):
        for batch in torch.randperm(len(x)).split(BATCH):
            starts.append(time.perf_counter())
            mine = batch[group.rank :: group.size]
            nn.functional.mse_loss(model(x[mine]), y[mine]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return rows_per_second(starts)


def on_new_ranks(ranks, function, *arguments) -> float:
    """The largest result. Each contender has processes, and so an allocator, of its own."""
    return max(on_ranks(ranks, function, *arguments, env={}, timeout=600))


def memory(folder: Path) -> list[Ratio]:
    peaks = {way: [on_new_ranks(MEMORY_RANKS, peak_above_tiny, way, folder)] for way in WAYS}
    return [
        Ratio(f"Peak memory with {way}", peaks[way], peaks["unsharded"], "MiB", at_most=target)
        for way, target in TARGETS.items()
    ]


def speed() -> Ratio:
    contenders = {"ours": our_speed, "plain": plain_speed}
    found = interleave({n: partial(on_new_ranks, SPEED_RANKS, f) for n, f in contenders.items()})
    return Ratio("shard_model against plain FSDP2", *found.values(), "rows/s", at_least=0.95)


def run(folder: Path) -> list[Ratio]:
    return [*memory(folder), speed()]
