"""Scans the files of a data set on all ranks, and joins those that hold different fields."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from hpctrain.base.collectives import Communicator, run_on_all, run_on_root
from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.reader import holdings
from hpctrain.data.reader.absent_fields import scan_what_is_there, with_stand_ins
from hpctrain.data.reader.joining import ScannedSet, joined
from hpctrain.data.sizing import share
from hpctrain.data.sources.scan import ScannedFile, scan_files

T = TypeVar("T")
Item = TypeVar("Item")


def scan_shards(
    paths: list[str], fields: list[Field], comm: Communicator, reads_times: bool = False
) -> list[ScannedFile]:
    """Scan each file on one rank, and give all ranks shards that hold all fields. Collective.

    Most files hold all fields, so only a failed scan makes us look for files to join, and
    then for files that lack an optional field.
    """
    failures: list[InputError] = []

    def scan(some: Sequence[str]) -> list[ScannedFile] | None:
        try:
            return scan_files(some, fields, reads_times)
        except InputError as error:
            failures.append(error)
            return None

    def raise_failure() -> None:
        if failures:
            raise failures[0]

    shares = on_each_share(paths, scan, comm)
    if None in shares:
        if files := _scan_and_join(paths, fields, comm):
            return files
        if files := _scan_with_absent_fields(paths, fields, comm, reads_times):
            return files
        run_on_all(comm, raise_failure)
    return [file for theirs in shares for file in theirs or ()]


def _scan_with_absent_fields(
    paths: list[str], fields: list[Field], comm: Communicator, reads_times: bool
) -> list[ScannedFile]:
    """Return shards with stand-ins for the optional fields, or none if that does not help."""
    if not any(field.optional for field in fields):
        return []
    scan = partial(scan_what_is_there, fields=fields, reads_times=reads_times)
    files = [file for theirs in on_each_share(paths, scan, comm) for file in theirs]
    return run_on_all(comm, partial(with_stand_ins, files, fields))


def _scan_and_join(paths: list[str], fields: list[Field], comm: Communicator) -> list[ScannedFile]:
    """Return the joined shards, or none if the files do not keep their variables apart."""
    if len(paths) < 2 or not run_on_root(comm, partial(holdings.names_its_axes, paths[0])):
        return []
    shares = on_each_share(paths, holdings.contents_of, comm)
    contents: Mapping[str, frozenset[str]] = {p: n for some in shares for p, n in some.items()}
    held = run_on_root(comm, partial(holdings.holdings_of, contents, fields))
    if held is None:
        return []

    def scanned(one: holdings.FileSet) -> ScannedSet:
        scan = partial(scan_files, fields=[fields[n] for n in one.places], reads_times=True)
        shares = on_each_share(one.paths, scan, comm)
        return ScannedSet([file for theirs in shares for file in theirs], one.places)

    varying, static = list(map(scanned, held.varying)), list(map(scanned, held.static))
    if held.unused:
        used = [file for one in varying for file in one.files]
        check = partial(holdings.require_other_variables, held.unused, contents, fields, used)
        run_on_root(comm, check)
    return run_on_all(comm, partial(joined, varying, static, fields, paths))


def each_on_one_rank(
    items: Sequence[Item], work: Callable[[Item], T], comm: Communicator
) -> list[T]:
    """Share the work out, and return all results in order. Collective."""
    shares = on_each_share(items, lambda some: list(map(work, some)), comm)
    return [result for theirs in shares for result in theirs]


def on_each_share(
    paths: Sequence[Item], work: Callable[[Sequence[Item]], T], comm: Communicator
) -> list[T]:
    """Do `work` on this rank's share of the paths, and return the results of all ranks."""
    mine = share(len(paths), comm.rank, comm.size)
    return comm.allgather(run_on_all(comm, partial(work, paths[mine.start : mine.stop])))
