"""A small convolutional net that draws noise, for `--model noisy_forecaster.py:Net`."""

import torch
from torch import nn


class Net(nn.Sequential):
    """Takes `noise` more channels, each with one random number over the whole grid."""

    def __init__(self, channels_in=2, channels_out=1, width=16, noise=4):
        def convolution(inputs, outputs):
            return nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="replicate")

        super().__init__(
            convolution(channels_in + noise, width),
            nn.GELU(),
            convolution(width, width),
            nn.GELU(),
            convolution(width, channels_out),
        )
        self.noise = noise

    def forward(self, x):
        draws = torch.randn(len(x), self.noise, 1, 1, dtype=x.dtype, device=x.device)
        return super().forward(torch.cat([x, draws.expand(-1, -1, *x.shape[2:])], 1))
