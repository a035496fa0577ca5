"""Reader threads, which load the next round while the batches of the last are served."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from hpctrain.data.batch import Batch

# Calls `work(part, parts)` for each part, perhaps at the same time, and waits for them all.
InParts = Callable[[Callable[[int, int], None]], None]
# Each item is the batches of one round, whose rows are read when the item is asked for.
LoadedRounds = Iterator[Iterator[Batch]]


def in_one_part(work: Callable[[int, int], None]) -> None:
    """Do all the work in this thread."""
    work(0, 1)


def serve_rounds(load: Callable[[InParts], LoadedRounds], readers: int) -> Iterator[Batch]:
    """Yield the batches of each round. If there are `readers`, they stay one round ahead."""
    if not readers:
        for batches in load(in_one_part):
            yield from batches
        return

    def in_threads(work: Callable[[int, int], None]) -> None:
        others = [threads.submit(work, part, readers) for part in range(1, readers)]
        work(0, readers)
        for future in others:
            future.result()

    def load_next() -> Iterator[Batch] | None:
        return next(rounds, None)

    rounds = load(in_threads)
    with ThreadPoolExecutor(readers, "hpctrain-reader") as threads:
        coming = threads.submit(load_next)
        while (ready := coming.result()) is not None:
            coming = threads.submit(load_next)
            yield from ready
