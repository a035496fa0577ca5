"""Files as they were at an earlier time, before their writer added rows to them."""

from collections.abc import Mapping

from hpctrain.data.periods import Period
from hpctrain.data.reader.period_rows import part_of
from hpctrain.data.sources.scan import ScannedFile


class Extents(list[str]):
    """Paths of files, of which some are to be read only up to a number of rows.

    Attributes:
        period: The period within which those rows are counted.
    """

    def __init__(self, paths: list[str], rows: Mapping[str, int], period: Period | None) -> None:
        super().__init__(paths)
        self.rows, self.period = rows, period

    def cut(self, files: list[ScannedFile]) -> list[ScannedFile]:
        rows = self.rows
        return [first_rows(file, rows[file.path]) if file.path in rows else file for file in files]


def first_rows(file: ScannedFile, rows: int) -> ScannedFile:
    """Return the file up to so many rows. A group of several trajectories is never cut."""
    if file.rows <= rows:
        return file
    groups = []
    for group in file.groups:
        if rows < group.rows and group.trajectories == 1:
            group = part_of(group, range(rows))
        groups.append(group)
        if (rows := rows - group.rows * group.trajectories) <= 0:
            break
    return file._replace(groups=tuple(groups))
