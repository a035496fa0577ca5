"""Passes over all rows of a data set, whose results do not depend on the ranks' timing."""

from collections.abc import Callable
from typing import TypeVar

from hpctrain.base.errors import Interrupted
from hpctrain.cluster import signals
from hpctrain.distributed.group import Group
from hpctrain.distributed.ordered_sum import Tree
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.schema import Schema
from hpctrain.train.describing import values_per_row

T = TypeVar("T")
Result = TypeVar("Result")

_VALUES_AT_ONCE = 1 << 18


def over_all_rows(
    loader: Loader,
    group: Group,
    of_stretch: Callable[[int, Loader], T],
    merged: Callable[[T, T], T],
    finished: Callable[[T], Result],
    when_idle: Callable[[], object] = bool,
) -> Result:
    """Compute a result for each stretch of consecutive rows, and merge them in a fixed order.

    `of_stretch` gets a stretch's number and loader. Rank 0 calls `finished` on the merged result,
    and all ranks return what that gives. A rank without a stretch calls `when_idle`. Collective.
    """
    count = loader.batching.slices or loader.batching.working
    mine, whole = Tree(count, merged), Tree(count, merged)

    def take_mine() -> None:
        for number, stretch in (stretches := loader.stretches()).items():
            mine.add_leaf(number, of_stretch(number, stretch))
        if not stretches:
            when_idle()

    def finish() -> Result:
        whole.add(node for nodes in gathered or () for node in nodes)
        return finished(whole.nodes[0].value)

    group.run_on_all(take_mine)
    gathered = group.gather(mine.nodes)
    return group.run_on_root(finish)


def one_pass(
    loader: Loader,
    group: Group,
    schema: Schema,
    of_batch: Callable[[MicroBatch], list[T]],
    merged: Callable[[T, T], T],
    most_rows: int = _VALUES_AT_ONCE,
) -> list[T]:
    """Merge each of `of_batch`'s results over all rows. Without rows there are none. Collective.

    The batches stay on the host, where they are read.
    """
    loader = loader.on_host()
    width = values_per_row(schema, loader, group)
    at_once = min(most_rows, max(1, _VALUES_AT_ONCE // max(width, 1)))

    def of_stretch(_: int, stretch: Loader) -> list[T] | None:
        found: list[T] | None = []
        for batch in stretch.sample(at_once=at_once):
            if signals.should_stop_first_pass():
                return None
            found = both(found, of_batch(batch))
        return found

    def both(first: list[T] | None, second: list[T] | None) -> list[T] | None:
        if first is None or second is None:
            return None
        return list(map(merged, first, second)) if first and second else first or second

    if (found := over_all_rows(loader, group, of_stretch, both, lambda whole: whole)) is None:
        raise Interrupted
    return found
