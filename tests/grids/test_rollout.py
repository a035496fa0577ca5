"""Channels, residuals and rollouts against a loop in plain PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import Compare, DistributedTrainer, InputError, load_model
from tests.ranks import on_ranks
from tests.training import assert_close, flat
from tests.weather import save, save_pieces, weather, windows

WHOLE = weather(24)
SETTINGS = {
    "inputs": ["t", "sun", "z", "terrain", "hour"], "targets": ["z", "t"], "weights": "area",
    "constants": ["terrain", "area"], "window": [2, 1], "series": True, "grid_axes": [-2, -1],
    "residual": True, "rollout": 3, "batch_size": 8, "epochs": 2, "lr": 0.01, "shuffle": False,
    "print_loss": False, "report": False, "threads": 1,
}  # fmt: skip


class Net(nn.Sequential):
    """It notes the terrain that it sees, which tells where a patch lies."""

    def __init__(self, channels=11, outputs=3):
        torch.manual_seed(0)
        super().__init__(nn.Conv2d(channels, 5, 3, padding=1), nn.Tanh(), nn.Conv2d(5, outputs, 1))
        self.double()
        self.seen = []

    def forward(self, x):
        self.seen.append(x.detach().clone())
        return super().forward(x)


def scale(values, axes):
    return values.mean(axes, keepdim=True)[0], values.std(axes, keepdim=True)[0]


class Plain:
    """What the settings above stand for. `steps` are those that training uses."""

    def __init__(self, net, steps=24, starts=20):
        self.net, self.fields = net, {name: torch.tensor(WHOLE[name].values) for name in WHOLE}
        t, z, sun, hour = (self.fields[name][:steps] for name in ("t", "z", "sun", "hour"))
        self.scales = {
            "t": scale(t, (0, 1, 2)),
            "z": scale(z, (0, 2, 3)),
            "sun": scale(sun, (0, 1, 2)),
        }
        self.scales |= {
            "hour": scale(hour, 0),
            "terrain": scale(self.fields["terrain"].repeat(steps, 1, 1), (0, 1, 2)),
        }
        changes = {
            name: values.diff(dim=0)[1 : 1 + starts] for name, values in (("t", t), ("z", z))
        }
        self.of_change = {"t": changes["t"].std(), "z": scale(changes["z"], (0, 2, 3))[1]}

    def forecast(self, starts, count, patch=lambda values: values):
        def read(name, steps):
            return torch.tensor(windows(WHOLE[name], starts, steps))

        def scaled(name, values):
            return (values - self.scales[name][0]) / self.scales[name][1]

        t, z, found = patch(read("t", [0, 1])), patch(read("z", [0, 1])), []
        terrain = patch(self.fields["terrain"].expand(len(starts), 1, -1, -1))
        for lead in range(count):
            hour = scaled("hour", read("hour", [lead, lead + 1]))[..., None, None].expand_as(t)
            sun = scaled("sun", patch(read("sun", [lead, lead + 1])))
            parts = [
                scaled("t", t),
                sun,
                scaled("z", z).flatten(1, 2),
                scaled("terrain", terrain),
                hour,
            ]
            change = self.net(torch.cat(parts, 1))
            z = torch.stack([z[:, 1], z[:, 1] + change[:, :2] * self.of_change["z"]], 1)
            t = torch.stack([t[:, 1], t[:, 1] + change[:, 2] * self.of_change["t"]], 1)
            found.append((z[:, 1], t[:, 1]))
        return [torch.stack(steps, 1) for steps in zip(*found, strict=True)]

    def trained(self, corners=None):
        optimizer = torch.optim.Adam(self.net.parameters(), 0.01)
        for starts in [range(8), range(8, 16), range(16, 20)] * 2:
            places = corners and corners.pop(0)

            def patch(values, places=places):
                if places is None:
                    return values
                return torch.stack(
                    [v[..., y : y + 4, x : x + 5] for v, (y, x) in zip(values, places, strict=True)]
                )

            area = patch(self.fields["area"][:, None].expand(len(starts), 6, 8))
            total = weight = 0
            for name, found in zip("zt", self.forecast(starts, 3, patch), strict=True):
                true = patch(torch.tensor(windows(WHOLE[name], starts, [2, 3, 4])))
                weights = area.reshape(
                    len(starts), *[1] * (true.ndim - 3), *area.shape[1:]
                ).expand_as(true)
                total += (weights * ((found - true) / self.of_change[name]) ** 2).sum()
                weight += weights.sum()
            optimizer.zero_grad()
            (total / weight).backward()
            optimizer.step()
        return flat(self.net)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return save_pieces(WHOLE, tmp_path_factory.mktemp("weather"), [7, 8])


def fitted(files, net=None, **changes):
    trainer = DistributedTrainer(net := net or Net(), **SETTINGS | changes)
    return trainer, net, trainer.fit(files)


def corners_seen(net):
    mean, deviation = Plain(None).scales["terrain"]
    terrain = ((torch.tensor(WHOLE.terrain.values) - mean) / deviation).reshape(6, 8)
    return [
        [divmod(int((terrain - row[8, 0, 0]).abs().argmin()), 8) for row in x]
        for x in net.seen[::3]
    ]


@pytest.mark.filterwarnings("ignore:.*chunks of")
@pytest.mark.parametrize(
    "changes", [{}, {"crop": [4, 5]}, {"crop": [4, 5], "memory_budget": "9kB"}], ids=str
)
def test_training_is_that_of_a_plain_loop(files, changes):
    _, net, _ = fitted(files, **changes)
    corners = corners_seen(net) if changes else None
    assert not corners or len({corner for step in corners for corner in step}) > 8
    assert_close(flat(net), Plain(Net()).trained(corners), 1e-9)


def results(files, folder):
    found = []
    for budget in ("1MB", "20kB"):
        changes = {
            "crop": 4,
            "shuffle": True,
            "valid_fraction": 0.3,
            "valid_rollout": 4,
            "memory_budget": budget,
        }
        if folder:  # in two attempts
            fitted(files, **changes, epochs=1, out=folder / budget)
        trainer, net, history = fitted(files, **changes, out=folder and folder / budget)
        forecast = [values.ravel() for values in trainer.predict(files, rollout=3)]
        found.append(np.concatenate([flat(net), *history["valid_rmse_by_lead/z"], *forecast]))
    return found


def test_three_ranks_that_resume_agree_with_one(files, tmp_path):
    for found in on_ranks(3, results, files, tmp_path):
        assert_close(found, results(files, None), 1e-9)


def test_validation_and_predictions_are_those_of_a_plain_loop(files, tmp_path):
    trainer, net, history = fitted(files, valid_fraction=1 / 3, valid_rollout=5, out=tmp_path)
    plain = Plain(net, steps=16, starts=12)
    with torch.no_grad():
        for found, expected in zip(
            trainer.predict(files, 4, 5), plain.forecast(range(0, 20, 5), 4), strict=True
        ):
            assert_close(found, expected, 1e-9)
        _, forecast = plain.forecast([16, 17], 5)
    true, area = windows(WHOLE.t, [16, 17], range(2, 7)), WHOLE.area.values[:, None]
    for key, guess in {
        "rmse": forecast.numpy(),
        "persistence": windows(WHOLE.t, [16, 17], [1]),
    }.items():
        errors = np.sqrt((area * (guess - true) ** 2).mean((0, 2, 3)) / area.mean())
        assert_close(history[f"valid_{key}_by_lead/t"][-1], errors, 1e-9)
    fields = [windows(WHOLE[name], [3], [0, 1]) for name in ("t", "sun", "z", "hour")]
    fields.insert(3, WHOLE.terrain.values[None])
    with torch.no_grad():
        assert_close(
            load_model(tmp_path, Net())(*map(torch.tensor, fields))[1],
            plain.forecast([3], 1)[1],
            1e-9,
        )


@pytest.mark.parametrize("model", ["mlp", Net])
def test_a_trained_model_takes_another_grid_and_another_orientation(files, tmp_path, model):
    trainer = DistributedTrainer(model, **SETTINGS | {"epochs": 1})
    trainer.fit(files)
    larger = weather(5, 9, 12)
    z, t = trainer.predict(save(larger, tmp_path / "a.nc"), rollout=2)
    assert (z.shape, t.shape) == ((3, 2, 2, 9, 12), (3, 2, 9, 12))
    turned = save(larger.isel(lat=slice(None, None, -1)), tmp_path / "b.nc")
    assert_close(trainer.predict(turned, rollout=2)[1], t[:, :, ::-1].copy())
    with pytest.raises(InputError, match=r"has the level 850, but .* level 850, 500"):
        trainer.predict(save(larger.isel(level=[0]), tmp_path / "c.nc"))


@pytest.mark.parametrize("standardize", [True, False])
def test_land_is_filled_with_the_mean_in_every_step(tmp_path, capsys, standardize):
    sea = save(WHOLE.where(WHOLE.terrain < 1500), tmp_path / "sea.nc")
    settings = {
        "inputs": "t",
        "targets": "t",
        "weights": [],
        "constants": [],
        "standardize": standardize,
    }
    with pytest.raises(InputError, match=r"'t' has values that are NaN.*nan_as_missing"):
        fitted(sea, Net(2, 1), **settings)
    _, net, history = fitted(sea, Net(2, 1), nan_as_missing=True, **settings)
    assert np.isfinite(history["train_loss"]).all()
    assert "Missing values of t are filled with its mean" in capsys.readouterr().out
    mean = 0 if standardize else WHOLE.t.where(WHOLE.terrain < 1500).mean().item()
    assert_close(torch.cat(net.seen)[..., torch.tensor(WHOLE.terrain.values >= 1500)], mean, 1e-9)


class Zeros(nn.Linear):
    def __init__(self, steps):
        super().__init__(1, 1, dtype=torch.float64)
        self.steps = steps

    def forward(self, past, *others):
        self.others = others
        return 0 * self.bias * past[:, -self.steps :]


@pytest.mark.parametrize("standardize", [True, False])
def test_without_a_grid_zeros_are_persistence_and_a_map_is_kept(files, standardize):
    settings = {
        "inputs": ["t", "terrain"],
        "targets": "t",
        "window": [3, 2],
        "grid_axes": [],
        "dilation": 2,
        "rollout": 2,
    }
    trainer, net, _ = fitted(files, Zeros(2), standardize=standardize, **settings)
    assert_close(trainer.predict(files, rollout=3), windows(WHOLE.t, range(20), [4] * 6))
    assert np.corrcoef(net.others[0][0].ravel(), WHOLE.terrain.values.ravel())[0, 1] > 0.99999
    true, area = windows(WHOLE.t, range(12), [6, 8, 10, 12]), WHOLE.area.values[:, None]
    errors = np.sqrt(
        (area * (true - windows(WHOLE.t, range(12), [4])) ** 2).mean((0, 2, 3)) / area.mean()
    )
    assert_close(trainer.evaluate(files)["rmse_by_lead/t"], errors)


def test_rows_without_time_arrays_and_objectives_take_channels_too(files):
    def objective(model, batch):
        return Compare(model(batch["z"]), batch["t"])

    settings = {
        "inputs": "z",
        "targets": "t",
        "grid_axes": [-2, -1],
        "epochs": 2,
        "print_loss": False,
    }
    arrays, nets = {name: WHOLE[name].values for name in "zt"}, [Net(2, 1) for _ in range(4)]
    paths = sorted(files.iterdir(), reverse=True)
    DistributedTrainer(nets[0], **settings).fit(paths)
    DistributedTrainer(nets[1], **settings).fit(arrays)
    DistributedTrainer(nets[2], objective=objective, **settings).fit(arrays)
    DistributedTrainer(nets[3], crop=3, valid_fraction=0.25, **settings).fit(paths)
    assert_close(flat(nets[1]), flat(nets[0]))
    assert_close(nets[2].seen[0], nets[0].seen[0])
    assert {tuple(x.shape) for x in nets[3].seen} == {(18, 2, 3, 3), (6, 2, 6, 8)}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"window": []}, "series needs window"),
        ({"grid_axes": [0, 1]}, "'z' has the grid .* Negative grid_axes|Negative grid_axes"),
        ({"grid_axes": [1, 2]}, r"one step of 't' has the shape \[6, 8\]"),
        ({"crop": 7}, r"crop is \[7, 7\], which is larger"),
        ({"targets": "z[:, 0]"}, "needs a target that is among the inputs"),
        ({"targets": "t"}, r"must give one tensor of \[rows, 1, 6, 8\], and it gives \[rows, 3"),
        ({"window": [1, 1]}, r"does not fit its inputs, float64 \[rows, 6, 6, 8\]"),
        ({"rollout": 30}, "A window of 32 steps is longer"),
        ({"weights": "level", "constants": ["terrain", "level"]}, "neither a map on the grid"),
    ],
    ids=str,
)
def test_mistakes_are_named(files, changes, words):
    with pytest.raises(InputError, match=words):
        fitted(files, **changes)
