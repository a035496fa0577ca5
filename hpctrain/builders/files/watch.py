"""Rank 0's watch over the folders of a run that follows its data."""

from collections.abc import Hashable, Iterable
from pathlib import Path

from hpctrain.data.sources.arrivals import Arrival, Arrivals, is_written_whole
from hpctrain.data.sources.file_states import FileState
from hpctrain.data.sources.paths import identity
from hpctrain.runs.file_record import RecordedFile
from hpctrain.settings.definitions import Settings


class Watch(Arrivals):
    """The arrivals under `train`, without validation files and other names of known files."""

    def __init__(self, settings: Settings, taken: Iterable[RecordedFile]) -> None:
        super().__init__(settings.train)
        self._valid = settings.valid
        self._names: dict[Hashable, str] = {}
        for entry in taken:
            self.note_taken(entry)

    def look(self) -> list[Arrival]:
        found, own = super().look(), {}
        of_validation = set(map(identity, Arrivals(self._valid).present() if found else ()))
        for one in sorted(found, key=lambda one: Path(one.path).is_symlink()):
            key = identity(one.path)
            if key in of_validation or key in own or self._names.get(key, one.path) != one.path:
                self.set_aside(one.path, one.state, is_final=True)
            else:
                own[key] = one
        return list(own.values())

    def note_taken(self, entry: RecordedFile) -> None:
        """Offer a file again only if its writer may have added rows to it."""
        if entry.state:
            self._names[identity(entry.path)] = entry.path
            self.set_aside(entry.path, FileState(*entry.state), is_written_whole(entry.path))
