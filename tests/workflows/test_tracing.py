"""A trace holds for any number of rows, or is refused."""

import pytest
import torch

from hpctrain.workflows.tracing import FixedValue, trace

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def checking(x):
    assert len(x) == len(x + 1)
    if x.shape != (x + 1).shape or x.shape[0] == 0:
        raise ValueError
    return x * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] > 5000 else x,
        lambda x: x * 2 if len(x) > 5000 else x,
        lambda x: x * 2 if x.T.size(1) * 8 > 5000 else x,
        lambda x: x * 2 if x.numel() > 5000 else x,
        lambda x: x * 2 if x.shape[0] // 5000 > 0 else x,
        lambda x: torch.cat([part.sin() for part in x.split(4096)]),
        lambda x: torch.cat(torch.split(x.T, 4096, dim=1), 1).T,
        lambda x: torch.cat([x[at : at + 4096] for at in range(0, x.shape[0], 4096)]),
    ],
)
def test_python_may_not_act_on_the_number_of_rows(function):
    with pytest.raises(FixedValue, match=r"test_tracing.py, line \d+ uses the number of rows"):
        trace(Model(function), (torch.rand(3, 3),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(x.shape[0], -1) + torch.zeros(x.size(0), 1),
        lambda x: x * 2 if x.shape[1] > 2 and len(x[0]) == 3 else x,
        lambda x: sum(x[:, column] for column in range(x.shape[1])),
        lambda x: torch.cat(x.split(2, dim=1)[::-1], 1),
        checking,
    ],
)
def test_other_uses_of_sizes_hold_for_many_rows(function):
    traced, rows = trace(Model(function), (torch.rand(3, 3),)), torch.rand(6000, 3)
    torch.testing.assert_close(traced(rows), function(rows))


def test_torchs_own_layers_may_check_their_sizes():
    model = Model(lambda x: model.lstm(x[:, None])[0])
    model.lstm, rows = torch.nn.LSTM(3, 2, batch_first=True), torch.rand(50, 3)
    torch.testing.assert_close(trace(model, (rows[:3],))(rows), model(rows))
