"""What the setting precision does to an accelerator's arithmetic."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hpctrain import DistributedTrainer
from hpctrain.cluster.arithmetic import arithmetic
from tests.simulation import on_device

PRODUCTS, CONVOLUTIONS = torch.backends.cuda.matmul, torch.backends.cudnn


def switches():
    return PRODUCTS.allow_tf32, CONVOLUTIONS.allow_tf32


@pytest.mark.parametrize(
    ("precision", "device", "by_the_caller", "expected"),
    [
        (None, "cuda", False, (False, False)),
        ("tf32", "cuda", False, (True, True)),
        (None, "cuda", True, (True, True)),
        ("tf32", "cpu", False, (False, True)),
    ],
)
def test_tf32_is_on_only_if_asked_for(request, precision, device, by_the_caller, expected):
    request.addfinalizer(lambda: setattr(PRODUCTS, "allow_tf32", False))
    PRODUCTS.allow_tf32 = by_the_caller
    with pytest.raises(ZeroDivisionError), arithmetic(precision, torch.device(device)):
        assert switches() == expected
        _ = 1 / 0
    assert switches() == (by_the_caller, True)


class Spectral(nn.Conv1d):
    def forward(self, x):
        return checkpoint(self.filtered, x, use_reentrant=False, preserve_rng_state=False)

    def filtered(self, x):
        return torch.fft.irfft(torch.fft.rfft(super().forward(x))[..., :3], n=x.shape[-1])


def trained_in_each_precision():
    x = np.random.default_rng(0).normal(size=(16, 2, 6)).astype(np.float32)
    seen, predictions = set(), []
    for precision in (None, "tf32", "bfloat16", "float16"):
        torch.manual_seed(0)
        model = Spectral(2, 2, 1)
        model.register_forward_pre_hook(lambda *_, p=precision: seen.add((p, switches())))
        trainer = DistributedTrainer(model, precision=precision, epochs=1)
        trainer.fit((x, x))
        predictions.append(trainer.predict(x))
    return seen, switches(), predictions


def test_a_job_sets_the_switches_and_transforms_in_float32():
    seen, afterwards, (exact, *others) = on_device(trained_in_each_precision)
    assert seen == {(p, (p == "tf32",) * 2) for p in (None, "tf32", "bfloat16", "float16")}
    assert afterwards == (False, True)
    for rounded in others:
        np.testing.assert_allclose(rounded, exact, atol=0.03)
    assert not np.array_equal(others[1], exact)
