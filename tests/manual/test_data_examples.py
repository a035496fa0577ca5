"""The examples of docs/data.md run as printed."""

import re

import h5py
import numpy as np
import pytest

from tests.support import ROOT, python

EXAMPLES = [ROOT / "docs" / "examples" / f"{verb}_shards.py" for verb in ("write", "analyse")]


def test_a_simulation_writes_shards_and_two_groups_of_ranks_analyse_them(tmp_path):
    _, analysis = (python("-m", "mpi4py", path, tmp_path, ranks=3) for path in EXAMPLES)
    shards = [h5py.File(path) for path in tmp_path.iterdir()]
    assert len(shards) == 9
    for field in "xy":
        values = np.concatenate([shard[field] for shard in shards])
        mean = re.search(rf"{field}: 15000 rows, mean square (.*)", analysis.stdout)[1]
        assert float(mean) == pytest.approx(np.square(values).sum(axis=1).mean())


def test_the_page_shows_the_analysis_as_it_is():
    code = EXAMPLES[1].read_text().split('"""')[2].strip()
    assert code in (ROOT / "docs" / "data.md").read_text()
