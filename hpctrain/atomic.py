"""Outputs that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def partial_name(target: Path) -> Path:
    """A hidden name beside `target` that no other process picks."""
    return target.with_name(f".{target.name}.{os.urandom(6).hex()}.partial")


def publish(partial: Path, target: Path) -> None:
    """Put a finished file in place in one step, so that it outlives a crash of the node."""
    _sync(partial)
    partial.replace(target)
    _sync(target.parent)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Lend a path to write to, which replaces `target` if the block ends without an error."""
    partial = partial_name(target)
    try:
        yield partial
        publish(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
