"""Small data, models and comparisons that the trainer's tests share."""

import json
from pathlib import Path

import numpy as np
import torch

from hpctrain.cli.main import main
from tests.support import write_h5


def regression(rows=40, inputs=3, outputs=2, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, inputs))
    return x, np.tanh(x @ np.random.default_rng(99).normal(size=(inputs, outputs)))


def uneven_shards(folder, sizes=(23, 0, 9, 15), **columns):
    x, y = regression(sum(sizes))
    columns, edges = {"x": x, "y": y} | columns, np.cumsum([0, *sizes])
    for number in range(len(sizes)):
        rows = slice(edges[number], edges[number + 1])
        write_h5(folder / f"part{number}.h5", **{n: values[rows] for n, values in columns.items()})
    return folder


def small_net(inputs=3, outputs=2, dropout=0.0, seed=1):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(inputs, 8), torch.nn.Tanh(), torch.nn.Dropout(dropout)
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, outputs)).double()


def flat(weights):
    """A model's parameters, or the values of a state dict, as one float64 vector."""
    tensors = weights.values() if isinstance(weights, dict) else weights.parameters()
    parts = [torch.view_as_real(t) if t.is_complex() else t for t in tensors]
    return torch.cat([part.detach().double().reshape(-1) for part in parts]).cpu().numpy()


def saved_weights(run):
    return flat(torch.load(run / "model.pt", weights_only=True)["weights"])


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def flags(**settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return words


def fit_here(status=0, **settings):
    """The fit command in this process, which spares a test the import of torch."""
    assert main(["fit", *flags(**{"report": False} | settings)]) == status


def plain_loop(model, optimizer, batches, loss=torch.nn.functional.mse_loss, clip=None):
    """Plain PyTorch, for expected values. A batch is (x, y) or (x, y, w)."""
    for x, y, *w in batches:
        optimizer.zero_grad()
        losses = loss(model(torch.as_tensor(x)), torch.as_tensor(y), reduction="none")
        weights = torch.as_tensor(w[0]) if w else torch.ones_like(losses)
        weights = weights.reshape(len(losses), *[-1] * (losses.ndim - 1)).expand_as(losses)
        ((weights * losses).sum() / weights.sum()).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return flat(model)


def in_order(arrays, size, epochs=1):
    starts = list(range(0, len(arrays[0]), size)) * epochs
    return [tuple(values[start : start + size] for values in arrays) for start in starts]


def assert_close(found, expected, tolerance=1e-10):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
