"""On a GPU, each read of a value waits for all queued work. So a step may read only once."""

import traceback

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hpctrain import Compare, DistributedTrainer, InputError
from tests.ranks import on_ranks
from tests.training import regression, small_net

X, Y = regression(48)
LABELS = (Y[:, 0] > 0).astype(int)
READS = {
    "item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__float__", "__int__", "__index__",
    "__format__", "nonzero", "unique", "equal", "allclose", "masked_select",
}  # fmt: skip


class Reads(TorchFunctionMode):
    """Notes the reads of each step. A loader's are of rows that are still on the host."""

    def __init__(self):
        super().__init__()
        self.by_step = {}

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        is_mask = name == "__getitem__" and getattr(arguments[1], "dtype", None) is torch.bool
        if name in READS or is_mask:
            frames = [frame for frame, _ in traceback.walk_stack(None)]
            places = [frame.f_code.co_qualname for frame in frames]
            if "Stepper.step" in places and "Conversion.masked" not in places:
                step = frames[places.index("Stepper.step")].f_locals["moment"].step
                self.by_step.setdefault(step, []).append(f"{name} in {places[1]}")
        return function(*arguments, **(keywords or {}))


def terms(model, batch):
    output = model(batch["x"])
    near = (output[:, 0].square(), batch["x"][:, 0] > 0)
    return {"fit": Compare(output, batch["y"], batch["x"][:, 1].abs()), "near": near}


def reads_in_each_case():
    class_weights = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))
    cases = {
        "mlp": ({"model": "mlp"}, (X, Y)),
        "clipped": ({"clip_grad": 0.1, "ema": 0.9, "on_nonfinite": "skip"}, (X, Y)),
        "weights": ({"weights": "w", "step_freq": 2, "batch_size": 4}, (X, Y, X[:, 0] ** 2)),
        "classes": ({"loss": class_weights}, (X, LABELS)),
        "terms": ({"objective": terms}, (X, Y)),
        "counted terms": ({"objective": terms, "step_freq": 2, "batch_size": 4}, (X, Y)),
        "half": ({"model": small_net().float(), "precision": "float16"}, (X, Y)),
        "overlapped": ({"bucket_size": 128, "compression": "float16"}, (X, Y)),
        "sharded": ({"bucket_size": 128, "shard_optimizer": True, "clip_grad": 0.1}, (X, Y)),
    }
    found = {}
    for name, (settings, data) in cases.items():
        usual = {"model": small_net(), "batch_size": 8, "epochs": 1, "print_loss": False}
        with Reads() as reads:
            DistributedTrainer(**usual | settings).fit(data)
        found[name] = [reads.by_step[step] for step in range(3, 7)]  # after the set-up
    return found


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_step_reads_values_once(ranks):
    for found in on_ranks(ranks, reads_in_each_case) if ranks else [reads_in_each_case()]:
        for name, steps in found.items():
            assert [len(reads) for reads in steps] == [1] * 4, (name, steps)


@pytest.mark.parametrize(
    ("term", "words"),
    [
        (lambda output, y: Compare(output, y.long() + 2), "label 3 is out of range"),
        (lambda output, y: Compare(output, y / 0), "label is NaN or infinite"),
        (lambda output, y: (output.square(), -Tensor.abs(output.detach())), "weight is negative"),
    ],
)
def test_a_check_that_waits_still_comes_before_the_update(term, words):
    model = small_net()
    before = [parameter.detach().clone() for parameter in model.parameters()]
    trainer = DistributedTrainer(
        model, objective=lambda m, b: term(m(b["x"]), b["y"]), loss="cross_entropy", epochs=1
    )
    with pytest.raises(InputError, match=words):
        trainer.fit((X, np.float64(LABELS)))
    assert all(map(torch.equal, before, model.parameters()))
