"""The training examples in docs/examples run as printed, and learn."""

import re

import pytest

from tests.manual.pages import changed, printed_by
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
    return with_numbers(result.stdout)


def printed_here(name, changes):
    code = (ROOT / "docs" / "examples" / f"{name}.py").read_text()
    return with_numbers(printed_by(changed(code, changes)))


def with_numbers(lines):
    numbers = re.findall(r"^([\w -]+): (\d\.\d+)", lines, re.MULTILINE)
    return lines, {label: float(number) for label, number in numbers}


def test_a_short_physics_informed_run_moves_towards_the_diffusivity():
    lines, numbers = printed_here("physics_informed", {"epochs=300": "epochs=20"})
    assert numbers["Temperature R2"] > 0.5
    assert numbers["Diffusivity"] < 0.25  # It starts at 0.3.
    assert all(f"Loss/{term}: " in lines for term in ("data", "residual", "boundary"))


def test_a_short_tox21_run_beats_chance(monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(shared("data/deepchem/tox21_descriptors.csv"))])
    _, numbers = printed_here("tox21", {"patience=4": "patience=4, epochs=2"})
    assert numbers["Test ROC-AUC"] > 0.6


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
