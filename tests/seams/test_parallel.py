"""The contract of `Parallel`, for every implementation, against plain PyTorch in float64."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain.distributed.backends import Backend
from hpctrain.distributed.group import Group
from hpctrain.distributed.select_backend import start_backend
from hpctrain.distributed.startup import join
from hpctrain.optim.soap import Soap
from hpctrain.parallel.buckets import BucketExchange, Bucketing
from hpctrain.parallel.divided import DividedExchange
from hpctrain.parallel.exchange import GradientExchange
from hpctrain.parallel.model_shards import ModelShards
from hpctrain.parallel.own_loop_overlap import OwnLoopExchange
from hpctrain.parallel.parallel import Parallel
from hpctrain.parallel.sharded import ShardedExchange
from hpctrain.parallel.slice_sums import Slicing
from tests.ranks import on_ranks

# An implementation, the number of ranks, and whether a step is cut into slices.
CASES = [
    (GradientExchange, 1, False),
    (GradientExchange, 1, True),
    (GradientExchange, 3, False),
    (BucketExchange, 3, False),
    (BucketExchange, 3, True),
    (ShardedExchange, 3, False),
    (ShardedExchange, 3, True),
    (DividedExchange, 3, False),
    (DividedExchange, 3, True),
    (OwnLoopExchange, 3, False),
]
MICRO_BATCHES = 6
ROWS = [12, 12, 9, 2, 12, 12, 12]  # of each step. Two rows leave two of three ranks without any.
UNFREEZE_AFTER, SAVE_AFTER, EDIT_AFTER = 2, 4, 5


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.frozen, self.last = nn.Linear(5, 40), nn.Linear(40, 40), nn.Linear(40, 1)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("offset", torch.rand(1))
        self.double().frozen.requires_grad_(False)

    def forward(self, x):
        return self.last(self.frozen(self.first(x).tanh()).tanh()) + self.offset


def optimizer_for(model, is_soap):
    """Weight decay would move an unused parameter that was given zeros for a gradient."""
    if is_soap:
        return Soap(model.parameters(), lr=0.01, weight_decay=0.1, max_side=0, eps=1e-3)
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def rows_of(step):
    return torch.from_numpy(np.random.default_rng(step).normal(size=(ROWS[step - 1], 6)))


def summed_loss(model, rows):
    return (model(rows[:, :5]) - rows[:, 5:]).square().sum()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()


def state_of(optimizer):
    state = optimizer.state_dict()["state"]
    values = (state[number][key] for number in sorted(state) for key in sorted(state[number]))
    return flat(map(torch.as_tensor, values))


def edit(model, optimizer):
    model.first.weight.detach().mul_(0.5)
    optimizer.state[model.last.weight]["exp_avg"].neg_()


@cache
def plain_pytorch(is_soap):
    model = Model(seed=0)
    optimizer, seen = optimizer_for(model, is_soap), {"stats": [], "norms": []}
    for step in range(1, len(ROWS) + 1):
        rows = rows_of(step)
        optimizer.zero_grad()
        (loss := summed_loss(model, rows)).backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        seen["stats"].append([loss.item(), len(rows), step])
        seen["norms"].append(np.linalg.norm(flat(gradients)))
        if step == 1:
            seen["sums"] = flat(gradients)
        for gradient in gradients:
            gradient /= len(rows)
        optimizer.step()
        if step == UNFREEZE_AFTER:
            seen["weights between steps"] = flat(model.parameters())
            model.frozen.requires_grad_()
        if step == SAVE_AFTER:
            seen["saved"] = np.concatenate([flat(model.parameters()), state_of(optimizer)])
        if step == EDIT_AFTER:
            edit(model, optimizer)
    return seen | {"weights": flat(model.parameters())}


class Rank:
    """One rank's side of the same training, through the declared type alone."""

    def __init__(self, backend, kind, has_slices):
        self.group, self.has_slices = backend.group, has_slices
        self.model = Model(seed=self.group.rank)
        kind.place(self.model, torch.device("cpu"), self.group)
        self.optimizer = optimizer_for(self.model, kind is DividedExchange)
        each = MICRO_BATCHES // self.group.size
        of_ranks = [range(start, start + each) for start in range(0, MICRO_BATCHES, each)]
        self.mine = of_ranks[self.group.rank]
        options = {"slicing": Slicing(MICRO_BATCHES, of_ranks)} if has_slices else {}
        if kind is not GradientExchange:
            options["bucketing"] = Bucketing(4096, overlaps=True)
        if kind is ShardedExchange:
            options |= {"optimizers": [self.optimizer], "may_run_ahead": True}
        if kind is DividedExchange:
            options["optimizers"] = [self.optimizer]
        self.parallel = kind(list(self.model.parameters()), backend, stats=2, **options)

    def evaluate(self, rows, step=0, fails=False):
        parallel, loss, count = self.parallel, torch.zeros((), dtype=torch.float64), 0
        parallel.admit_unfrozen()
        parallel.start()
        for number in self.mine:
            if self.has_slices and number != self.mine[0]:
                parallel.end_slice()
            if len(part := rows.tensor_split(MICRO_BATCHES)[number]):
                total = summed_loss(self.model, part)
                parallel.before_backward(is_last=number == self.mine[-1])
                total.backward()
                loss, count = loss + total.detach(), count + len(part)
        if fails:
            parallel.abandon()
        else:
            parallel.collect()
        if step:
            assert parallel.has_gradients() == bool(count)
        return parallel.finish([loss, count], also=torch.tensor([step], dtype=torch.float64))

    def train(self):
        parallel, model, seen = self.parallel, self.model, {"stats": [], "norms": []}
        with parallel.stepping():
            for step in range(1, len(ROWS) + 1):
                rows = rows_of(step)
                if step == 3:  # Neither of these evaluations may leave a trace.
                    self.evaluate(rows, fails=self.group.rank == self.group.size - 1)
                    self.evaluate(rows.index_fill(0, torch.tensor(0), math.nan))
                    seen["norm with a NaN"] = parallel.norm()
                seen["stats"].append(self.evaluate(rows, step))
                seen["norms"].append(parallel.norm())
                if step == 1:
                    seen["sums"] = flat(parallel.sums().values())
                parallel.update([self.optimizer], 1 / len(rows))
                self.between_steps(step, seen)
        seen["is soap"] = isinstance(self.optimizer, Soap)
        seen["are plain"] = all(type(p) is nn.Parameter for p in model.parameters())
        return seen | {"weights": flat(model.parameters())}

    def between_steps(self, step, seen):
        parallel, model, optimizer = self.parallel, self.model, self.optimizer
        if step == UNFREEZE_AFTER:
            with parallel.whole_weights():
                seen["weights between steps"] = flat(model.parameters())
                model.frozen.requires_grad_()
        if step == SAVE_AFTER:
            with parallel.whole_state():
                if self.group.rank == 0:
                    seen["saved"] = np.concatenate([flat(model.parameters()), state_of(optimizer)])
        if step == EDIT_AFTER:
            with parallel.whole_state(everywhere=True):
                edit(model, optimizer)


def train_all(backend=None):
    backend = backend or start_backend("mpi", join())
    cases = [case for case in CASES if case[1] == backend.group.size]
    return {case: Rank(backend, case[0], case[2]).train() for case in cases}


@cache
def results_on(ranks):
    if ranks == 1:
        return [train_all(Backend("mpi", Group()))]
    return on_ranks(ranks, train_all)


def case_name(case):
    kind, ranks, has_slices = case
    return f"{kind.__name__}-{ranks}-{'slices' if has_slices else 'whole'}"


@pytest.fixture(params=CASES, ids=case_name)
def ranks(request):
    """What each rank has seen."""
    return [results[request.param] for results in results_on(request.param[1])]


def assert_as_in_plain_pytorch(ranks, key):
    for seen in ranks:
        expected = plain_pytorch(seen["is soap"])[key]
        np.testing.assert_allclose(seen[key], expected, rtol=1e-10, atol=1e-12)


def implementations(kind):
    return {one for sub in kind.__subclasses__() for one in (sub, *implementations(sub))}


def test_every_implementation_is_tested():
    """`ModelShards` is tested in tests/sharding, as it cannot keep this contract.

    No rank has its whole weights, sums or state, and a rank that has failed cannot `abandon`.
    """
    assert implementations(Parallel) == {ModelShards, *(kind for kind, _, _ in CASES)}


def test_the_stats_are_summed_and_what_is_also_read_is_not(ranks):
    assert_as_in_plain_pytorch(ranks, "stats")


def test_the_sums_and_their_norm_are_those_of_all_rows(ranks):
    assert_as_in_plain_pytorch(ranks, "sums")
    assert_as_in_plain_pytorch(ranks, "norms")


def test_one_ranks_nan_reaches_the_norm_of_all(ranks):
    assert not any(math.isfinite(seen["norm with a NaN"]) for seen in ranks)


def test_the_weights_are_whole_when_asked_for(ranks):
    assert_as_in_plain_pytorch(ranks, "weights between steps")


def test_rank_0_has_the_whole_state_for_a_save(ranks):
    assert_as_in_plain_pytorch(ranks[:1], "saved")


def test_all_ranks_end_with_the_same_plain_weights(ranks):
    """After a failed rank, a skipped step, idle ranks, unfreezing, a save and an edit."""
    assert_as_in_plain_pytorch(ranks, "weights")
    assert len({seen["weights"].tobytes() for seen in ranks}) == 1
    assert all(seen["are plain"] for seen in ranks)


def test_slices_give_the_same_bits_on_any_ranks():
    cases = [case for case in CASES if case[2] and case[0] is not DividedExchange]  # with Adam
    weights = [results_on(case[1])[0][case]["weights"] for case in cases]
    assert len({one.tobytes() for one in weights}) == 1
