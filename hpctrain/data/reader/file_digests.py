"""A digest of each file's values, for data that a running program may still add to.

The checksums of blocks belong to one list of files. These digests hold for any list, and for the
first rows of a file that has become longer.
"""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.reader.catalog import Catalog
from hpctrain.data.reader.checksums import Unchecked
from hpctrain.data.reader.digests import checksum, digest
from hpctrain.data.reader.selection import Selection
from hpctrain.data.reader.windows import with_frames
from hpctrain.data.sources.scan import ScannedFile
from hpctrain.data.sources.source import Stamp, changed, stamps_now

_BUDGET = 2**26


class Contents(NamedTuple):
    """What a pass over all values of a file has found.

    Attributes:
        not_finite: The paths of the fields that hold NaN or infinity.
    """

    digest: str
    not_finite: tuple[str, ...]


def contents_of(file: ScannedFile, fields: Mapping[str, Field]) -> Contents:
    """Read the scanned rows of a file, as it holds them now."""
    catalog = Catalog([file], fields)
    outputs = {name: with_frames(output, None) for name, output in catalog.outputs.items()}
    table = Unchecked(catalog, Selection.first(len(catalog)), outputs, _BUDGET)
    sums, not_finite = dict.fromkeys(outputs, 0), set()
    for start, stop in pairwise(table.blocks.edges.tolist()):
        for name, values in table.read(start, stop).items():
            sums[name] = checksum(values, sums[name])
            if not _is_finite(values):
                not_finite.add(outputs[name].field.path)
    return Contents(digest(sums.values()), tuple(sorted(not_finite)))


class FileDigests:
    """Tells a file that was touched or extended from one whose scanned rows have changed."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = fields
        self._known: dict[str, tuple[ScannedFile, str]] = {}
        self._compared: dict[str, tuple[Stamp, ...]] = {}

    def including(self, files: Iterable[tuple[ScannedFile, str]]) -> "FileDigests":
        """Return digests that also know these files, each of which comes with its digest."""
        other = copy.copy(self)
        other._known = self._known | {file.path: (file, digest) for file, digest in files}
        return other

    def vouches_for(self, file: ScannedFile) -> bool:
        """Answer as `Checksums.vouches_for` does."""
        if (now := stamps_now(file.stamps)) in (file.stamps, self._compared.get(file.path)):
            return True
        scanned, known = self._known[file.path]
        found = None
        with suppress(InputError):
            found = contents_of(scanned, self._fields).digest
        if stamps_now(file.stamps) != now:  # This read has met the writer too.
            return False
        if found != known:
            raise changed(file.path)
        self._compared[file.path] = now
        return False


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype.hasobject:  # text, or ragged rows
        return all(_is_finite(row) for row in values.flat if isinstance(row, np.ndarray))
    return values.dtype.kind not in "fc" or bool(np.isfinite(values).all())
