"""Models that come with weights: tied, frozen, in evaluation mode, or too deep to keep a graph."""

import shutil
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from hpctrain import DistributedTrainer, InputError
from hpctrain.runs.model_file import read_model
from tests.training import assert_close, flat, regression, saved_weights, small_net

DATA = regression(8)
QUIET = {"print_loss": False, "report": False, "batch_size": 4, "epochs": 1}


def fit(model, valid=None, data=DATA, **settings):
    return DistributedTrainer(model, **QUIET | settings).fit(data, valid)


def tied():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    return model.double()


@pytest.mark.parametrize("name", ["0.weight", "1.weight", "module.1.weight"])
def test_a_tied_weight_loads_by_any_of_its_names(name, tmp_path):
    weight, model = torch.arange(9.0).reshape(3, 3).double() / 9, tied()
    save_file({name: weight}, file := tmp_path / "w.safetensors")
    fit(model, data=regression(8, outputs=3), init_from=file, optimizer="sgd lr=1e-15")
    assert_close(model[1].weight.detach(), weight)


def test_a_download_that_was_cut_short_is_called_so(tmp_path):
    save_file(small_net().state_dict(), file := tmp_path / "w.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="is cut short"):
        fit(small_net(), init_from=file)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_trained_part_in_evaluation_mode_is_named(is_trained, capsys):
    body = small_net(outputs=4).eval().requires_grad_(is_trained)
    fit(nn.Sequential(body, nn.Linear(4, 2).double()))
    assert ("in evaluation mode: 0. " in capsys.readouterr().err) == is_trained


class InHalf(nn.Linear):
    def forward(self, x):
        return super().forward(x.bfloat16()).double()


@pytest.mark.parametrize("is_trained", [True, False])
def test_trained_weights_of_16_bits_are_named(is_trained, capsys):
    fit(nn.Sequential(small_net(), InHalf(2, 2).bfloat16().requires_grad_(is_trained)))
    assert ("small updates away: 1.weight" in capsys.readouterr().err) == is_trained


class Watched(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def forward(self, x):
        hidden = self.net[:2](x)
        output, memory = self.net[2:](hidden), weakref.ref(hidden.untyped_storage())
        del hidden
        KEPT[self.training] = memory() is not None
        return output


KEPT = {}


def test_validation_keeps_no_activations():
    fit(Watched(), DATA)
    assert KEPT == {True: True, False: False}


class Slope(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.net, self.how = small_net(outputs=1), how

    def forward(self, x):
        if self.how == "func":
            return torch.func.grad(lambda x: self.net(x).sum())(x)
        x = x.detach().requires_grad_()
        energy = self.net(x)
        with torch.enable_grad():  # Under no_grad, the slope would silently lack the net's part.
            return torch.autograd.grad(energy.sum() + x.sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("how", ["func", "autograd"])
def test_validation_still_differentiates(how):
    model, (x, y) = Slope(how), regression(8, outputs=3)
    history = fit(model, (x, y), (x, y))
    expected = nn.functional.mse_loss(model.cpu()(torch.tensor(x)), torch.tensor(y))
    assert_close(history["valid_loss"][-1], expected.item())


def adapted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 400), nn.Linear(400, 400), nn.Linear(400, 2)).double()
    model[1].requires_grad_(False)
    return model


def frozen_files(run):
    return sorted((run / "checkpoints").glob("frozen-*"))


def test_frozen_weights_are_written_once_and_move_with_the_run(tmp_path):
    run, moved = tmp_path / "run", tmp_path / "moved"
    settings = {"ema": 0.5, "patience": 9, "valid": DATA, "keep_checkpoints": 2}
    fit(whole := adapted(), **settings, epochs=3)
    fit(adapted(), **settings, out=run)
    (file,) = frozen_files(run)
    written = file.stat().st_ino, file.stat().st_mtime_ns
    (run / "model.pt").chmod(0o600)
    run.rename(moved)
    fit(adapted(), **settings, out=moved, epochs=3)
    (file,) = frozen_files(moved)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == written
    assert file.stat().st_mode & 0o777 == 0o600
    steps = sorted((moved / "checkpoints").glob("step-*"))
    assert max(path.stat().st_size for path in steps) < file.stat().st_size / 4
    assert (saved_weights(moved) == flat(whole)).all()

    (moved / "model.pt").unlink()
    assert (flat(read_model(moved)["weights"]) == flat(whole)).all()
    nn.init.zeros_((other := adapted())[1].weight)
    fit(other, init_from=steps[-1])
    assert torch.equal(other[1].weight, whole[1].weight)

    shutil.move(file, tmp_path)
    with pytest.raises(InputError, match="holds the frozen weights"):
        fit(adapted(), **settings, out=moved, epochs=4)
    assert all(path.exists() for path in steps)


def test_frozen_weights_follow_a_callback(tmp_path):
    def trained(**settings):
        model = adapted()

        def meddle(epoch, *_):
            model[1].weight.data.mul_(0.5)
            model[1].requires_grad_(epoch >= 3)

        fit(model, epoch_callbacks=meddle, **settings)
        return flat(model)

    for epochs, files in [(1, 1), (2, 1), (3, 0)]:
        trained(out=tmp_path, epochs=epochs, keep_checkpoints=1)
        assert len(frozen_files(tmp_path)) == files
    assert (trained(out=tmp_path, epochs=4) == trained(epochs=4)).all()
