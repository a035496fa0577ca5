"""Callbacks that come with hpctrain. Any function with the same arguments serves as well."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hpctrain.base.extras import require_extra
from hpctrain.base.log import logger
from hpctrain.base.scores import is_score
from hpctrain.cluster import signals

__all__ = ["EpochPrinter", "StepPrinter", "TensorBoard", "TrainPrinter"]


def _print_now(line: str) -> None:
    signals.write_out(line + "\n")


class _Printer:
    def __init__(self, printer: Callable[[str], object] = print) -> None:
        self._print = _print_now if printer is print else printer


class StepPrinter(_Printer):
    """A step callback that gives one line to `printer`."""

    def __call__(self, train_loss: float, learning_rate: float, gradient_norm: float) -> None:
        self._print(f"Loss: {train_loss:.6g} | LR: {learning_rate:.4g} | Norm: {gradient_norm:.4g}")


class EpochPrinter(_Printer):
    """An epoch callback that gives one line to `printer`."""

    def __call__(
        self, epoch: int, train_loss: float, test_loss: float, learning_rate: float, *_: object
    ) -> None:
        tested = "" if math.isnan(test_loss) else f" | Test loss: {test_loss:.6g}"
        self._print(
            f"Epoch {epoch} | Train loss: {train_loss:.6g}{tested} | LR: {learning_rate:.4g}"
        )


class TrainPrinter(_Printer):
    """A train callback that tells `printer` how the training ended."""

    def __call__(
        self, epoch: int, best_epoch: int, best_loss: float, max_epochs_reached: bool, *_: object
    ) -> None:
        how = "Ran all" if max_epochs_reached else "Stopped early after"
        self._print(f"{how} {epoch} epochs. The best was epoch {best_epoch}, at {best_loss:.6g}.")


class TensorBoard:
    """An epoch callback that writes losses, metrics and the learning rate as events in `folder`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        require_extra("tensorboard", "tensorboard", "Writing TensorBoard events")
        self._folder = os.fspath(folder)
        self._writer: Any = None
        self._has_warned = False

    def __call__(
        self, epoch: int, train_loss: float, test_loss: float, learning_rate: float, *_: object
    ) -> None:
        self._write(epoch, {"loss/train": train_loss, "loss/valid": test_loss, "lr": learning_rate})

    def _write(self, epoch: int, values: Mapping[str, float]) -> None:
        with self._surviving_a_full_disk():
            if self._writer is None:  # only now, so that only rank 0 opens a file
                from torch.utils.tensorboard import SummaryWriter

                # Epochs that a killed job wrote after its last checkpoint are hidden.
                self._writer = SummaryWriter(self._folder, purge_step=epoch)
            for name, value in values.items():
                if not math.isnan(value):
                    self._writer.add_scalar(name, value, epoch)

    def close(self) -> None:
        if self._writer is not None:
            with self._surviving_a_full_disk():
                self._writer.close()
            self._writer = None

    @contextmanager
    def _surviving_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                logger.warning(
                    f"Cannot write TensorBoard events in {self._folder}: {error.strerror}."
                )
            self._writer, self._has_warned = None, True  # the next epoch opens a new file


def write_other_scores(board: TensorBoard, record: Mapping[str, Any]) -> None:
    """Write the scores in an epoch's record that a callback's arguments leave out."""
    keys = (key for key in record if is_score(key) and key not in ("train_loss", "valid_loss"))
    board._write(record["epoch"], {key: record[key] for key in keys})
