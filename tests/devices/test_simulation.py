"""The ways in which tests reach the simulated GPU."""

import torch

from tests import simulation


def send_and_read():
    with simulation.counting() as counts:
        values = torch.ones(4).to(simulation.simulator().NAME, non_blocking=True)
        (2 * values).sum().item()
    return values.device.type, counts.of("to device"), counts.of("wait", within="test_simulation")


def test_a_function_runs_on_the_device_of_each_rank():
    assert simulation.on_device(send_and_read, name="xpu", ranks=2) == [("xpu", 16, 1)] * 2


def test_a_program_tells_its_counts(tmp_path):
    (tmp_path / "send.py").write_text("import torch; torch.ones(1000).cuda()")
    assert (
        simulation.printed_counts(simulation.python(tmp_path / "send.py")).of("to device") == 4000
    )
