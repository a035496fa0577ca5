"""How often the host waits for the simulated GPU, and what it copies.

Each count is the difference between a longer and a shorter run, which leaves out the set-up.
"""

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import Compare, DistributedTrainer, InputError
from tests import simulation
from tests.training import assert_close, flat, metrics, regression, small_net
from tests.weather import save, weather

ROWS = 4  # of a batch
QUIET = {"batch_size": ROWS, "epochs": 1, "print_loss": False, "report": False, "threads": 1}


def two_terms(model, batch):
    output = model(batch["x"])
    return {"fit": Compare(output, batch["y"]), "size": output.square()}


def mean_and_count(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean(), len(batch["x"])


def normed_net():
    return nn.Sequential(small_net(), nn.BatchNorm1d(2)).double()


def noisy_net():
    net = small_net()
    net.register_forward_hook(lambda _, x, y: y + torch.randn(y.shape).to(y, non_blocking=True))
    return net


def more_counts(run, short, long):
    """What the longer run counts beyond the shorter."""
    with simulation.counting() as few:
        run(short)
    with simulation.counting() as many:
        run(long)
    return simulation.Counts(many - few)


def two_more_steps(names):
    cases = {
        "all at once": (
            small_net,
            {"objective": two_terms, "ema": 0.9, "clip_grad": 0.1, "members": 2},
        ),
        "slices": (normed_net, {"slices": 2}),
        "count": (small_net, {"objective": mean_and_count}),
    }
    found = {}
    for name in names:
        model, settings = cases[name]

        def run(steps, model=model, settings=settings):
            trainer = DistributedTrainer(model(), standardize=True, **QUIET | settings)
            trainer.fit(regression(ROWS * steps))

        found[name] = more_counts(run, 4, 6)
    return found


def test_a_steady_step_waits_once_and_copies_only_its_batch():
    found = simulation.on_device(two_more_steps, ["all at once", "slices", "count"])
    for counts in found.values():
        assert counts.of("wait") == 2, counts
        assert counts.of("to device", within="copy_ahead") == 2 * ROWS * (3 + 2) * 8
        # The rest is the step's stats, and a flag for each parameter.
        assert counts.of("to device") - counts.of("to device", within="copy_ahead") < 2 * 200
        assert counts.of("to host") < 2 * 300, counts


def sliced_on_ranks():
    def run(steps, device="auto"):
        model = normed_net()
        trainer = DistributedTrainer(model, slices=2, backend="torch", device=device, **QUIET)
        trainer.fit(regression(ROWS * steps))
        return flat({name: values.cpu() for name, values in model.state_dict().items()})

    return more_counts(run, 4, 6), run(3), run(3, "cpu")


def test_slices_share_their_buffers_between_ranks_with_the_steps_one_wait():
    for counts, on_gpu, on_cpu in simulation.on_device(sliced_on_ranks, ranks=2):
        assert counts.of("wait") == 2, counts
        assert_close(on_gpu, on_cpu)


class Graph:
    """What hpctrain takes for a graph of PyTorch Geometric."""

    stores = ()

    def __init__(self, x):
        self.x = x

    def apply(self, change):
        self.x = change(self.x)
        return self

    def to(self, device):
        return self.apply(lambda x: x.to(device))


class OfStructures(nn.LazyLinear):
    cls_to_become = None

    def initialize_parameters(self, graph, named):
        super().initialize_parameters(graph.x)

    def forward(self, graph, named):
        return super().forward(graph.x * named["grid"])


def structures(items):
    x, y = map(torch.stack, zip(*items, strict=True))
    return (Graph(x), {"grid": torch.linspace(1, 2, 3).expand(len(x), 3)}), y


def train_on_structures():
    def run(steps, device="auto"):
        rows = list(zip(*map(torch.tensor, regression(ROWS * steps)), strict=True))
        trainer = DistributedTrainer(OfStructures(2), collate_fn=structures, device=device, **QUIET)
        return trainer.fit(rows)["train_loss"]

    return more_counts(run, 4, 6), run(2), run(2, "cpu")


def test_a_lazy_model_takes_graphs_and_expanded_tensors_without_more_waits():
    counts, on_gpu, on_cpu = simulation.on_device(train_on_structures)
    assert counts.of("wait") == 2, counts
    assert_close(on_gpu, on_cpu, 1e-6)


class Drifting(nn.Conv2d):
    """Draws on the host, so that both devices give the same members."""

    def forward(self, x):
        noise = torch.randn(x.shape, dtype=x.dtype).to(x.device, non_blocking=True)
        return super().forward(x + noise)


def largest(output, target):
    return np.abs(output.numpy() - target.numpy()).max(1)


def validate_each_case(folder):
    x, y = regression(ROWS * 6)
    tables = {
        "values": (noisy_net, y, {"metrics": ["max_error", "nrmse", largest]}),
        "terms": (noisy_net, y, {"objective": two_terms, "members": 2, "dtype": "float32"}),
        "classes": (small_net, (y[:, 0] > 0) * 1, {"loss": "cross_entropy", "metrics": "roc_auc"}),
    }
    fields = {
        "train": save(weather(5), folder / "train.nc"), "inputs": "t", "targets": "t",
        "window": [1, 1], "grid_axes": [-2, -1], "valid_rollout": 2, "members": 2, "loss": "crps",
        "weights": "area", "constants": "area",
    }  # fmt: skip
    found, runs = {}, []
    for name in (*tables, "fields"):

        def run(batches, device="auto", name=name):
            runs.append(out := folder / f"run{len(runs)}")
            given, rows = QUIET | {"device": device, "out": out}, ROWS * batches
            if name == "fields":
                torch.manual_seed(0)
                valid = save(weather(rows + 2, seed=1), folder / f"{out.name}.nc")
                DistributedTrainer(Drifting(1, 1, 1), valid=valid, **given | fields).fit()
            else:
                model, targets, settings = tables[name]
                trainer = DistributedTrainer(model().float(), **given | settings)
                trainer.fit((x[:ROWS], targets[:ROWS]), (x[:rows], targets[:rows]))

        counts = more_counts(run, 3, 6)
        run(6, "cpu")
        found[name] = counts, *(metrics(out)[0] for out in runs[-2:])
    return found


def test_validation_gives_the_cpus_scores_and_waits_no_more_for_more_rows(tmp_path):
    found = simulation.on_device(validate_each_case, tmp_path)
    for name, (counts, on_gpu, on_cpu) in found.items():
        assert counts.of("wait") == 0, (name, counts)
        assert on_gpu.keys() == on_cpu.keys()
        for key in filter(lambda key: key.startswith("valid_"), on_cpu):
            assert_close(on_gpu[key], on_cpu[key], 1e-5)
    assert {"valid_crps_by_lead/t", "valid_rmse_by_lead/t"} <= found["fields"][1].keys()
    assert found["fields"][0].of("to host") == found["terms"][0].of("to host") == 0


def validate_with_a_late_mistake():
    x, _ = regression(ROWS * 3)
    labels = np.zeros(len(x), int)
    labels[ROWS] = 5
    trainer = DistributedTrainer(
        small_net(),
        objective=lambda m, b: Compare(m(b["x"]), b["y"]),
        loss="cross_entropy",
        **QUIET,
    )
    with pytest.raises(InputError) as refusal:
        trainer.fit((x[:ROWS], labels[:ROWS]), (x, labels))
    return str(refusal.value)


def drawn_for_some_rows(model, batch):
    """The members share their target in the first batch, and in no other."""
    noise = torch.randn(batch["y"].shape).to(batch["y"]) * batch["x"][:, :1]
    return Compare(model(batch["x"]), batch["y"] + noise)


def validate_with_surprises():
    x, y = regression(ROWS * 3)
    x[:ROWS, 0] = 0
    settings = {"objective": drawn_for_some_rows, "members": 2, **QUIET}
    trainers = (DistributedTrainer(noisy_net(), device=one, **settings) for one in ("auto", "cpu"))
    scores = [trainer.fit((x[:ROWS], y[:ROWS]), (x, y)) for trainer in trainers]
    return validate_with_a_late_mistake(), *scores


def test_validation_still_finds_what_it_has_not_waited_to_check():
    refusal, on_gpu, on_cpu = simulation.on_device(validate_with_surprises)
    assert "label 5 is out of range" in refusal
    assert "valid_crps" not in on_gpu
    assert_close(on_gpu["valid_rmse"], on_cpu["valid_rmse"])
