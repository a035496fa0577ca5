"""The examples of docs/data.md run as printed."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.manual.pages import run_page, shown
from tests.support import ROOT, numbered_shards

EXAMPLES = [ROOT / "docs" / "examples" / f"{verb}_shards.py" for verb in ("write", "analyse")]


def test_inspect_prints_what_the_page_shows(run_here):
    numbered_shards(Path("shards"), [1200, 300], chunk=100)
    files, *rest = run_here("data.md", "hpctrain inspect").splitlines()
    files_shown, *rest_shown = shown("data.md", "hpctrain inspect")
    assert files.split("(")[0] == files_shown.split("(")[0]  # Their size depends on zlib and HDF5.
    assert rest == rest_shown


def test_a_simulation_writes_shards_and_two_groups_of_ranks_analyse_them(tmp_path):
    for path in EXAMPLES:
        (tmp_path / path.name).symlink_to(path)
    printed = run_page("data.md", tmp_path, "write_shards")
    shards = [h5py.File(path) for path in (tmp_path / "shards").iterdir()]
    assert len(shards) == 12
    for field in "xy":
        values = np.concatenate([shard[field] for shard in shards])
        mean = re.search(rf"{field}: 20000 rows, mean square (.*)", printed)[1]
        assert float(mean) == pytest.approx(np.square(values).sum(axis=1).mean())


def test_the_page_shows_the_analysis_as_it_is():
    code = EXAMPLES[1].read_text().split('"""')[2].strip()
    assert code in (ROOT / "docs" / "data.md").read_text()
