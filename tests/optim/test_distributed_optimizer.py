"""DistributedOptimizer in a user's own loop, against plain PyTorch on one process."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import InputError
from hpctrain.optim import DistributedOptimizer
from tests.ranks import caught, on_ranks
from tests.training import assert_close, flat, regression, small_net

X, Y = map(torch.as_tensor, regression(7))


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.real = nn.Parameter(torch.ones(1))
        self.weight = nn.Parameter(torch.full((3, 2), 0.5 + 0.25j, dtype=torch.complex64))

    def forward(self, x):
        return (x.to(torch.complex64) @ self.weight + self.real).abs().double()


class HalfLayer(nn.Linear):
    def forward(self, x):
        return super().forward(x.bfloat16()).double()


class TwoHeads(nn.Module):
    """Only the first row uses the second head, and no row the third."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(3, 2).double() for _ in range(3))

    def forward(self, x):
        first = (x == X[0].to(x.device)).all(1, keepdim=True)
        return self.heads[0](x) + first * self.heads[1](x) if first.any() else self.heads[0](x)


def unfrozen_at_step_3(model, step):
    model[0].requires_grad_(step >= 3)


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, lr=0.1, initial_accumulator_value=0.5)


def decaying(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.5)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


# The model, the optimizer, what happens before each step, and the tolerance.
CASES = {
    "settings survive": (small_net, adagrad, None, 1e-12),
    "complex": (Complex, sgd, None, 1e-5),
    "bfloat16": (lambda: HalfLayer(3, 2).bfloat16(), sgd, None, 0.05),
    "unused heads": (TwoHeads, decaying, None, 1e-12),
    "unfrozen": (small_net, sgd, unfrozen_at_step_3, 1e-12),
}
# The rows of ranks 0 and 1 in each step: unequal, then with one dry, then with both.
STEPS = [([0, 1, 2], [3]), ([4], [5]), ([6], []), ([], []), ([0], [1, 2]), ([3, 4], [5, 6])]


def train(name, rank=None, **options):
    make_model, make_optimizer, before_step, _ = CASES[name]
    torch.manual_seed(rank or 0)  # so that only a broadcast makes the ranks agree
    model = make_model()
    if before_step:
        before_step(model, 0)
    optimizer = make_optimizer(model.parameters())
    if rank is not None:
        optimizer = DistributedOptimizer(optimizer, model.named_parameters(), **options)
    for step, of_ranks in enumerate(STEPS):
        if before_step:
            before_step(model, step)
        rows = [*of_ranks[0], *of_ranks[1]] if rank is None else [*of_ranks, [0]][rank]
        optimizer.zero_grad()
        if rows:
            nn.functional.mse_loss(model(X[rows]), Y[rows]).backward()
        if rank is not None:
            optimizer.step(count=len(rows))
        elif rows:
            optimizer.step()
    return flat(model), {parameter.dtype for parameter in model.parameters()}


def one_weight(**options):
    weight = nn.Parameter(torch.zeros(1))
    return weight, DistributedOptimizer(torch.optim.SGD([weight], lr=1.0), **options)


def clipped(rank, **options):
    weight, optimizer = one_weight(**options)
    (weight * [3.0, -1.0, 9.0][rank]).sum().backward()
    optimizer.synchronize(1)
    nn.utils.clip_grad_norm_([weight], 1.0)
    optimizer.step()
    return weight.item()


def with_loss_scaling(rank, **options):
    (weight, optimizer), scaler, trace = one_weight(**options), torch.amp.GradScaler("cpu", 8.0), []
    for slope in (float("inf") if rank == 1 else 1.0, 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        optimizer.synchronize(1)
        scaler.step(optimizer)
        scaler.update()
        trace.append((weight.item(), scaler.get_scale()))
    return trace


def state_of_rank_0(rank, **options):
    model = small_net()
    inner = sgd(model.parameters())
    if rank == 0:
        model(X).sum().backward()
        inner.step()
        inner.param_groups[0]["lr"] = 0.001
    before = flat(model)
    optimizer = DistributedOptimizer(inner, model.named_parameters(), **options)
    momentum = flat({p: state["momentum_buffer"] for p, state in optimizer.state.items()})
    return optimizer.param_groups[0]["lr"], momentum, flat(model), before


def run_everything():
    from mpi4py import MPI

    rank, results = MPI.COMM_WORLD.rank, {}
    for backend in ("horovod", "mpi", "torch"):
        options = {"backend": backend, "parallel_processes": 2}  # the third rank's rows never count
        results[backend] = {name: train(name, rank, **options) for name in CASES} | {
            work.__name__: work(rank, **options)
            for work in (clipped, with_loss_scaling, state_of_rank_0)
        }
    different = small_net(outputs=2 + (rank == 2))
    results["different"] = caught(lambda: DistributedOptimizer(sgd(different.parameters())))
    part = MPI.COMM_WORLD.Split(rank < 2)
    results["on a part"] = train("settings survive", rank, comm=part) if rank < 2 else None
    results["default backends"] = one_weight()[1].backend, one_weight(comm=part)[1].backend
    return results


@pytest.fixture(scope="module")
def of_ranks():
    return on_ranks(3, run_everything)


@pytest.fixture(params=["horovod", "mpi", "torch"])
def results(request, of_ranks):
    return [results[request.param] for results in of_ranks]


@pytest.mark.parametrize("name", CASES)
def test_ranks_equal_plain_pytorch_on_the_joined_batches(results, name):
    expected, dtypes = train(name)
    assert_close(results[0][name][0], expected, CASES[name][3])
    for other in results:
        np.testing.assert_array_equal(other[name][0], results[0][name][0])
        assert other[name][1] == dtypes


def test_one_rank_needs_no_mpi():
    model, reference = small_net(), small_net()
    optimizers = DistributedOptimizer(adagrad(model.parameters())), adagrad(reference.parameters())
    for net, optimizer in zip((model, reference), optimizers, strict=True):
        net(X).square().mean().backward()
        optimizer.step()
    np.testing.assert_array_equal(flat(model), flat(reference))


def test_clipping_comes_after_the_reduction(results):
    assert [found["clipped"] for found in results] == pytest.approx([-1.0] * 3, abs=1e-5)


def test_an_overflow_on_one_rank_skips_the_step_on_all(results):
    assert [found["with_loss_scaling"] for found in results] == [[(0, 4), (-1, 4)]] * 3


def test_every_rank_gets_the_rate_and_momentum_of_rank_0(results):
    _, momentum, _, weights_before = results[0]["state_of_rank_0"]
    for found in results:
        np.testing.assert_equal(found["state_of_rank_0"][:3], (0.001, momentum, weights_before))


def test_models_that_differ_are_refused_on_every_rank(of_ranks):
    assert all(
        "InputError: The models differ between ranks: rank 2" in r["different"] for r in of_ranks
    )


def test_a_callers_communicator_is_used_with_mpi(of_ranks):
    assert_close(of_ranks[1]["on a part"][0], train("settings survive")[0])
    assert of_ranks[0]["default backends"] == ("horovod", "mpi")


def test_a_scheduler_takes_the_wrapper_without_a_warning():
    with warnings.catch_warnings(action="error"):
        weight, optimizer = one_weight()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step(count=1)
            scheduler.step()
    assert (weight.item(), optimizer.optimizer.param_groups[0]["lr"]) == pytest.approx((-1.1, 0.01))


def test_closures_and_sparse_gradients_are_refused():
    with pytest.raises(InputError, match="LBFGS needs a closure"):
        DistributedOptimizer(torch.optim.LBFGS(small_net().parameters()))
    table = nn.Embedding(4, 2, sparse=True)
    optimizer = DistributedOptimizer(sgd(table.parameters()))
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(InputError, match="sparse=False"):
        optimizer.step(count=1)
