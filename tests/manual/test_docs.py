"""The manual runs as printed and matches the code. Run as a program, this renews the reference."""

import importlib
import inspect
import json
import re
import runpy

import pytest
from ase import Atoms
from ase.calculators.fd import calculate_numerical_forces
from numpy.testing import assert_allclose

from hpctrain.ase import Calculator
from hpctrain.cli.flags import default_text
from hpctrain.settings.definitions import Settings, is_free, sections
from tests.manual.pages import blocks, run_page, shown
from tests.support import ROOT, numbered_shards, python, shared
from tests.workflows import test_mixtures

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "settings.md"
INTRODUCTION = """# Settings

<!-- Generated from hpctrain/settings/definitions.py by `python -m tests.manual.test_docs`. -->

Each is a flag (`--hidden 64 64`), a line of YAML (`hidden: [64, 64]`) and a keyword in Python.
Flags win over the file, and `none` unsets a value. Relative paths start from the working directory.
Sizes are written like `256MiB`, and times like `90s`, `10m`, `1h30m` or `01:30:00`.

Names of files and fields are taken as written, so `007`, `1.10` and `2025-01-31` need no quotes.
The values of `model_args` are typed as YAML types them, and quotes keep them text.

A warning names a flag or a `KEY=VALUE` key that is given twice with different values, of which the
last wins. A warning also names a setting that has no effect, such as `keep_best` without
`patience`, or `ranks` under a launcher that has started another number.

Those marked ↻ may change when a run resumes.
"""


def reference():
    lines = [INTRODUCTION]
    for heading, names in sections().items():
        lines += [f"## {heading}\n", "| Setting | Default | Meaning |", "| --- | --- | --- |"]
        for name in names:
            default, meaning = default_text(name), Settings.model_fields[name].description
            lines.append(
                f"| `{name}`{' ↻' * is_free(name)} | {default and f'`{default}`'} | {meaning} |"
            )
        lines.append("")
    return "\n".join(lines)


def test_the_settings_reference_is_current():
    assert REFERENCE.read_text() == reference()


# Those that take arguments are files in docs/examples, and have tests of their own.
SCRIPTS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"))
    if "sys.argv" not in code
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(SCRIPTS[name])
    if re.search("mpi4py|register_optimizer", SCRIPTS[name]):  # these would change this process
        python(script, ranks=3)
    elif name.startswith("data"):  # that page assumes some shards
        numbered_shards(tmp_path / "run", [5, 3])
        runpy.run_path(str(script))
    else:
        runpy.run_path(str(script))


def test_the_growing_objective_is_the_one_that_is_compared_with_a_plain_loop():
    assert inspect.getsource(test_mixtures.growing) in blocks("objectives.md", "python")


def test_the_page_on_fields_makes_a_forecast_from_the_line_of_inspect(tmp_path):
    (tmp_path / "era5").symlink_to(shared("data/fields/era5"))
    advice = python("-m", "hpctrain", "inspect", "era5", cwd=tmp_path).stdout.splitlines()
    assert set(shown("fields.md", "hpctrain inspect")) <= set(advice)
    output = run_page("fields.md", tmp_path)
    ours, persistence = re.search(
        r"RMSE by lead: (\S+),.*Persistence by lead: (\S+),", output
    ).groups()
    assert float(ours) < 0.85 * float(persistence)
    assert "{'time': 31, 'lead': 24, 'latitude': 33, 'longitude': 49}" in output
    assert "Wrote 1 rows to newest.nc" in output
    assert "Wrote 24 rows to region.nc" in output


def test_the_page_on_atoms_trains_both_potentials(tmp_path):
    for name in ("input.data", "input.nn"):
        (tmp_path / name).symlink_to(shared(f"data/atoms/carbon_chain/{name}"))
    output = run_page("atoms.md", tmp_path)
    built_in, own = map(float, re.findall(r"^forces \| .* R2: (\S+)", output, re.M))
    assert built_in > 0.9 and own > 0.65
    atoms = Atoms("CH", [(0, 0, 0), (0, 0, 1.1)], calculator=Calculator(tmp_path / "net"))
    assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-4), atol=1e-5)


def test_the_page_on_a_running_simulation_ends_with_all_its_rows(tmp_path):
    output = run_page("live.md", tmp_path)
    assert "Epoch: 22" in output
    found = json.loads((tmp_path / "run/summary.json").read_text())
    assert (found["train_rows"], found["valid_rows"]) == (900, 100)
    assert found["valid_r2"] > 0.99


def test_the_tutorial_runs_from_top_to_bottom(tmp_path):
    output = run_page("tutorial.md", tmp_path)
    errors = [float(error) for error in re.findall(r"Validation RMSE: (\S+)", output)]
    assert len(errors) == 2 and max(errors) < 4.5
    assert (tmp_path / "runs" / "tutorial" / "plant.pt").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def written(name, thing):
    """With its signature, unless it is an error or a base to derive from."""
    if isinstance(thing, type) and (issubclass(thing, BaseException) or inspect.isabstract(thing)):
        return name
    parameters = inspect.signature(thing).parameters.values()
    if name in ("Batch", "Shard"):  # which only the reader makes
        return name
    bare = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
    return name + re.sub(r"<built-in function (\w+)>", r"\1", str(bare)).replace("'", '"')


def test_the_api_page_lists_exactly_the_public_names():
    for name, text in re.findall(
        r"^## `(.*)`((?:\n(?!## ).*)*)", (ROOT / "docs/python.md").read_text(), re.M
    ):
        table = re.search(r"\| Name \|.*\n((?:\|.*\n?)+)", text)[1]
        listed = re.findall(r"`(\w+)", "".join(row.split("|")[1] for row in table.splitlines()))
        module = importlib.import_module(name)
        assert sorted(listed) == sorted(module.__all__)
        assert all(getattr(module, public).__doc__ for public in listed)
        for public in listed:
            assert f"`{written(public, getattr(module, public))}`" in table


if __name__ == "__main__":
    REFERENCE.write_text(reference())
