"""The type through which predictions are written, whatever the format."""

import hashlib
import shutil
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hpctrain.base.description import Variable
from hpctrain.base.errors import InputError
from hpctrain.workflows.output_file import naming

# The attribute by which an output is known as ours. Its value is the result of `mark_of`.
MARK = "hpctrain_predictions"


class OutputStore(ABC):
    """A file or folder of named arrays, which has a hidden name until it is complete.

    The order of calls is `create`, then any number of `add` and assignments to the arrays,
    then `add_alias`, and then `publish`. What stood at `out` is replaced only if it is an earlier
    output to which nothing has been added. If the job fails, it stays as it was, and the draft is
    removed.
    """

    def __init__(self, out: Path) -> None:
        self.out = out

    def create(self, stack: ExitStack) -> None:
        """Make the draft, which `stack` removes unless it has been published."""
        self._require_replaceable()
        with naming(self.out, InputError):
            self.out.parent.mkdir(parents=True, exist_ok=True)
            self._draft = self._new_draft()
            stack.callback(_remove, self._draft)
            stack.enter_context(_removed_on_termination(self._draft))
            self._open(stack)

    @abstractmethod
    def add(self, variables: Mapping[str, Variable]) -> None:
        """Create arrays. A dimension's own coordinate comes before the arrays that use it."""

    @abstractmethod
    def __getitem__(self, name: str) -> Any:
        """Return an array, to which slices of values can be assigned."""

    @abstractmethod
    def add_alias(self, alias: str, name: str) -> bool:
        """Give a complete array a further name. Returns False if that is taken or impossible."""

    @abstractmethod
    def publish(self, attributes: Mapping[str, str]) -> None:
        """Put the output in place."""

    @abstractmethod
    def _require_replaceable(self) -> None:
        """Refuse an `out` that holds anything but an earlier output."""

    @abstractmethod
    def _new_draft(self) -> Path:
        """Make an empty hidden file or folder beside `out`."""

    @abstractmethod
    def _open(self, stack: ExitStack) -> None:
        """Open the draft for writing, until `stack` closes."""


def mark_of(arrays: Iterable[str], attributes: Iterable[str]) -> str:
    """Return a digest of an output's names, which no longer fits once anything is added."""
    names = [sorted(arrays), sorted(set(attributes) - {MARK})]
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]


def _remove(draft: Path) -> None:
    if draft.is_dir() and not draft.is_symlink():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)


@contextmanager
def _removed_on_termination(draft: Path) -> Iterator[None]:
    """Remove the draft on SIGTERM, so that a job out of time leaves nothing behind."""

    def remove(number: int, _: object) -> None:
        _remove(draft)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    before = signal.signal(signal.SIGTERM, remove)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
