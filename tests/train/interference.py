"""Random small runs with which callbacks interfere, in hpctrain and in a plain PyTorch loop."""

import copy
import random
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune

from hpctrain import DistributedTrainer
from tests.training import in_order, plain_loop, regression

DATA = regression(13)
EPOCHS = 5
OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


def freeze(layer):
    layer.requires_grad_(False)


def freeze_the_bias(layer):
    layer.bias.requires_grad_(False)


def unfreeze(layer):
    layer.requires_grad_()


def shrink_in_place(layer):
    for parameter in layer.parameters():
        parameter.data.mul_(0.7)


def point_to_clipped_values(layer):
    for parameter in layer.parameters():
        parameter.data = parameter.data.clamp(-0.3, 0.3)


def lay_out_by_columns(layer):
    for parameter in layer.parameters():
        if parameter.ndim == 2:
            parameter.data = parameter.data.t().contiguous().t()


def prune_half(layer):
    prune.l1_unstructured(layer, "weight", 0.5)


def make_pruning_permanent(layer):
    if prune.is_pruned(layer):
        prune.remove(layer, "weight")


def clip_the_gradient(layer):
    if layer.bias.requires_grad:
        layer.bias.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))


def spoil_the_gradients(layer):
    if layer.bias.grad is not None:
        layer.bias.grad.fill_(9)
    next(layer.parameters()).grad = None


def halve_the_output(layer):
    layer.register_forward_hook(lambda _, __, output: output / 2)


def shift_the_input(layer):
    layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0.1,))


def replace_the_bias(layer):
    layer.bias = nn.Parameter(layer.bias.detach() + 0.1, layer.bias.requires_grad)


def _add_to_the_bias(layer):
    layer.bias.data.add_(0.1)


EDITS = [
    freeze, freeze_the_bias, unfreeze, shrink_in_place, point_to_clipped_values, lay_out_by_columns,
    prune_half, make_pruning_permanent, clip_the_gradient, spoil_the_gradients, halve_the_output,
    shift_the_input, replace_the_bias,
]  # fmt: skip
# A plain optimizer would go on with the old object, and so the layer would stand still.
IN_PLAIN_PYTORCH = {replace_the_bias: _add_to_the_bias}


class Plan(NamedTuple):
    """`edits` has, for each epoch, what is done to which of the linear layers."""

    is_builtin: bool
    hidden: list[int]
    activation: str
    optimizer: str
    batch_size: int
    edits: list[list[tuple[object, int]]]


def plan_for(seed):
    draw = random.Random(seed)
    hidden = [draw.randint(1, 6) for _ in range(draw.randint(1, 3))]
    edits = [
        [(draw.choice(EDITS), draw.randrange(len(hidden))) for _ in range(draw.randint(0, 2))]
        for _ in range(EPOCHS)
    ]
    activation = draw.choice(["relu", "tanh", "sigmoid", "linear", "gelu"])
    optimizer, batch_size = draw.choice(list(OPTIMIZERS)), draw.choice([2, 5, 13])
    return Plan(draw.random() < 0.6, hidden, activation, optimizer, batch_size, edits)


def trained_by_hpctrain(plan):
    def interfere(epoch, _, __, ___, model, ____):
        _edit(model, plan.edits[epoch - 1], {})

    trainer = _trainer(plan, epochs=EPOCHS, epoch_callbacks=interfere)
    trainer.fit(DATA)
    return _outputs(trainer.model)


def trained_by_pytorch(plan):
    untrained = _trainer(plan, epochs=0)
    untrained.fit(DATA)
    model = copy.deepcopy(untrained.model).cpu()
    optimizer = OPTIMIZERS[plan.optimizer](model.parameters(), lr=0.05)
    for edits in plan.edits:
        plain_loop(model, optimizer, in_order(DATA, plan.batch_size))
        _edit(model, edits, IN_PLAIN_PYTORCH)
    return _outputs(model)


def _trainer(plan, **settings):
    settings |= {"optimizer": plan.optimizer, "lr": 0.05, "batch_size": plan.batch_size}
    settings |= {"shuffle": False, "dtype": "float64", "standardize": False, "print_loss": False}
    if plan.is_builtin:
        return DistributedTrainer(hidden=plan.hidden, activation=plan.activation, **settings)
    return DistributedTrainer(lambda: _own_module(plan.hidden), **settings)


def _own_module(hidden):
    layers, width = [], 3
    for next_width in hidden:
        between = [nn.LayerNorm(next_width + 2), nn.PReLU(), nn.Softplus()][next_width % 3]
        layers += [nn.Linear(width, width := next_width + 2), between]
    return nn.Sequential(*layers, nn.Linear(width, 2))


def _edit(model, edits, instead):
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for edit, layer in edits:
        instead.get(edit, edit)(layers[layer])


def _outputs(model):
    return model(torch.from_numpy(DATA[0])).detach().numpy()
