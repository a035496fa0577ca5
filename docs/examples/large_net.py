import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        return x + self.layers(x)


def net(width=32, depth=2):
    with torch.device("meta"):  # shapes only, and no memory
        blocks = [Block(width) for _ in range(depth)]
        return nn.Sequential(nn.Linear(4, width), *blocks, nn.Linear(width, 1))
