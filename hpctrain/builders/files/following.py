"""The supply of a run whose data grows: recorded instalments first, and then new ones."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hpctrain.base.errors import InputError, Interrupted, plural
from hpctrain.base.log import logger
from hpctrain.builders.files.admission import Admission, Admitted, seen_by_all
from hpctrain.builders.files.entries import sides_in, with_side
from hpctrain.builders.files.first_files import FirstFiles, gone
from hpctrain.builders.files.inheriting import same_entries
from hpctrain.builders.files.joining import joined, note_digests
from hpctrain.builders.files.watch import Watch
from hpctrain.builders.loaders import LoaderBuilder
from hpctrain.data import ShardedDataset
from hpctrain.data.growing import with_files
from hpctrain.data.reader.scanning import each_on_one_rank
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.sides import Sides
from hpctrain.data.sources.arrivals import Arrival
from hpctrain.distributed.group import Group
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.shards import ShardLoader
from hpctrain.models.scaled import ScaledModel
from hpctrain.report import console
from hpctrain.runs.file_record import Instalment, RecordedFile, latest_of
from hpctrain.settings.definitions import Settings
from hpctrain.train.progress import Progress
from hpctrain.train.supply import Supply, Trial


class GrowingFiles(Supply):
    """Gives each pass the files that the run's record has for it, and with `follow` adds to that.

    Args:
        adapt_gaps: Tells the model which places have targets in the training data. Collective.

    Attributes:
        keep: Stores a new instalment, before any step is taken with it. Collective.
    """

    may_grow = True
    train: ShardLoader

    def __init__(
        self,
        train: Loader,
        valid: Loader | None,
        scaled: ScaledModel,
        files: FirstFiles,
        loaders: LoaderBuilder,
        settings: Settings,
        group: Group,
        adapt_gaps: Callable[[Loader], None],
    ) -> None:
        super().__init__(train, valid)
        assert files.record
        self._files, self._record, self._loaders = files, files.record, loaders
        self._settings, self._group, self._adapt_gaps = settings, group, adapt_gaps
        self._fit = loaders.fit_of_new_files(self.train, scaled)
        self._taken: dict[str, RecordedFile] = {}
        self._held: Selection | None = None
        self._watch: Watch | None = None  # on rank 0
        self.keep: Callable[[Instalment], object] = bool

    def catch_up(self, progress: Progress) -> None:
        self._files.take_digests()
        for ours, first in ((self.train, self._files.train), (self.valid, self._files.valid)):
            if isinstance(ours, ShardLoader) and isinstance(first, ShardLoader):
                ours.catalog.digests = first.catalog.digests
        self._taken = latest_of(self._record.instalments[:1])
        gaps = {path for entry in self._record.first for path in entry.not_finite}
        self._has_gaps = bool(gaps or self.train.batching.roles.weights)
        gaps.update(self._settings.targets if self._settings.nan_as_missing else ())
        self._admission = Admission(self._fit, gaps, bool(self.train.batching.roles.weights))

        instalments, had = self._record.instalments, progress.instalments
        if len(instalments) < had:
            raise InputError(
                f"The record of the files in {self._settings.out} is cut short. Restore "
                "files.jsonl, or set another out, with init_from to start from this run's weights."
            )
        missing = self._files.found.missing if self._files.found else set()
        for number, instalment in enumerate(instalments):
            if lost := [file.path for file in instalment.files if file.path in missing]:
                if number < had:
                    raise gone(lost, self._settings)
                del instalments[number:]  # The checkpoint has learned nothing from these.
                break
        self._repeat(instalments[1:had])
        if self._settings.follow and self._group.rank == 0:
            self._watch = Watch(self._settings, latest_of(instalments).values())
            if progress.step:
                self._watch.settle()

    def begin_pass(self, progress: Progress, trial: Trial) -> None:
        instalments, had = self._record.instalments, progress.instalments
        due = [one for one in instalments[had:] if one.data_pass <= progress.data_pass]
        self._repeat(due)
        progress.instalments += len(due)
        is_new_ground = len(instalments) == had and progress.data_pass > 1
        if self._settings.follow and is_new_ground and self._take_in(progress.data_pass, trial):
            progress.instalments += 1

    def _repeat(self, instalments: list[Instalment]) -> None:
        """Take in recorded files, with the rows and the sides that they had."""
        if entries := list(latest_of(instalments).values()):
            again = partial(self._admission.again, data=self.train.data)
            admitted = each_on_one_rank(entries, again, self._group)
            whole = with_files(self.train.data, [one.matched for one in admitted], self._in_memory)
            note_digests(admitted, whole)
            self._taken |= {entry.path: entry for entry in entries}
            self._split(whole, sides_in(whole.reader.table.catalog.stored, self._taken))

    def _take_in(self, data_pass: int, trial: Trial) -> bool:
        """Take in the files that have arrived, and return whether the record has a new line."""
        group = self._group
        if not (arrivals := seen_by_all(self._watch, group)):
            return False
        phase, group.phase = group.phase, "taking in new files"

        def judged(arrival: Arrival) -> Admitted | str | None:
            return self._admission.judged(arrival, self.train.data, self._taken.get(arrival.path))

        verdicts = each_on_one_rank(arrivals, judged, group)
        reasons = {a.path: v for a, v in zip(arrivals, verdicts, strict=True) if isinstance(v, str)}
        entries = []
        with suppress(Interrupted):  # The files come again, and the next step answers the signal.
            whole, admitted, clashes = joined(
                self.train.data,
                [verdict for verdict in verdicts if isinstance(verdict, Admitted)],
                self._in_memory,
                lambda rows: trial(ShardLoader(rows, self.train.batching)) if len(rows) else None,
            )
            reasons |= clashes
            entries = self._add(admitted, whole) if admitted else []
        if self._watch:
            for entry in entries:
                self._watch.note_taken(entry)
            for path, state, _ in (one for one in arrivals if one.path in reasons):
                self._watch.set_aside(path, state)
        instalment = Instalment(data_pass, entries, self._not_yet_said(reasons))
        if has_news := bool(entries or instalment.left_out):
            self._record.instalments.append(instalment)
            self.keep(instalment)
            group.run_on_root(partial(self._tell, instalment))
        group.phase = phase
        return has_news

    def _add(self, admitted: list[Admitted], whole: ShardedDataset) -> list[RecordedFile]:
        """Split the new rows, and return the files' entries."""
        before, catalog = self.train.catalog, whole.reader.table.catalog.stored
        entries = [one.entry for one in admitted]
        learned = same_entries(self._record.inherited, entries, has_same_split=True)
        is_renewed = any(entry.path in before.places for entry in entries)
        if self._held is None or self._settings.series or is_renewed or learned:
            earlier = sides_in(catalog, learned | {p: e for p, e in self._taken.items() if e.rows})
        else:  # The same, without a walk over all files.
            earlier = Sides(Selection.first(len(before)), self._held)
        held, starts = self._split(whole, earlier), catalog.file_edges
        entries = [with_side(one, int(starts[catalog.places[one.path]]), held) for one in entries]
        self._taken |= {entry.path: entry for entry in entries}
        return entries

    def _split(self, whole: ShardedDataset, earlier: Sides) -> Selection:
        """Make the loaders for all the data, and return the stored rows that are held out."""
        splitter, valid = self._loaders.splitter, self.valid
        so_far = valid.data if isinstance(valid, ShardLoader) else None
        rest, held_out, self._held = splitter.split_grown(whole, so_far, earlier)
        rest.reader.share_if_small(self._group)
        self.train = ShardLoader(rest, self.train.batching)
        if valid and held_out is not None and held_out is not so_far:
            self.valid = ShardLoader(held_out, valid.batching)
        if self._has_gaps:  # Places that had no target so far may have one now.
            with suppress(Interrupted):  # A resume does this again.
                self._adapt_gaps(self.train)
        return self._held

    @property
    def _in_memory(self) -> list[ShardedDataset]:
        """The parts of the data so far, whose rows need not be read again."""
        parts = (one for one in (self.train, self.valid) if isinstance(one, ShardLoader))
        return [one.data for one in parts if one.catalog is self.train.catalog]

    def _not_yet_said(self, reasons: dict[str, str]) -> dict[str, str]:
        said = (
            {path for one in self._record.instalments for path in one.left_out} if reasons else ()
        )
        return {path: why for path, why in reasons.items() if why and path not in said}

    def _tell(self, instalment: Instalment) -> None:
        for path, reason in instalment.left_out.items():
            which = "A new file" if path in reason else path
            logger.warning(f"{which} is left out until it changes. {reason}")
        if (count := len(instalment.files)) and self._settings.print_loss:
            console.say(
                f"Pass {instalment.data_pass:,} takes in {count:,} {plural('file', count)}",
                f"Rows: {self.train.rows:,}",
                f"Validation rows: {self.valid.rows:,}" if self.valid else None,
            )
