"""Plain, overlapped and sharded exchanges against plain PyTorch, in float64."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, InputError
from hpctrain.distributed.horovod_backend import HorovodChannel, import_horovod
from hpctrain.distributed.select_backend import start_backend
from hpctrain.distributed.startup import join
from hpctrain.parallel.optimizer_shards import ELEMENTWISE
from tests.parallel import awkward
from tests.parallel.awkward import Awkward, Layers, made
from tests.ranks import caught, on_ranks
from tests.training import assert_close, flat, in_order, plain_loop, regression, summary

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = regression(27)  # in batches of 8, the last leaves two of five ranks without a row
BACKENDS = ("horovod", "mpi", "torch")
WAYS = {
    "plain": {"shard_optimizer": False},
    "overlapped": {"shard_optimizer": False, "bucket_size": 1500},
    "sharded": {"shard_optimizer": True},
    "both": {"shard_optimizer": True, "bucket_size": 1500},
}
MODELS = (
    awkward.Recomputed,
    awkward.Scripted,
    awkward.Transformed,
    awkward.Recurrent,
    awkward.Viewing,
    awkward.Copying,
)
TORCH_OPTIMIZERS = {kind.__name__: kind for kind in ELEMENTWISE[1:]} | {
    "momentum": partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
    "amsgrad": partial(torch.optim.Adam, amsgrad=True),
    "fused": partial(torch.optim.AdamW, fused=True),
}
QUIET = {"batch_size": 8, "epochs": 2, "shuffle": False, "print_loss": False, "report": False}
ONE_STEP = {"batch_size": 27, "epochs": 1}


def trained(model, data=(X, Y), **settings):
    settings = QUIET | ({} if "optimizer" in settings else {"lr": 0.01}) | settings
    DistributedTrainer(model, **settings).fit(data)
    assert {type(parameter) for parameter in model.parameters()} <= {nn.Parameter}
    return flat(model.cpu())


def plain(model, batches=None, kind=torch.optim.Adam, **options):
    batches = batches or in_order((X, Y), 8, 2)
    return plain_loop(model, kind(model.parameters(), lr=0.01), batches, **options)


def state_of(optimizer):
    states = optimizer.state_dict()["state"]
    entries = {(n, k): v for n in sorted(states) for k, v in sorted(states[n].items())}
    return flat(entries) if entries else []


def in_two_fits(kind, **settings):
    model = made(Layers)
    optimizer = kind(model.parameters(), lr=0.01)
    for _ in range(2):
        trained(model, optimizer=optimizer, epochs=1, **settings)
    return flat(model), state_of(optimizer)


def after_an_error(way):
    """The optimizer's state, when a fit has failed in its fourth step."""
    model = made(Layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    spoiled = np.where(np.arange(27)[:, None] == 25, np.nan, Y)
    caught(partial(trained, model, (X, spoiled), optimizer=optimizer, **way))
    return state_of(optimizer)


def with_a_late_hook(way):
    """Only ranks with rows get it."""
    model = made(Layers)
    model.register_forward_pre_hook(lambda m, _: m.last.bias.register_hook(torch.clone) and None)
    return trained(model, parallel_processes=1, **way)


def with_unfreezing(way):
    model = made(Layers)
    model.middle.requires_grad_(False)

    def unfreeze_and_move(model):
        model.middle.requires_grad_()
        model.first.weight.data = model.first.weight.data.clone()

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return trained(model, optimizer=optimizer, after_update=unfreeze_and_move, **way)


def hooked():
    model = made(Layers)
    model.middle.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


def moving_between_ways(out):
    for epoch, way in enumerate(("both", "plain", "sharded", "overlapped", "both"), 1):
        weights = trained(made(Awkward), out=out, epochs=epoch, **WAYS[way])
    return weights


def resumed_and_not(out, **settings):
    """In float32, where any other order of a sum would show."""
    data, settings = (X.astype("f4"), Y.astype("f4")), settings | {"clip_grad": 0.1}
    trained(made(Layers).float(), data, out=out, epochs=1, **settings)
    resumed = trained(made(Layers).float(), data, out=out, epochs=3, **settings)
    return resumed, trained(made(Layers).float(), data, epochs=3, **settings)


def failing_in_backward(way):
    model, calls = made(Layers), []

    def fail(_):
        calls.append(None)
        if len(calls) == 3 and join().rank == 1:
            raise ValueError("no luck")

    model.first.register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
    return caught(partial(trained, model, **way))


def drifting(way):
    model = made(Layers)
    model.first.register_forward_pre_hook(lambda m, x: m.bias.data.add_(x[0].sum()) is None or None)
    return caught(partial(trained, model, **way))


def horovods_own_moves():
    """GPUs take this way, and CPUs do not."""
    group = join()
    backend = start_backend("horovod", group)
    channel, values = HorovodChannel(group, import_horovod()), torch.arange(4.0 * group.size)
    channel.reduce_scatter(values)().wait()
    channel.all_gather(values)().wait()
    backend.close()
    return values.numpy()


def all_cases(folder):
    found, size = {}, join().size
    for (name, way), backend in product(WAYS.items(), BACKENDS):
        found[name, backend] = trained(made(Awkward), backend=backend, clip_grad=0.3, **way)
    for name, way in WAYS.items():
        way = way | {"backend": "mpi"}
        found[name, "step_freq"] = trained(made(Awkward), step_freq=2, batch_size=4, **way)
        found[name, "idle"] = trained(made(Awkward), parallel_processes=1, **way)
        spoiled = np.where(np.arange(27)[:, None] == 9, np.nan, Y)
        found[name, "skip"] = trained(made(Layers), (X, spoiled), on_nonfinite="skip", **way)
        found[name, "unfreezing"] = with_unfreezing(way)
        found[name, "hook"] = trained(hooked(), clip_grad=0.3, **way)
        found[name, "late hook"], found[name, "state"] = with_a_late_hook(way), after_an_error(way)
        found[name, "clamping"] = trained(made(awkward.Clamping), batch_size=9, **way)
        found[name, "ema"] = trained(made(Layers), ema=0.5, **way)
        mlp = DistributedTrainer(dtype="float64", **QUIET | way)
        mlp.fit((X, Y))
        found[name, "mlp"] = flat(mlp.model)
        if size > 1:
            found[name, "error"], found[name, "drift"] = failing_in_backward(way), drifting(way)
    both = WAYS["both"] | {"backend": "mpi"}
    found |= {kind: trained(made(kind), **both) for kind in MODELS}
    found |= {name: in_two_fits(kind, **both) for name, kind in TORCH_OPTIMIZERS.items()}
    found["moving"] = moving_between_ways(folder / "moving")
    for name in ("overlapped", "both"):
        found[name, "bits"] = resumed_and_not(folder / name, **WAYS[name])
    for kind, name in product(("float16", "bfloat16"), WAYS):
        for backend in BACKENDS if name == "overlapped" else ["mpi"]:
            found[name, kind, backend] = compressed(kind, backend=backend, **WAYS[name])
    if size > 1:
        found["outside"] = caught(partial(trained, made(awkward.OutsideTorch), **both))
        found["horovod"] = horovods_own_moves()
    return found


def compressed(kind, **settings):
    """The step and loss from gradients far beyond float16's range."""
    model = made(Layers)
    trainer = DistributedTrainer(
        model, optimizer="sgd lr=1e-9", compression=kind, **QUIET | ONE_STEP | settings
    )
    loss = trainer.fit((X, 1e8 * Y))["train_loss"][0]
    return flat(model) - flat(made(Layers)), loss


@pytest.fixture(scope="module", params=[1, 2, pytest.param(5, marks=pytest.mark.long)])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchanges")
    everyone = on_ranks(request.param, all_cases, folder, timeout=400)
    return everyone, folder


def of_all(run, *key):
    return [found[key if len(key) > 1 else key[0]] for found in run[0]]


def assert_all_equal(run, key, expected):
    first, *others = of_all(run, *key)
    assert_close(first, expected, 1e-9)
    for theirs in others:
        np.testing.assert_array_equal(theirs, first)


def test_every_way_on_every_backend_is_plain_pytorch(run):
    expected = plain(made(Awkward), clip=0.3)
    for key in product(WAYS, BACKENDS):
        assert_all_equal(run, key, expected)


def test_accumulation_idle_ranks_skips_and_hooks(run):
    batches = in_order((X, Y), 8, 2)
    expected = {
        "step_freq": plain(made(Awkward)),
        "idle": plain(made(Awkward)),
        "skip": plain(made(Layers), [b for number, b in enumerate(batches) if number % 4 != 1]),
        "hook": plain(hooked(), clip=0.3),
        "late hook": plain(made(Layers)),
        "clamping": plain(made(awkward.Clamping), in_order((X, Y), 9, 2)),
        "state": run[0][0]["plain", "state"],
        "ema": run[0][0]["plain", "ema"],
        "mlp": run[0][0]["plain", "mlp"],
    }
    for way, case in product(WAYS, expected):
        assert_all_equal(run, (way, case), expected[case])


def test_unfreezing_and_moved_parameters(run):
    model, (first, *rest) = made(Layers), in_order((X, Y), 8, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model.middle.requires_grad_(False)
    plain_loop(model, optimizer, [first])
    model.middle.requires_grad_()
    expected = plain_loop(model, optimizer, rest)
    for way in WAYS:
        assert_all_equal(run, (way, "unfreezing"), expected)


@pytest.mark.parametrize("kind", MODELS)
def test_weights_are_there_however_a_model_reads_them(run, kind):
    assert_all_equal(run, [kind], plain(made(kind)))


def test_each_optimizer_ends_with_its_whole_state(run):
    for name, kind in TORCH_OPTIMIZERS.items():
        model = made(Layers)
        optimizer = kind(model.parameters(), lr=0.01)
        expected = plain_loop(model, optimizer, in_order((X, Y), 8, 2))
        for weights, state in of_all(run, name):
            assert_close(weights, expected, 1e-9)
            assert_close(state, state_of(optimizer), 1e-9)


def test_a_run_moves_between_the_ways_and_to_one_rank(run):
    assert_all_equal(run, ["moving"], plain(made(Awkward), in_order((X, Y), 8, 5)))
    further = trained(made(Awkward), out=run[1] / "moving", epochs=6)
    assert_close(further, plain(made(Awkward), in_order((X, Y), 8, 6)), 1e-9)


def test_a_resumed_run_has_the_same_bits(run):
    for way in ("overlapped", "both"):
        np.testing.assert_array_equal(*run[0][0][way, "bits"])
        if len(run[0]) > 1:
            facts = summary(run[1] / way)
            assert "overlapped" in facts["exchange"] and 0 <= facts["hidden_exchange"] <= 1
            assert ("sharded" in facts["exchange"]) == (way == "both")


def test_compression_rounds_the_gradients_and_nothing_else(run):
    model = made(Layers)
    loss = nn.functional.mse_loss(model(torch.tensor(X)), torch.tensor(1e8 * Y))
    step = -1e-9 * flat(dict(enumerate(torch.autograd.grad(loss, list(model.parameters())))))
    for key in (key for key in run[0][0] if isinstance(key, tuple) and len(key) == 3):
        (ours, our_loss), *others = of_all(run, *key)
        error = np.linalg.norm(ours - step) / np.linalg.norm(step)
        rounding = torch.finfo(getattr(torch, key[1])).eps
        assert (rounding / 20 < error < rounding) if others else error < 1e-12, key
        assert our_loss == pytest.approx(loss.item(), rel=1e-14)
        assert all((theirs == ours).all() for theirs, _ in others)


def test_faults_end_all_ranks_with_their_cause(run):
    for found in run[0] if len(run[0]) > 1 else ():
        for way in WAYS:
            assert "no luck" in found[way, "error"]
            assert "drifted apart, in first.bias" in found[way, "drift"]
        assert "set shard_optimizer to false" in found["outside"]
        assert_close(found["horovod"], len(run[0]) * np.arange(4 * len(run[0])))


def test_an_optimizer_that_cannot_be_sharded_is_refused():
    model = made(Layers)
    with pytest.raises(InputError, match="cannot divide this Adafactor"):
        trained(model, optimizer=torch.optim.Adafactor(model.parameters()), shard_optimizer=True)
    optimizer = torch.optim.Adam(model.parameters())
    trained(model, optimizer=optimizer, schedule="cosine", shard_optimizer=True)
    optimizer.step = partial(optimizer.step)
    with pytest.raises(InputError, match="cannot divide this Adam"):
        trained(model, optimizer=optimizer, shard_optimizer=True)
    with pytest.raises(InputError, match="share their memory"):
        trained(made(awkward.SharingMemory), shard_optimizer=True, device="cpu")


def on_gpus():
    settings = {"backend": "mpi", "clip_grad": 0.3}  # MPI lets ranks share one
    return [trained(made(Layers), **settings, **way) for way in WAYS.values()]


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.main_on_ranks
def test_every_way_on_gpus():
    for weights in on_ranks(2, on_gpus)[0]:
        assert_close(weights, plain(made(Layers), clip=0.3), 1e-9)
