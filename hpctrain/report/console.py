"""What rank 0 prints: the header, the epoch lines, the progress and the close."""

import math
import sys
import time

from hpctrain.base.errors import listing
from hpctrain.base.scores import (
    OF_ENSEMBLES,
    USUAL_KEYS,
    by_lead,
    is_score,
    metric_label,
    metric_of,
    part_of,
    pools_units,
    stands_in_for_pooled,
)
from hpctrain.base.units import format_duration
from hpctrain.cluster import signals
from hpctrain.models.scaled import State
from hpctrain.report.leads import leads_sentence
from hpctrain.report.speed import PHASES
from hpctrain.train.job import Job, Observer
from hpctrain.train.policies import Monitor
from hpctrain.train.progress import Progress, Record

_SECONDS_BETWEEN_LINES = 60
_MOST_IN_A_LINE = 16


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
        f"Validation rows: {facts['valid_rows']:,}" if facts["valid_rows"] else None,
        f"Batch: {facts['batch_size']:,}",
        f"Parameters: {facts['parameters']:,}",
    )
    if facts["slices"]:
        idle = facts["idle_share"]
        say(f"Slices: {facts['slices']}", f"Idle: {idle:.0%} of the ranks' time" if idle else None)
    for line in facts["layout"]:
        say(line)
    if sentence := leads_sentence(facts):
        say(sentence)
    for optimizer in facts["optimizers"]:
        say(f"Optimizer: {optimizer}")
    if facts["exchange"]:
        say(f"Exchange: {facts['exchange']}")
    if step:
        say(f"Resuming after step {step:,}")


def print_close(summary: State, monitor: Monitor) -> None:
    if summary["stopped_by"] != "epochs":
        say(f"Stopped by {summary['stopped_by']} after epoch {summary['epochs']}")
    if summary["kept_epoch"] != summary["epochs"]:
        best = f"best {monitor.key}" if monitor.is_chosen else "lowest loss"
        say(f"Keeping the weights of epoch {summary['kept_epoch']}, which had the {best}")
    say(f"Neural net training time: {summary['train_seconds']:.2f} s")
    mine = summary["rank_seconds"][0]
    hidden = summary["hidden_exchange"]
    say(
        *(f"{n.capitalize()}: {mine[n]:.2f} s" for n in PHASES),
        f"Hidden: {hidden:.0%} of the exchange" if hidden is not None else None,
    )
    lines: dict[str, list[str]] = {}
    for key in filter(is_score, summary):
        if metric_of(key) != "loss" and not pools_units(key, summary):
            part, name = part_of(key), _plain_label(key)
            field = f"{name}: {summary[key]:.4g}"
            lines.setdefault(part, [part] if part else []).append(f"Validation {field}")
    for fields in lines.values():
        say(*fields)
    for name, curves in by_lead(summary).items():
        say(
            name,
            *(
                f"{label} by lead: {listing(map('{:.4g}'.format, errors), 8)}"
                for label, errors in curves.items()
            ),
        )
    for label, scores in summary.get("by_label", {}).items():
        shown = [key for key in scores if is_score(key) and not pools_units(key, scores)]
        main = [key for key in shown if metric_of(key) in ("rmse", "accuracy")] or ["valid_loss"]
        say(
            label or "(no label)",
            f"Validation rows: {scores['valid_rows']:,}",
            *(f"{_with_part(key)}: {scores[key]:.4g}" for key in main),
        )


def _with_part(key: str) -> str:
    return "/".join(filter(None, (_plain_label(key), part_of(key))))


def _plain_label(key: str) -> str:
    return metric_label(key).replace("²", "2")


def _details(record: Record) -> list[str]:
    """Format each term's losses, the metrics that were asked for, and a metric per target."""
    fields = []
    for key in filter(is_score, record):
        if pools_units(key, record):
            continue
        metric, part = metric_of(key), part_of(key)
        if part and metric == "loss":
            name = "Valid. loss" if key.startswith("valid_") else "Loss"
            fields.append(f"{name}/{part}: {record[key]:.4g}")
        elif _is_shown_by_target(key, record) if part else key not in USUAL_KEYS:
            name = _plain_label(key)
            suffix = f"/{part}" if part else ""
            fields.append(f"{name[0].upper()}{name[1:]}{suffix}: {record[key]:.4g}")
    return fields if len(fields) <= _MOST_IN_A_LINE else [*fields[:_MOST_IN_A_LINE], "..."]


def _is_shown_by_target(key: str, record: Record) -> bool:
    if metric_of(key) in OF_ENSEMBLES:
        return stands_in_for_pooled(key, record)
    return metric_of(key) in ("rmse", "accuracy")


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
                f"Valid. loss: {record['valid_loss']:.6g}"
                if not math.isnan(record["valid_loss"])
                else None,
                f"Accuracy: {record['valid_accuracy']:.4f}" if "valid_accuracy" in record else None,
                *_details(record),
                f"Skipped steps: {record['skipped']}" if record["skipped"] else None,
                f"Rows/s: {record['rows_per_second']:.0f}",
            )


class TimeLeft(Observer):
    """Shows the time left: as a bar on a terminal, and as a line a minute in a log file."""

    watches_steps = True

    def __init__(self, job: Job, epochs: int) -> None:
        self._job, self._epochs = job, epochs
        self._first: tuple[float, float] | None = None
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        self._bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            shape = "{percentage:3.0f}%|{bar}| epoch {n:.1f} of {total} [{elapsed}<{remaining}]"
            self._bar = tqdm(total=epochs, bar_format=shape, leave=False)

    def step(self, progress: Progress, loss: float, lr: float, gradient_norm: float) -> None:
        within = progress.epoch_step / (self._job.steps_per_epoch or math.inf)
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
