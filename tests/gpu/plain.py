"""Data, and the loop in plain PyTorch that gives the expected values and the speed to match."""

import h5py
import numpy as np
import torch
from torch.nn.functional import mse_loss


def fields(*shape, dtype=np.float32):
    x = np.random.default_rng(0).standard_normal(shape, dtype=dtype)
    return x, np.tanh(x + np.roll(x, 1, -1))


def write(path, data):
    with h5py.File(path, "w") as file:
        file["x"], file["y"] = data
    return path


def epochs(model, data, batch_size, device="cpu", *, bfloat16=False, compile=False, shuffle=False):
    """Train with Adam and all data on the device. Yields each epoch's loss, its only wait."""
    x, y = (torch.from_numpy(values).to(device) for values in data)
    optimizer = torch.optim.Adam(model.to(device).parameters(), fused=True)

    def loss_of(inputs, targets):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bfloat16):
            return mse_loss(model(inputs), targets)

    loss_of = torch.compile(loss_of) if compile else loss_of
    while True:
        order, losses = (torch.randperm if shuffle else torch.arange)(len(x), device=device), []
        for rows in order.split(batch_size):
            optimizer.zero_grad()
            loss = loss_of(x[rows], y[rows])
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        yield torch.stack(losses).mean().item()
