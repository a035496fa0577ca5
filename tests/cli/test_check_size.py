"""The check says from shapes alone whether a model fits, and which setting would make it."""

import io
import os
import re
from contextlib import redirect_stdout

import psutil
import torch
from torch import nn

from hpctrain.cli.main import main
from tests.cli.test_check import verdicts
from tests.ranks import on_ranks
from tests.training import flags, uneven_shards


class Block(nn.Linear):
    pass


def blocks(width, depth):
    with torch.device("meta"):
        inner = (Block(width, width, bias=False) for _ in range(depth))
        return nn.Sequential(nn.Linear(3, width), *inner, nn.Linear(width, 2))


def checked(data, gib_for_each_rank, ranks, **settings):
    limit = psutil.Process().memory_info().rss + ranks * gib_for_each_rank * 2**30
    os.environ["SLURM_MEM_PER_NODE"] = str(int(limit) >> 20)
    try:
        with redirect_stdout(io.StringIO()) as output:
            return main(["check", *flags(train=data, backend="mpi", **settings)]), output.getvalue()
    finally:
        del os.environ["SLURM_MEM_PER_NODE"]


def of_blocks(width, depth):
    return {"model": f"{__name__}:blocks", "model_args": [f"width={width}", f"depth={depth}"]}


def check_on_two(data):
    # 256 MiB of weights, so 1 GiB with Adam, 768 MiB with half of its state, and 520 MiB sharded.
    large = of_blocks(1024, 64)
    return [
        checked(data, 0.985, 2, **large),
        checked(data, 0.75, 2, **large),
        checked(data, 0.25, 2, **large, shard_model="Block"),
        checked(data, 1, 2, **of_blocks(8, 2), shard_model="Block", valid_fraction=0.2,
                out=data.parent / "run"),
    ]  # fmt: skip


def test_the_check_names_the_setting_that_would_fit_and_rehearses_a_sharded_model(tmp_path):
    found, _ = on_ranks(2, check_on_two, uneven_shards(tmp_path / "data"))
    statuses, outputs = zip(*found, strict=True)
    assert statuses == (2, 2, 2, 0)
    assert re.search(r"least 1(\.0+)? GiB.*--shard_optimizer true, which makes it 76", outputs[0])
    assert "not enough. Set --shard_model Block, which makes it 52" in outputs[1]
    assert "--shard_model Block on 6 ranks" in outputs[2]
    assert "Steps" not in verdicts(outputs[2])
    assert verdicts(outputs[3])["Steps"] == "ok" and "fails" not in outputs[3]


def test_a_model_that_no_machine_holds_is_never_allocated(tmp_path):
    data = uneven_shards(tmp_path / "data")
    for settings in ({"hidden": [2**22] * 5}, of_blocks(2**22, 4)):  # 256 TiB of weights
        status, output = checked(data, 1, 1, **settings)
        assert (status, verdicts(output)["Model size"]) == (2, "FAIL")
    assert "Neither shard_optimizer nor shard_model would make it fit" in output
