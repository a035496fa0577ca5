"""The training examples in docs/examples run as printed, and learn."""

import re

import pytest

from tests.support import ROOT, python, shared

# The lowest R2 on held-out data.
EXAMPLES = {
    "heat_equation": [0.99],
    "energies_and_forces": [0.98, 0.98, 0.98],  # validation's, then the energy and the forces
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


def printed(name, *words):
    """On two ranks. Other tests show that the ranks do not change the result."""
    script = ROOT / "docs" / "examples" / f"{name}.py"
    result = python(script, *words, ranks=2, env={"OMP_NUM_THREADS": "1"})
    assert result.stderr == ""
    numbers = re.findall(r"^([\w -]+): (\d\.\d+)", result.stdout, re.MULTILINE)
    return result.stdout, {label: float(number) for label, number in numbers}


@pytest.mark.long
def test_the_physics_informed_net_finds_the_diffusivity():
    lines, numbers = printed("physics_informed")
    assert numbers["Temperature R2"] > 0.999
    assert numbers["Diffusivity"] == pytest.approx(0.1, rel=0.03)
    assert all(f"Loss/{term}: " in lines for term in ("data", "residual", "boundary"))


@pytest.mark.long
def test_tox21_is_stopped_by_its_roc_auc():
    lines, numbers = printed("tox21", shared("data/deepchem/tox21_descriptors.csv"))
    assert "Stopped by patience" in lines
    assert "which had the best valid_roc_auc" in lines
    assert numbers["Test ROC-AUC"] > 0.77
