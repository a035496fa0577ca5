"""A small convolutional net for `--model forecaster.py:net`."""

from torch import nn


def net(channels_in=2, channels_out=1, width=16):
    def convolution(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="replicate")

    return nn.Sequential(
        convolution(channels_in, width),
        nn.GELU(),
        convolution(width, width),
        nn.GELU(),
        convolution(width, channels_out),
    )
