"""Models that use their parameters in every way that could trip an exchange that runs ahead."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Awkward(nn.Module):
    """Defined out of order, with tied, unused, complex, strided, empty and scalar parameters."""

    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(12, 2), nn.Linear(9, 9)
        self.rare, self.tied = nn.Linear(12, 12), nn.Linear(12, 12)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.conv = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)
        self.waves = nn.Parameter(torch.randn(12, 12, dtype=torch.complex128) / 9)
        self.gain, self.nothing = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(0))
        self.first = nn.Linear(3, 12)
        self.held = [self.head.bias]

    def forward(self, x):
        h = torch.tanh(self.first(x) + self.held[0].sum())
        h = self.conv(h.view(-1, 3, 2, 2)).reshape(-1, 3, 4)
        h = self.attention(h, h, h)[0].flatten(1) + torch.tanh(self.tied(h.flatten(1)))
        if (is_rare := x[:, :1] > 1.2).any():
            h = h.where(~is_rare, self.rare(h))
        return self.gain * self.head(self.tied((h.to(self.waves.dtype) @ self.waves).real))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(3, 24), nn.Linear(24, 24), nn.Linear(24, 2)

    def forward(self, x):
        return self.last(torch.tanh(self.inner(torch.tanh(self.first(x)))))

    def inner(self, h):
        return self.middle(h)


class Recomputed(Layers):
    """Each reentrant checkpoint adds to the gradient again, and later steps have more of them."""

    def forward(self, x):
        self.depth = 1 + int(self.first.bias.detach().sum() != self.start)
        return super().forward(x)

    def inner(self, h):
        for _ in range(self.depth):
            h = checkpoint(self.middle, h, use_reentrant=True)
        return h


class Scripted(Layers):
    def __init__(self):
        super().__init__()
        self.middle = torch.jit.script(self.middle)

    def inner(self, h):
        return self.middle(h) + self.middle.weight.sum()


class Copying(Layers):
    def inner(self, h):
        return copy.deepcopy(self.middle)(h).detach() + self.middle(h)


class Clamping(Layers):
    """Its convolution is contiguous, with the strides of channels_last."""

    def __init__(self):
        super().__init__()
        self.middle = nn.Conv2d(24, 24, 1).to(memory_format=torch.channels_last)

    def inner(self, h):
        self.middle.weight.data.clamp_(-0.1, 0.1)
        return self.middle(h[..., None, None]).flatten(1)


class SharingMemory(Layers):
    def inner(self, h):
        return self.middle(h) @ self.twin


class Transformed(Layers):
    def inner(self, h):
        return torch.func.vmap(torch.func.grad(lambda row: self.middle(row).sin().sum()))(h)


class Recurrent(Layers):
    def __init__(self):
        super().__init__()
        self.middle = nn.GRU(24, 24, batch_first=True)

    def inner(self, h):
        return self.middle(h[:, None])[0][:, 0]


class Viewing(Layers):
    """It reads a weight through a view of old, and only then by its name."""

    def inner(self, h):
        if not hasattr(self, "view"):
            self.view = self.middle.weight.detach()
        return self.middle(h @ self.view)


class OutsideTorch(Layers):
    """Nothing can see that it reads a weight through numpy."""

    def inner(self, h):
        if not hasattr(self, "array"):
            self.array = self.last.weight.detach().numpy()[1]
        return self.middle(h * float(self.array.sum()))


def made(kind):
    torch.manual_seed(3)
    model = kind()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.double()
    if kind is SharingMemory:
        model.twin = nn.Parameter(model.middle.weight.t())
    if kind is Recomputed:
        model.start = model.first.bias.detach().sum()
    return model
