"""The training examples in docs/examples run as printed, and learn."""

import re

import pytest

from tests.support import ROOT, python

# The lowest R2 on held-out data.
EXAMPLES = {
    "heat_equation": [0.99],
    "energies_and_forces": [0.98, 0.98],
    "behler_parrinello": [0.9999, 0.9995],
}


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_learns(tmp_path, name, ranks):
    script = ROOT / "docs" / "examples" / f"{name}.py"
    result = python(script, tmp_path, ranks=ranks, cwd=tmp_path, env={"OMP_NUM_THREADS": "1"})
    scores = re.findall(r"^[\w ,]+ R2: (\S+)$", result.stdout, re.MULTILINE)
    for score, lowest in zip(scores, EXAMPLES[name], strict=True):
        assert float(score) > lowest
    assert result.stderr == ""
