"""The bytes that describe a file, by which others of the same layout are known without a scan."""

import io
import os
from contextlib import suppress

_MOST_BYTES = 2**20


class Footprint(io.FileIO):
    """A file that notes all that is read from it.

    A library that is given another file of that size, with the same bytes in those places, would
    make the same reads and come to the same result.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._runs: list[tuple[int, bytes]] = []

    def readinto(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        start, count = self.tell(), super().readinto(buffer) or 0
        self._runs.append((start, bytes(buffer[:count])))
        return count

    def runs(self) -> list[tuple[int, bytes]]:
        """Each run of bytes with its offset, those that touch being joined."""
        joined: list[tuple[int, bytes]] = []
        for start, found in sorted(self._runs):
            if joined and (overlap := joined[-1][0] + len(joined[-1][1]) - start) >= 0:
                joined[-1] = joined[-1][0], joined[-1][1] + found[overlap:]
            else:
                joined.append((start, found))
        return joined if sum(len(found) for _, found in joined) <= _MOST_BYTES else []


def has_bytes(path: str, runs: list[tuple[int, bytes]]) -> bool:
    """Whether the file holds each run at its offset. Why it cannot be read, a scan will say."""
    with suppress(OSError), io.FileIO(path) as file:
        return all(os.pread(file.fileno(), len(run), start) == run for start, run in runs)
    return False
