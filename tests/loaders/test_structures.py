"""Batches that are dicts, lists and objects, and rows of different sizes end to end."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from hpctrain import Compare, DistributedTrainer, InputError
from hpctrain.loaders.nested import map_nested
from tests.ranks import caught, on_ranks
from tests.training import assert_close, flat

QUIET = {"print_loss": False, "shuffle": False, "optimizer": "sgd", "lr": 0.1, "epochs": 2}


class Pair(NamedTuple):
    values: torch.Tensor
    name: str


@dataclass(frozen=True, slots=True)
class Frozen:
    values: torch.Tensor


class Plain:
    def __init__(self, values, other=None):
        self.values, self.other = values, other


def test_each_tensor_of_a_batch_is_cast_and_the_rest_is_kept():
    wide, seen = torch.ones(2, 3, dtype=torch.float64), []
    data_set = Plain(wide)
    made = {
        "nested": [wide, (wide, {"index": wide.long()})],
        "objects": (Pair(wide, "a"), Frozen(wide), Plain([wide], data_set)),
    }

    def objective(model, batch):
        seen.append(batch)
        return model(batch["nested"][0]).square()

    settings = {"objective": objective, "collate_fn": lambda items: made, "epochs": 1}
    DistributedTrainer(nn.Linear(3, 1), **settings).fit(range(2))
    (first, (second, numbers)), (pair, frozen, plain) = seen[0]["nested"], seen[0]["objects"]
    cast = first, second, pair.values, frozen.values, plain.values[0]
    assert {tensor.dtype for tensor in cast} == {torch.float32}
    assert (numbers["index"].dtype, pair.name, plain.other) == (torch.int64, "a", data_set)
    assert made["objects"][2].values[0] is data_set.values is wide


def test_a_batch_that_contains_itself_is_refused():
    batch = []
    batch.append(batch)
    with pytest.raises(InputError, match="Does it contain itself"):
        map_nested(torch.clone, batch)


class Atoms(nn.Linear):
    def forward(self, x, owner):
        output = super().forward(x)
        return x.new_zeros(int(owner.max()) + 1).index_add(0, owner, output[:, 0]), output[:, 1:]


def structures():
    torch.manual_seed(0)
    shapes = (((n, 3), (), (n, 3)) for n in (2, 3, 12, 20, 5))
    items = [tuple(torch.randn(shape).double() for shape in three) for three in shapes]
    return Atoms(3, 4).double(), items


def end_to_end(items):
    x, energies, forces = zip(*items, strict=True)
    owner = torch.repeat_interleave(torch.tensor([len(atoms) for atoms in x]))
    return (torch.cat(x), owner), (torch.stack(energies), torch.cat(forces))


def sum_of_means(output, target):
    return mse_loss(output[0], target[0]) + mse_loss(output[1], target[1])


def objective(model, batch):
    inputs, (energies, forces) = batch
    predicted = model(*inputs)
    return {"energy": Compare(predicted[0], energies), "forces": Compare(predicted[1], forces)}


def of_graphs(model, graphs):
    energies, forces = model(graphs.x, graphs.batch)
    return {"energy": Compare(energies, graphs.energy), "forces": Compare(forces, graphs.forces)}


def trained(**settings):
    model, items = structures()
    DistributedTrainer(model, **{"collate_fn": end_to_end} | QUIET | settings).fit(items)
    return flat(model)


def trained_on_graphs():
    from torch_geometric.data import Batch, Data

    model, items = structures()
    graphs = [Data(x=x.float(), energy=energy, forces=forces) for x, energy, forces in items]
    DistributedTrainer(model, objective=of_graphs, collate_fn=Batch.from_data_list, **QUIET).fit(
        graphs
    )
    assert graphs[0].x.dtype == torch.float32
    return flat(model)


def in_plain_pytorch():
    model, items = structures()
    model, (inputs, targets) = copy.deepcopy(model), end_to_end(items)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        sum_of_means(model(*inputs), targets).backward()
        optimizer.step()
    return flat(model)


def a_mean(model, batch):
    return sum_of_means(model(*batch[0]), batch[1])


def all_ways():
    refused = [
        caught(lambda: trained(loss=sum_of_means)),
        caught(lambda: trained(objective=a_mean)),
    ]
    return trained(objective=objective), trained_on_graphs(), refused


def test_a_mean_over_atoms_is_exact_as_a_term_and_refused_as_a_number():
    for by_objective, on_graphs, (loss, scalar) in on_ranks(2, all_ways):
        assert_close(by_objective, in_plain_pytorch())
        assert_close(on_graphs, in_plain_pytorch())
        assert "InputError: The loss returns one number" in loss
        assert "def objective(model, batch):" in loss
        assert "It has no axes. With collate_fn" in scalar


def test_such_a_loss_is_right_and_allowed_while_the_batch_stays_whole():
    assert_close(trained(loss=sum_of_means), in_plain_pytorch())
    with pytest.raises(InputError, match="The loss returns one number"):
        trained(loss=sum_of_means, batch_size=2, step_freq=3)
