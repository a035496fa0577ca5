"""Each run finds its own files."""

import sys

import pytest

from hpctrain.settings.importing import Importer


def test_the_folder_of_one_run_serves_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "twin.py").write_text(f"NAME = {name!r}")
    (tmp_path / "first/lonely.py").write_text("")
    Importer().import_file(tmp_path / "first/twin.py")
    monkeypatch.chdir(tmp_path / "second")
    assert Importer().import_name("twin").NAME == "second"
    with pytest.raises(ModuleNotFoundError):
        Importer().import_name("lonely")
