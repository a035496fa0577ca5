"""What only a real GPU can show: its kernels, streams, generator and collective library.

Each check takes the type of the device and an empty folder.
"""

from itertools import islice

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain import DistributedTrainer, load_model
from tests.gpu import models, plain

DATA = plain.fields(70, models.FEATURES, dtype=np.float64)  # The last batch is short.
SETTINGS = {"batch_size": 16, "epochs": 2, "shuffle": False, "print_loss": False, "report": False}


def made(build=models.mlp, *arguments, **options):
    torch.manual_seed(0)
    return build(*arguments, **options).double()


def weights(model):
    return torch.cat([values.detach().cpu().flatten() for values in model.parameters()]).numpy()


def trained(model, device, data=DATA, **settings):
    trainer = DistributedTrainer(model, device=device, **SETTINGS | settings)
    trainer.fit(data)
    return weights(trainer.model)


def expected(model, data=DATA):
    list(islice(plain.epochs(model, data, SETTINGS["batch_size"]), SETTINGS["epochs"]))
    return weights(model)


def training_from_a_file_equals_a_plain_loop_on_the_cpu(device, folder):
    path, model, places = plain.write(folder / "data.h5", DATA), made(), set()
    model.register_forward_hook(lambda _, __, output: places.add(output.device.type))
    assert_allclose(trained(model, device, path), expected(made()), atol=1e-8)
    assert device in places


def large_batches_are_whole_when_they_are_used(device, folder):
    """Copies of 2 MiB last long enough for a kernel that does not wait to see a part of them."""
    data, sizes = plain.fields(160, 1 << 14, dtype=np.float64), {"features": 1 << 14, "width": 4}
    found = trained(made(**sizes), device, plain.write(folder / "data.h5", data))
    assert_allclose(found, expected(made(**sizes), data), atol=1e-7)


def the_field_models_equal_a_plain_loop_on_the_cpu(device, folder):
    data = plain.fields(20, models.CHANNELS, 12, 12, dtype=np.float64)
    for kind in (models.Operator, models.UNet, models.Transformer):
        found = trained(made(kind, 12, 4, 2), device, data)
        assert_allclose(found, expected(made(kind, 12, 4, 2), data), atol=1e-6, err_msg=str(kind))


def validation_clipping_averages_and_scaling_equal_the_cpus(device, folder):
    settings = {"valid_fraction": 0.3, "metrics": ["max_error"], "clip_grad": 0.1, "ema": 0.9}
    settings |= SETTINGS | {"dtype": "float64", "shuffle": True}
    found, wanted = (DistributedTrainer(device=d, **settings).fit(DATA) for d in (device, "cpu"))
    for name in ("train_loss", "valid_loss", "valid_max_error"):
        assert_allclose(found[name], wanted[name], rtol=1e-7, err_msg=name)


def every_precision_learns_like_the_cpu(device, folder):
    def losses(**settings):
        return DistributedTrainer(**SETTINGS, lr=0.01, **settings).fit(DATA)["train_loss"]

    wanted = losses(device="cpu")
    for name in (None, "tf32", "bfloat16", "float16"):
        assert_allclose(losses(device=device, precision=name), wanted, rtol=0.05, err_msg=str(name))


def compiled_training_equals_a_plain_loop_on_the_cpu(device, folder):
    for setting in (True, "graphs"):
        found = trained(made(), device, compile=setting)
        assert_allclose(found, expected(made()), atol=1e-7, err_msg=str(setting))


def a_resumed_run_draws_the_same_random_numbers(device, folder):
    trained(made(dropout=0.5), device, epochs=1, out=folder / "run")
    resumed = trained(made(dropout=0.5), device, out=folder / "run")
    assert_allclose(resumed, trained(made(dropout=0.5), device), atol=1e-12)


def slices_repeat_their_bits(device, folder):
    first, second = (trained(made(dropout=0.5), device, slices=4) for _ in range(2))
    assert_array_equal(first, second)


def the_callers_generator_is_left_alone(device, folder):
    model, module = made(dropout=0.5), torch.get_device_module(device)
    torch.rand(1, device=device)
    before = module.get_rng_state()
    trained(model, device)
    assert module.get_rng_state().equal(before)


def a_run_predicts_the_same_on_the_cpu(device, folder):
    trainer = DistributedTrainer(device=device, dtype="float64", out=folder / "run", **SETTINGS)
    trainer.fit(DATA)
    on_cpu = load_model(folder / "run")(torch.from_numpy(DATA[0]))
    assert_allclose(trainer.predict(DATA[0]), on_cpu.detach().numpy(), atol=1e-9)


def every_exchange_equals_a_plain_loop_on_the_cpu(device, folder):
    buckets, shards = {"bucket_size": "8KiB"}, {"shard_optimizer": True}
    for way in ({}, buckets, shards, buckets | shards, {"slices": 4}):
        found = trained(made(), device, **way)
        assert_allclose(found, expected(made()), atol=1e-8, err_msg=str(way))


ON_ONE_RANK = (
    training_from_a_file_equals_a_plain_loop_on_the_cpu,
    large_batches_are_whole_when_they_are_used,
    the_field_models_equal_a_plain_loop_on_the_cpu,
    validation_clipping_averages_and_scaling_equal_the_cpus,
    every_precision_learns_like_the_cpu,
    a_resumed_run_draws_the_same_random_numbers,
    slices_repeat_their_bits,
    the_callers_generator_is_left_alone,
    a_run_predicts_the_same_on_the_cpu,
    compiled_training_equals_a_plain_loop_on_the_cpu,
)
ON_TWO_RANKS = (every_exchange_equals_a_plain_loop_on_the_cpu,)
