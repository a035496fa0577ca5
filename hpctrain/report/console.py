"""What rank 0 prints: the header, the epoch lines, the progress and the close."""

import math
import sys
import time

from hpctrain.cluster import signals
from hpctrain.loaders.loader import Loader
from hpctrain.models.scaled import State
from hpctrain.report.speed import PHASES
from hpctrain.train.job import Observer
from hpctrain.train.progress import Progress, Record
from hpctrain.units import format_duration

_SECONDS_BETWEEN_LINES = 60
_METRICS = {"rmse": "RMSE", "mae": "MAE", "r2": "R2", "accuracy": "accuracy"}


def say(*fields: object) -> None:
    signals.write_out(" | ".join(str(field) for field in fields if field) + "\n")


def print_header(facts: State, step: int) -> None:
    alone = " (one rank, so idle)" if facts["ranks"] == 1 else ""
    capped = f", {facts['working']} working" if facts["working"] < facts["ranks"] else ""
    say(
        f"Ranks: {facts['ranks']}{capped}",
        f"Backend: {facts['backend']}{alone}",
        f"Threads: {facts['threads']} per rank",
        f"Device: {facts['device']}",
    )
    say(
        f"Rows: {facts['train_rows']:,}",
        facts["valid_rows"] and f"Validation rows: {facts['valid_rows']:,}",
        f"Batch: {facts['batch_size']:,}",
        f"Parameters: {facts['parameters']:,}",
    )
    for optimizer in facts["optimizers"]:
        say(f"Optimizer: {optimizer}")
    if step:
        say(f"Resuming after step {step:,}")


def print_close(summary: State) -> None:
    if summary["stopped_by"] != "epochs":
        say(f"Stopped by {summary['stopped_by']} after epoch {summary['epochs']}")
    if summary["kept_epoch"] != summary["epochs"]:
        say(f"Keeping the weights of epoch {summary['kept_epoch']}, which had the lowest loss")
    say(f"Neural net training time: {summary['train_seconds']:.2f} s")
    mine = summary["rank_seconds"][0]
    say(*(f"{n.capitalize()}: {mine[n]:.2f} s" for n in PHASES))
    found = {label: summary.get(f"valid_{name}") for name, label in _METRICS.items()}
    if fields := [f"Validation {label}: {v:.4g}" for label, v in found.items() if v is not None]:
        say(*fields)


class EpochLines(Observer):
    """Prints epoch 1, and then every `every`-th."""

    def __init__(self, every: int) -> None:
        self._every = every

    def epoch(self, record: Record) -> None:
        if record["epoch"] == 1 or record["epoch"] % self._every == 0:
            _clear_bar()
            say(
                f"Epoch: {record['epoch']}",
                f"Loss: {record['train_loss']:.6g}",
                f"Rel. loss: {record['rel_loss']:.6g}",
                not math.isnan(record["valid_loss"]) and f"Valid. loss: {record['valid_loss']:.6g}",
                "valid_accuracy" in record and f"Accuracy: {record['valid_accuracy']:.4f}",
                record["skipped"] and f"Skipped steps: {record['skipped']}",
                f"Rows/s: {record['rows_per_second']:.0f}",
            )


class TimeLeft(Observer):
    """A bar on a terminal. In a log file, a line after the first epoch and then every minute."""

    watches_steps = True

    def __init__(self, loader: Loader, epochs: int) -> None:
        self._loader, self._epochs = loader, epochs
        self._first: tuple[float, float] | None = None
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        self._bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            shape = "{percentage:3.0f}%|{bar}| epoch {n:.1f} of {total} [{elapsed}<{remaining}]"
            self._bar = tqdm(total=epochs, bar_format=shape, leave=False)

    def step(self, progress: Progress, loss: float, lr: float, gradient_norm: float) -> None:
        within = progress.epoch_step / (self._loader.steps_per_epoch or math.inf)
        self._show(progress.epoch - 1 + min(within, 1), False)

    def epoch(self, record: Record) -> None:
        self._show(record["epoch"], record["epoch"] == 1)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, done: float, insist: bool) -> None:
        now = time.monotonic()
        since, done_then = self._first = self._first or (now, done)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif (insist or now > self._next_line) and done > done_then:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            left = (now - since) / (done - done_then) * (self._epochs - done)
            say(f"Progress: {done / self._epochs:.0%}", f"Time left: {format_duration(left)}")


def _clear_bar() -> None:
    # Not stdout, which mpirun makes a terminal even on its way to a file.
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)
