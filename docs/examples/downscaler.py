"""A downscaler trained by flow matching, for `--model downscaler.py:Flow` with `:terms`."""

import torch
from torch import nn

COARSE, FINE = "t2m[:, ::4, ::4]", "t2m"
NOISE = 0.2  # about the size of the fine detail, in deviations of the field


class Flow(nn.Module):
    """Given a noisy fine field and its level, it estimates the clean one. Otherwise it samples."""

    def __init__(self, grid=(33, 49), width=16, steps=8):
        super().__init__()
        self.grid, self.steps = tuple(grid), steps
        self.places = nn.Parameter(torch.randn(1, 8, *grid))  # learns where coasts and hills are
        self.net = nn.Sequential(
            nn.Conv2d(12, width, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.GELU(),
            nn.Conv2d(width, 1, 3, padding=1),
        )

    def forward(self, coarse, noisy=None, level=None):
        smooth = nn.functional.interpolate(coarse, self.grid, mode="bilinear", align_corners=True)
        if noisy is not None:
            return self.denoised(smooth, noisy, level)
        field = NOISE * torch.randn_like(smooth)
        for step in range(self.steps):  # Euler's method, from noise at level 0 to a field at 1
            clean = self.denoised(smooth, field, smooth.new_tensor(step / self.steps))
            field = field + (clean - field) / (self.steps - step)
        return field

    def denoised(self, smooth, noisy, level):
        detail = (noisy - level * smooth) / NOISE
        contrast = (smooth - nn.functional.avg_pool2d(smooth, 9, 1, 4, False, False)) / NOISE
        places = self.places.expand(len(smooth), -1, -1, -1)
        channels = torch.cat([smooth, contrast, detail, level.expand_as(smooth), places], 1)
        return smooth + NOISE * (level * detail + (1 - level) * self.net(channels))


def terms(model, batch, module_targets):
    level = torch.rand_like(module_targets[:, :1, :1, :1])
    noisy = level * module_targets + (1 - level) * NOISE * torch.randn_like(module_targets)
    error = model(batch[COARSE], noisy, level) - batch[FINE]
    return (error / (1 - level[:, 0]).clamp(min=0.05)).square()  # that of the flow's velocity
