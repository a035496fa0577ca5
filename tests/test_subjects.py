"""The engine names no subject, and the table that leads to the subjects is light to import."""

import re

import pytest

from tests.support import ROOT, python

SUBJECT_WORDS = re.compile("has_grid|rollout|hdnnp|uses_jacobian|deepchem", re.IGNORECASE)


@pytest.mark.parametrize("package", ["train", "tasks", "loaders", "parallel"])
def test_the_engine_names_no_subject(package):
    paths = sorted((ROOT / "hpctrain" / package).rglob("*.py"))
    assert paths
    mentions = [
        f"{path.name}:{number}: {line.strip()}"
        for path in paths
        for number, line in enumerate(path.read_text().splitlines(), 1)
        # An objective's parameter has the name rollout, whatever the stepping behind it.
        if SUBJECT_WORDS.search(line.replace("rollout", "") if path.stem == "objective" else line)
    ]
    assert mentions == []


def test_checking_settings_loads_neither_torch_nor_a_subject():
    script = """
import sys
from hpctrain.builders import subjects
assert not {"numpy", "pydantic"} & sys.modules.keys()
assert subjects.with_presets({"model": "mlp"}) == {"model": "mlp"}
print(*sys.modules)
"""
    subjects = {f"hpctrain.{name}" for name in ("atoms", "grids", "integrations", "kalman")}
    assert not {"torch", *subjects} & set(python("-c", script).stdout.split())
