"""Each trainer in the race, as its own guide would have it. Run as a program, one rank of them.

The peers get fused Adam, a core for each rank, and no logging or checkpoints.
"""

import json
import os
import resource
import sys
import time
from functools import cache
from pathlib import Path

import h5py
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

from tests.benchmarks.workloads import RANKS, WORKLOADS, loss_of, read

RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK", 0)))
SIZE = int(os.environ.get("OMPI_COMM_WORLD_SIZE", os.environ.get("PMI_SIZE", RANKS)))
CORES = os.sched_getaffinity(0)


class Rows(Dataset):
    def __init__(self, path, rows):
        self.path, self.rows, self.fields = path, rows, None

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        if self.fields is None:
            file = h5py.File(self.path)
            self.fields = file["x"], file["y"]
        return self.fields[0][row], self.fields[1][row]


def loader_of(work, path, workers, sampled=True):
    """`workers` is None for data that is already in memory."""
    data = TensorDataset(*in_memory(path)) if workers is None else Rows(path, work.rows)
    order = {"sampler": DistributedSampler(data, SIZE, RANK)} if sampled else {"shuffle": True}
    return DataLoader(
        data, work.batch // SIZE, num_workers=workers or 0, persistent_workers=bool(workers),
        worker_init_fn=lambda _: os.sched_setaffinity(0, CORES), **order,
    )  # fmt: skip


in_memory = cache(read)


def adam(parameters):
    return torch.optim.Adam(parameters, fused=True)


def loop(work, model, optimizer, loader, backward=torch.Tensor.backward):
    for epoch in range(work.epochs):
        getattr(loader.sampler, "set_epoch", id)(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            backward(mse_loss(model(x), y))
            optimizer.step()


@cache
def start_gloo():
    os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK), WORLD_SIZE=str(SIZE))
    os.environ.update(LOCAL_WORLD_SIZE=str(SIZE), GROUP_RANK="0", TORCHELASTIC_RUN_ID="race")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29732", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo")


def ddp(work, path, workers):
    start_gloo()
    model = work.model()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    loop(work, wrapped, adam(model.parameters()), loader_of(work, path, workers))
    return model


def accelerate(work, path, workers):
    from accelerate import Accelerator

    start_gloo()
    accelerator, model = Accelerator(cpu=True), work.model()
    loader = loader_of(work, path, workers, sampled=False)
    loop(work, *accelerator.prepare(model, adam(model.parameters()), loader), accelerator.backward)
    accelerator.free_memory()
    return model


def lightning(work, path, workers):
    import lightning as pl
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return adam(self.parameters())

    start_gloo()
    module = Module()
    module.net = work.model()
    pl.Trainer(
        accelerator="cpu", devices=SIZE, strategy=DDPStrategy(gradient_as_bucket_view=True),
        plugins=[TorchElasticEnvironment()], max_epochs=work.epochs, barebones=True,
    ).fit(module, loader_of(work, path, workers))  # fmt: skip
    return module.net


def horovod(work, path, workers):
    import horovod.torch as hvd

    hvd.init()
    model = work.model()
    optimizer = hvd.DistributedOptimizer(adam(model.parameters()), model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    loop(work, model, optimizer, loader_of(work, path, workers))
    return model


def limit(work, path, _):
    """This rank's share in memory, one flat parameter, fused Adam and no exchange."""
    model, (x, y) = work.model(), in_memory(path)
    flat = torch.nn.Parameter(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
    flat.grad, sizes = torch.zeros_like(flat), [p.numel() for p in model.parameters()]
    pieces = zip(model.parameters(), flat.data.split(sizes), flat.grad.split(sizes), strict=True)
    for parameter, values, gradient in pieces:
        parameter.data, parameter.grad = values.view_as(parameter), gradient.view_as(parameter)
    optimizer = adam([flat])
    for _ in range(work.epochs):
        order = torch.randperm(work.rows)[: work.rows // SIZE]
        for batch in zip(*(v[order].split(work.batch // SIZE) for v in (x, y)), strict=True):
            flat.grad.zero_()
            mse_loss(model(batch[0]), batch[1]).backward()
            optimizer.step()
    return model


def hpctrain(work, path, options):
    from hpctrain import DistributedTrainer

    options = dict(options or {})
    own = options.pop("own_module", False) or not work.widths
    model = {"model": work.model()} if own else {"hidden": work.widths[1:-1]}
    trainer = DistributedTrainer(**model, batch_size=work.batch, epochs=work.epochs, **options)
    trainer.fit(path)
    return trainer.model


def race(folder, entries):
    """The whole call is timed, after one short call that pays for imports and start-up."""
    results, warm = [], set()
    if entries[0][0] != "hpctrain" and len(CORES) >= SIZE:
        os.sched_setaffinity(0, sorted(CORES)[RANK::SIZE])
    torch.set_num_threads(max(1, len(CORES) // SIZE))
    for trainer, name, option in entries:
        work, path, run = WORKLOADS[name], folder / f"{name}.h5", globals()[trainer]
        if trainer not in warm:
            warm.add(trainer)
            run(WORKLOADS["small"]._replace(rows=1024), folder / "warm-up.h5", option)
        if trainer != "hpctrain" and option is None:
            in_memory(path)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        started = time.perf_counter()
        model = run(work, path, option)
        speed = work.rows * work.epochs / (time.perf_counter() - started)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        results.append({"speed": speed, "loss": loss_of(model, path), "memory": peak})
    return results


if __name__ == "__main__":
    found = race(Path(sys.argv[1]), json.loads(sys.argv[2]))
    if RANK == 0:
        Path(sys.argv[1], "results.json").write_text(json.dumps(found))
