"""The next batch is prepared while the simulated GPU computes, which changes no result."""

import pytest
import torch

from hpctrain import DistributedTrainer
from tests import simulation
from tests.training import assert_close, flat, regression, small_net, summary

QUIET = {"batch_size": 4, "print_loss": False, "report": False, "threads": 1}


def events_and_seconds(out):
    events, model = [], small_net()

    def compute(*_):
        if model.training:
            events.append(("model", simulation.counts().of("wait")))
            torch.cuda._sleep(300_000_000)

    def transform(batch):
        events.append(("transform", simulation.counts().of("wait")))
        return batch

    model.register_forward_hook(compute)
    DistributedTrainer(model, transform=transform, epochs=1, out=out, **QUIET).fit(regression(24))
    return events, summary(out)["rank_seconds"][0]


def test_the_gpu_has_work_while_a_batch_is_prepared_and_that_counts_as_computing(tmp_path):
    events, seconds = simulation.on_device(events_and_seconds, tmp_path / "run")
    queued = [waits for what, waits in events if what == "model"][-6:]
    prepared = {waits for what, waits in events if what == "transform"}
    assert set(queued[:-1]) <= prepared  # No wait lies between a step's pass and the next batch.
    assert seconds["computing"] > 6 * 0.25  # The simulation sleeps for at least that long.


class Langevin(torch.optim.SGD):
    """Draws after the next batch has been prepared."""

    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn(parameter.shape).to(parameter)


def noisy_runs():
    def run(device, fails_at=None):
        model, seen = small_net(), []

        def transform(batch):
            (x,), y = batch
            if len(seen) == fails_at:
                raise OSError("unreadable")
            seen.append(x)
            return (x + 0.1 * torch.randn_like(x),), y

        trainer = DistributedTrainer(
            model, optimizer=Langevin(model.parameters(), 0.1), transform=transform, epochs=2,
            device=device, **QUIET,
        )  # fmt: skip
        try:
            trainer.fit(regression(12))
        except OSError:
            assert fails_at
        return flat(model.cpu())

    return [[run(device, fails_at) for device in ("auto", "cpu")] for fails_at in (None, 2)]


def test_draws_and_errors_come_where_they_do_on_the_cpu():
    for on_gpu, on_cpu in simulation.on_device(noisy_runs):
        assert_close(on_gpu, on_cpu)


class Measuring(torch.nn.LazyLinear):
    cls_to_become = None

    def measure_data(self, batch):
        return (batch["x"] * self.factors).sum(0)

    def adapt_to_data(self, measured):
        self.factors = self.factors / measured.abs()


def losses_by_place(place):
    x, y = (torch.tensor(values).float() for values in regression(8))
    losses = []
    for of_data, device in [("cpu", "cpu"), (place, "cpu"), (place, place)]:
        trainer = DistributedTrainer(small_net().float(), device=device, epochs=1, **QUIET)
        losses.append(trainer.fit((x.to(of_data), y.to(of_data)))["train_loss"][0])
    moved = Measuring(2)
    moved.register_buffer("factors", torch.ones(3))
    DistributedTrainer(moved.to(place), epochs=1, **QUIET).fit((x, y))
    assert_close(moved.factors.cpu(), 1 / x.sum(0).abs(), 1e-5)
    return losses


def test_data_and_lazy_models_may_be_on_the_gpu_already():
    expected, *others = simulation.on_device(losses_by_place, "cuda")
    assert others == pytest.approx([expected] * 2)
