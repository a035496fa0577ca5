"""A model from the meta device gets the same values on any number of ranks."""

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, InputError
from hpctrain.base.torch_compat import is_sharded
from hpctrain.builders.sharding import units_named
from hpctrain.models.meta_device import _ROUND_BYTES
from tests.ranks import on_ranks

WIDTH = 1500


def first_weights():
    with torch.device("meta"):
        net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    x = torch.zeros(2, WIDTH)
    DistributedTrainer(net, shard_model="Linear", epochs=0, stall_timeout="20s").fit((x, x))
    weights = [layer.weight.detach() for layer in net]
    return np.stack([one.full_tensor() if is_sharded(one) else one for one in weights])


def test_a_model_that_takes_several_rounds_has_the_same_values_on_one_and_two_ranks():
    alone = first_weights()
    assert alone.nbytes > _ROUND_BYTES
    for found in on_ranks(2, first_weights):
        np.testing.assert_array_equal(found, alone)
    # nn.Linear draws evenly within 1 / sqrt(inputs), and no layer repeats another's draws.
    assert alone.std((1, 2)) == pytest.approx([(3 * WIDTH) ** -0.5] * 3, rel=0.01)
    assert abs(np.triu(np.corrcoef(alone.reshape(3, -1)), 1)).max() < 0.01


def transformer():
    with torch.device("meta"):
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)


def test_a_weight_that_only_the_constructor_sets_is_refused():
    x = torch.zeros(2, 3, 4)
    DistributedTrainer(transformer(), epochs=0).fit((x, x))
    with torch.device("meta"):
        nn.init.zeros_((net := nn.Sequential(nn.Linear(4, 4)))[0].weight)
    with pytest.raises(InputError, match=r"constructor sets 0\.weight"):
        DistributedTrainer(net, epochs=0, dtype="float64").fit((x, x))


def test_a_pattern_leaves_the_layers_inside_its_matches_alone():
    net = transformer()  # Attention reads the weights of its out_proj, and never calls it.
    assert units_named(net, ["layers.*"]) == [net.layers[1], net.layers[0], net]
