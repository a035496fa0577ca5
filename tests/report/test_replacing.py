"""What a report may replace."""

from hpctrain import DistributedTrainer
from hpctrain.cli.main import main
from tests.training import regression


def test_a_report_replaces_only_an_earlier_report(tmp_path, capsys):
    DistributedTrainer(epochs=1, out=tmp_path, report=False).fit(regression())
    page = tmp_path / "report.html"
    page.write_text("<title>My own notes</title>")
    assert main(["report", str(tmp_path)]) == 2
    assert "is no report of hpctrain" in capsys.readouterr().err
    assert page.read_text() == "<title>My own notes</title>"
    page.unlink()
    assert main(["report", str(tmp_path)]) == main(["report", str(tmp_path)]) == 0
