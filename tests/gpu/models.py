"""The models of the races. The first three map fields of shape [rows, CHANNELS, side, side]."""

import torch
from torch import nn
from torch.nn.functional import avg_pool2d, gelu, interpolate, pad

CHANNELS, FEATURES = 4, 16


class Spectral(nn.Module):
    """Mixes the channels of the lowest Fourier modes."""

    def __init__(self, width, modes):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width, modes, modes, 2) / width)

    def forward(self, x):
        side, modes = x.shape[-1], self.weight.shape[2]
        low = torch.fft.rfft2(x)[..., :modes, :modes]
        mixed = torch.einsum("bixy,ioxy->boxy", low, torch.view_as_complex(self.weight))
        return torch.fft.irfft2(pad(mixed, (0, side // 2 + 1 - modes, 0, side - modes)))


class Operator(nn.Module):
    def __init__(self, side, width, depth):
        super().__init__()
        self.lift, self.project = nn.Conv2d(CHANNELS, width, 1), nn.Conv2d(width, CHANNELS, 1)
        self.spectral = nn.ModuleList(Spectral(width, side // 4) for _ in range(depth))
        self.local = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(depth))

    def forward(self, x):
        x = self.lift(x)
        for spectral, local in zip(self.spectral, self.local, strict=True):
            x = gelu(spectral(x) + local(x))
        return self.project(x)


def _convolutions(inputs, outputs):
    first, second = (nn.Conv2d(n, outputs, 3, padding=1) for n in (inputs, outputs))
    return nn.Sequential(first, nn.GroupNorm(4, outputs), nn.GELU(), second, nn.GELU())


class UNet(nn.Module):
    def __init__(self, side, width, depth):
        super().__init__()
        widths = [width << level for level in range(depth)]
        self.first, self.last = _convolutions(CHANNELS, width), nn.Conv2d(width, CHANNELS, 1)
        self.down = nn.ModuleList(_convolutions(n, 2 * n) for n in widths[:-1])
        self.up = nn.ModuleList(_convolutions(3 * n, n) for n in reversed(widths[:-1]))

    def forward(self, x):
        levels = [self.first(x)]
        for down in self.down:
            levels.append(down(avg_pool2d(levels[-1], 2)))
        x = levels.pop()
        for up in self.up:
            x = up(torch.cat([interpolate(x, scale_factor=2), levels.pop()], dim=1))
        return self.last(x)


class Transformer(nn.Module):
    def __init__(self, side, width, depth, patch=4):
        super().__init__()
        width *= 6
        self.embed = nn.Conv2d(CHANNELS, width, patch, stride=patch)
        self.places = nn.Parameter(0.02 * torch.randn((side // patch) ** 2, width))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, 6, 4 * width, **options) for _ in range(depth))
        self.layers = nn.Sequential(*layers)
        self.unembed = nn.ConvTranspose2d(width, CHANNELS, patch, stride=patch)

    def forward(self, x):
        patches = self.embed(x)
        tokens = self.layers(patches.flatten(2).mT + self.places)
        return self.unembed(tokens.mT.reshape(patches.shape))


def mlp(features=FEATURES, width=64, dropout=0.0):
    hidden = nn.Linear(features, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*hidden, nn.Dropout(dropout), nn.Linear(width, features))
