"""The contenders on the field models. Run as a program, one rank of them, on a core of its own.

All are timed alike, by the model's own calls, from the end of a warm-up to the last step.
"""

import importlib.util
import json
import os
import sys
import time
from functools import cache
from pathlib import Path

import torch
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from tests.benchmarks.workloads import read
from tests.support import shared

RANKS, BATCH = 2, 16
STEPS, WARM_UP = 28, 4
RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("SLURM_PROCID", 0)))


@cache
def field_models():
    """The file's names. torch.compile must find its module by name."""
    spec = importlib.util.spec_from_file_location("field_models", shared("tools/field_models.py"))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def loop(model, optimizer, path):
    """With this rank's rows in memory, and in the order in which it needs them."""
    x, y = (values[RANK::RANKS].split(BATCH // RANKS) for values in read(path))
    for inputs, targets in zip(x, y, strict=True):
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        optimizer.step()


def adam(model):
    return torch.optim.Adam(model.parameters(), fused=True)


@cache
def start_gloo():
    first_host = "n1" if "SLURM_PROCID" in os.environ else "127.0.0.1"
    address = f"tcp://{first_host}:29733"
    torch.distributed.init_process_group("gloo", address, rank=RANK, world_size=RANKS)


def wrapped(model, megabytes, half):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    start_gloo()
    model = DistributedDataParallel(model, bucket_cap_mb=megabytes, gradient_as_bucket_view=True)
    if half:
        model.register_comm_hook(None, fp16_compress_hook)
    return model


def ddp(model, path, megabytes, half=False):
    loop(wrapped(model, megabytes, half), adam(model), path)


def zero(model, path, megabytes, half=False):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = wrapped(model, megabytes, half)
    options = {"parameters_as_bucket_view": True, "fused": True}
    loop(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **options), path)


def limit(model, path):
    """No exchange, with both ranks busy."""
    start_gloo()
    torch.distributed.barrier()
    loop(model, adam(model), path)


def horovod(model, path, half=False):
    import horovod.torch as hvd

    hvd.init()
    compression = hvd.Compression.fp16 if half else hvd.Compression.none
    loop(model, hvd.DistributedOptimizer(adam(model), model.named_parameters(), compression), path)


def hpctrain(model, path, **settings):
    from hpctrain import DistributedTrainer

    DistributedTrainer(model, batch_size=BATCH, epochs=1, print_loss=False, **settings).fit(path)


def own_loop(model, path, **options):
    from hpctrain.optim import DistributedOptimizer

    loop(model, DistributedOptimizer(adam(model), **options), path)


def speed(folder, name, trainer, options):
    torch.manual_seed(0)
    model, calls = field_models()["MODELS"][name](), []
    model.register_forward_pre_hook(lambda *_: calls.append(time.perf_counter()))
    globals()[trainer](model, folder / "fields.h5", **options)
    assert len(calls) == STEPS
    return BATCH * (STEPS - 1 - WARM_UP) / (calls[-1] - calls[WARM_UP])


if __name__ == "__main__":
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[RANK % len(cores)]])
    torch.set_num_threads(1)
    folder = Path(sys.argv[1])
    speeds = [speed(folder, *entry) for entry in json.loads(sys.argv[2])]
    if RANK == 0:
        (folder / "speeds.json").write_text(json.dumps(speeds))
    if torch.distributed.is_initialized():  # Gloo's threads may abort a process that exits
        torch.distributed.barrier()
        os._exit(0)
