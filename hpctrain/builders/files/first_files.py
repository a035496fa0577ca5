"""Opens the files that a run begins with, and makes its record of them."""

from collections.abc import Callable, Mapping
from functools import partial

from hpctrain.base.collectives import Alone
from hpctrain.base.errors import InputError, Interrupted, listing
from hpctrain.base.units import parse_duration
from hpctrain.builders.file_splits import EarlierSides
from hpctrain.builders.files import inheriting
from hpctrain.builders.files.admission import with_contents
from hpctrain.builders.files.entries import entries_of, sides_in, signatures_of, with_side
from hpctrain.builders.files.waiting import open_once_there
from hpctrain.builders.files.whereabouts import Whereabouts, whereabouts
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.builders.periods import period_of
from hpctrain.cluster import signals
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.extents import Extents
from hpctrain.data.reader.file_digests import FileDigests
from hpctrain.data.reader.scanning import each_on_one_rank
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.sides import Sides
from hpctrain.data.reader.timed_files import timed_files
from hpctrain.data.sources.arrivals import QUIET_SECONDS, Arrivals
from hpctrain.data.sources.file_states import FileState
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.shards import ShardLoader
from hpctrain.runs import file_record
from hpctrain.runs.file_record import FileRecord, Instalment, RecordedFile
from hpctrain.settings.definitions import Settings

Opener = Callable[[object, object, EarlierSides], tuple[Loader, Loader | None]]


class FirstFiles:
    """The data that a run begins with, which each of its attempts opens in the same way.

    A resumed job is built on these files too, and then takes in the later ones. All methods are
    collective.

    Attributes:
        record: The run's record, or None unless its data is whole files that all ranks share.
        found: How the files differ from the record that an earlier attempt has left.
    """

    train: Loader
    valid: Loader | None

    def __init__(
        self, settings: Settings, group: Group, loaders: LoaderBuilder, open_data: Opener
    ) -> None:
        self._settings, self._group, self._loaders = settings, group, loaders
        self._open_data = open_data
        self.record: FileRecord | None = None
        self.found: Whereabouts | None = None
        if settings.follow and (settings.per_rank or not settings.train):
            raise InputError("follow needs paths as train, and goes without per_rank.")

    def open_anew(
        self, train: object, valid: object, source: FileRecord | None, waits: bool
    ) -> None:
        """Open the data of a new run. `source` is the record of a model that it goes on with."""
        settings, group = self._settings, self._group
        source = source or group.run_on_root(partial(inheriting.record_of_source, settings))
        if not settings.follow:
            self._open(train, valid, source, self._listed(settings.train))
            return

        def open_files(states: Mapping[str, FileState]) -> None:
            self._open(list(states), valid, source, [])
            self.take_digests(states)

        def scan(path: str) -> None:
            timed_files([path], self._loaders.fields_of_files(), Alone())

        patience = parse_duration(settings.stall_timeout) if waits else QUIET_SECONDS + 1
        open_once_there(settings.train, group, open_files, scan, patience)

    def open_again(self, train: object, valid: object) -> None:
        """Open what the run in `out` began with, wherever it is now and whatever has come since."""
        settings, group = self._settings, self._group
        stored = group.run_on_root(partial(file_record.read, settings.out or ""))
        found = stored and group.run_on_root(partial(whereabouts, stored, settings))
        if not (stored and found):
            self._open(train, valid, None, self._listed(settings.train))
            return
        if missing := [f.path for f in (*stored.first, *stored.valid) if f.path in found.missing]:
            if stored.is_followed:
                raise gone(missing, settings)
            # The same values may lie in other files. The run's identity will tell.
            source = stored if stored.keeps_sides else None
            self._open(train, valid, source, self._listed(settings.train))
            return
        self.record, self.found = (record := stored.moved(found.moved)), found
        used = [file.path for file in record.first if file.is_used]
        train = Extents(used, found.former_rows, period_of(settings, "period", used))
        valid = [file.path for file in record.valid if file.is_used] or valid

        def sides(catalog: Catalog) -> Sides | None:
            first = {file.path: file for file in record.first}
            return sides_in(catalog, first) if record.keeps_sides else None

        self.train, self.valid = self._open_data(train, valid, sides)
        if record.is_followed:
            self.take_digests()

    def read_later_instalments(self) -> None:
        """Read the record again, since the last job may have added to it until just now."""
        if self.record and self.found:
            stored = self._group.run_on_root(partial(file_record.read, self._settings.out or ""))
            if stored:
                self.record.instalments[1:] = stored.moved(self.found.moved).instalments[1:]

    def take_digests(self, states: Mapping[str, FileState] | None = None) -> None:
        """Take or check the digest of each file, whose writer may from then on add rows to it."""
        assert self.record and isinstance(self.train, ShardLoader)
        catalog, first = self.train.catalog, {entry.path: entry for entry in self.record.first}
        if catalog.digests:
            return
        if catalog.files[0].join:
            raise InputError(
                "follow needs files that each hold all the fields, and these are joined. Name a "
                "constant's file as in FILE::FIELD, or add files between runs, with init_from."
            )

        def checked(place: int) -> RecordedFile | None:
            if signals.should_stop_first_pass():
                return None
            file = catalog.files[place]
            return with_contents(first[file.path], file, catalog, (states or {}).get(file.path))

        entries = each_on_one_rank(range(len(catalog.files)), checked, self._group)
        if None in entries:
            raise Interrupted
        first |= {entry.path: entry for entry in entries if entry}
        digests = ((file, first[file.path].digest or "") for file in catalog.files)
        catalog.digests = FileDigests(catalog.fields).including(digests)
        self.record.first[:] = first.values()
        if (
            isinstance(self.valid, ShardLoader)
            and self._loaders.splitter.validates_on_part_of_train
        ):
            self.valid.catalog.digests = catalog.digests

    def _listed(self, paths: list[str]) -> list[str]:
        """Return the files that are there now, if a later attempt may have to tell new ones."""
        if not (self._settings.out and paths):
            return []
        return self._group.run_on_root(Arrivals(paths).present)

    def _open(
        self, train: object, valid: object, source: FileRecord | None, listed: list[str]
    ) -> None:
        """Open and split the data, and make a record of it."""
        settings, shared = self._settings, {}
        listed_for_validation = self._listed(settings.valid)

        def sides(catalog: Catalog) -> Sides | None:
            if source:
                shared.update(inheriting.earlier_entries(source, catalog, settings, self._group))
            return sides_in(catalog, shared) if shared else None

        self.train, self.valid = self._open_data(train, valid, sides)
        if (held := self._loaders.held) is None or not isinstance(self.train, ShardLoader):
            return
        first = Instalment(1, self._entries(self.train.catalog, listed, held))
        self.record = FileRecord([first], inheriting.split_of(settings), keeps_sides=bool(shared))
        if settings.valid and isinstance(self.valid, ShardLoader):
            nothing = Selection.first(0)
            self.record.valid = self._entries(self.valid.catalog, listed_for_validation, nothing)
        if source:
            self.record.inherited = inheriting.other_entries(source, shared, settings)
        if (
            source
            and isinstance(self.valid, ShardLoader)
            and (settings.valid or settings.valid_period)
        ):
            inheriting.warn_of_learned_rows(source, self.valid.catalog, settings, self._group)

    def _entries(self, catalog: Catalog, listed: list[str], held: Selection) -> list[RecordedFile]:
        files = {path: RecordedFile(path) for path in catalog.given_paths}
        files |= {path: with_side(one, at, held) for path, (at, one) in entries_of(catalog).items()}
        files |= {path: RecordedFile(path, is_used=False) for path in listed if path not in files}
        signatures = signatures_of(list(files), self._group)
        return [file._replace(signature=signatures[path]) for path, file in files.items()]


def gone(paths: list[str], settings: Settings) -> InputError:
    """Return the error for files that a run needs to resume, and that are not under `train`."""
    return InputError(
        f"{settings.out} was trained on {listing(paths, 3)}, which is no longer among its data. "
        "Put that back to resume the run, or set another out, with init_from to start from its "
        "weights."
    )
