from torch import nn


def net():
    return nn.Conv2d(2, 2, 3, padding=1)
