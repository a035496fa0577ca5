"""hpctrain from an HDF5 file, against a plain loop that has its data on the device."""

import time
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median

import torch

from hpctrain import DistributedTrainer
from tests.gpu import models, plain


@dataclass
class Race:
    build: object
    row: tuple
    batch_size: int
    steps: int  # of an epoch
    precision: str | None
    heats: tuple  # our setting `compile`, whether the plain loop compiles, the ratio to reach
    epochs: int = 4  # The first is not timed: it compiles, and chooses kernels.

    def run(self, device, folder):
        """Yield a line and whether it met its target, for each heat."""
        data = plain.fields(self.steps * self.batch_size, *self.row)
        path = plain.write(folder / "data.h5", data)
        torch.backends.cudnn.benchmark = True  # for both
        for ours, theirs, target in self.heats:
            their_speed, their_loss = self._timed(self._plain, data, device, theirs)
            our_speed, our_loss = self._timed(self._ours, path, device, ours)
            ratio = our_speed / their_speed
            line = (
                f"compile {str(ours).lower()}, {self.precision or 'float32'}: {our_speed:.0f} "
                f"rows/s, {'compiled' if theirs else 'eager'} loop {their_speed:.0f}, ratio "
                f"{ratio:.3f}, target {target} (losses {our_loss:.3g} and {their_loss:.3g})"
            )
            yield line, ratio >= target

    def _timed(self, train, *arguments):
        """Rows per second in the median epoch, and the last loss."""
        torch.manual_seed(0)
        ends = []
        loss = train(self.build(), *arguments, lambda *_: ends.append(time.perf_counter()))
        assert len(ends) == self.epochs
        return self.steps * self.batch_size / median(b - a for a, b in pairwise(ends)), loss

    def _plain(self, model, data, device, compile, end_epoch):
        options = {"bfloat16": self.precision == "bfloat16", "compile": compile, "shuffle": True}
        torch.set_float32_matmul_precision("high" if self.precision == "tf32" else "highest")
        losses = plain.epochs(model, data, self.batch_size, device, **options)
        for _ in range(self.epochs):
            loss = next(losses)
            end_epoch()
        torch.set_float32_matmul_precision("highest")
        return loss

    def _ours(self, model, path, device, compile, end_epoch):
        trainer = DistributedTrainer(
            model, device=device, precision=self.precision, compile=compile, epochs=self.epochs,
            batch_size=self.batch_size, print_loss=False, epoch_callbacks=[end_epoch],
        )  # fmt: skip
        return trainer.fit(path)["train_loss"][-1]


def race(name, tiny):
    if name == "mlp":
        steps = 4 if tiny else 500
        return Race(models.mlp, (models.FEATURES,), 256, steps, None, (("graphs", False, 2),))
    kind, precision = {
        "operator": (models.Operator, "tf32"),  # FFTs take no bfloat16
        "unet": (models.UNet, "bfloat16"),
        "transformer": (models.Transformer, "bfloat16"),
    }[name]
    side, width, depth, batch_size, steps = (8, 4, 2, 2, 2) if tiny else (128, 64, 4, 32, 48)
    build, row = partial(kind, side, width, depth), (models.CHANNELS, side, side)
    heats = (False, False, 0.97), (True, True, 0.97)
    return Race(build, row, batch_size, steps, precision, heats)
