"""Rows that carry their own numbers, a model that notes what it sees, and a plain loop."""

import json
import traceback

import h5py
import numpy as np
import torch

from hpctrain import DistributedTrainer
from hpctrain.data import ShardWriter
from hpctrain.data.order import Epoch
from tests.training import plain_loop, small_net

QUIET = {"report": False, "print_loss": False, "backend": "mpi"}
SCALE = 1024  # a power of two, so that a row's number is exact


def rows(first, count):
    numbers = np.arange(first, first + count)
    x = np.stack([numbers / SCALE, np.sin(numbers), np.cos(3 * numbers)], 1)
    return {"x": x, "y": np.tanh(x[:, 1:] + x[:, :1])}


def add_shard(folder, first, count, rank=0, **more):
    with ShardWriter(folder, rank=rank) as writer:
        writer.append(**rows(first, count), **more)
    return writer.paths[0]


def after_epochs(events):
    """A callback that calls the function which `events` has for the epoch."""
    return lambda metrics: events.get(metrics["epoch"], bool)() and None


def is_a_trial():
    """Whether the model is being tried on new files, which is neither training nor validation."""
    return any(frame.f_code.co_name == "try_rows" for frame, _ in traceback.walk_stack(None))


def sides(folder, **settings):
    """Fit, and return the numbers of the rows that were trained on and of those validated on."""
    model, seen = small_net(), {True: set(), False: set()}

    def note(module, inputs):
        x = inputs[0].detach().cpu().numpy()
        is_real = np.isclose(x[:, 1], np.sin(x[:, 0] * SCALE))  # A run also tries made-up rows.
        if not is_a_trial():
            seen[module.training].update((x[is_real, 0] * SCALE).astype(int).tolist())

    model.register_forward_pre_hook(note)
    DistributedTrainer(model, **QUIET | {"epochs": 1} | settings).fit(folder)
    return seen[True], seen[False]


def recorded(run):
    return [json.loads(line) for line in (run / "files.jsonl").read_text().splitlines()]


def rows_of_pass(run, number):
    """The training and the validation rows of a pass, read with h5py as the record says."""
    files = {f["path"]: f for one in recorded(run) if one["pass"] <= number for f in one["files"]}
    parts = {True: [], False: []}
    for path, entry in files.items():
        is_held = np.zeros(entry["rows"], bool)
        for start, stop in entry.get("held_out", []):
            is_held[start:stop] = True
        with h5py.File(path, locking=False) as file:
            table = np.hstack([file[name][: entry["rows"]] for name in "xy"])
        for side, found in parts.items():
            found.append(table[is_held == side])
    return np.vstack(parts[False]), np.vstack(parts[True])


def plain_weights(run, model, steps, batch_size, lr):
    """The weights of a plain loop with Adam over the recorded passes."""
    batches, number = [], 0
    while len(batches) < steps:
        table, _ = rows_of_pass(run, number + 1)
        table = table[Epoch(len(table), batch_size, number).permutation()]
        parts = (table[start : start + batch_size] for start in range(0, len(table), batch_size))
        batches += [(part[:, :3], part[:, 3:]) for part in parts]
        number += 1
    return plain_loop(model, torch.optim.Adam(model.parameters(), lr), batches[:steps])
