r"""MACE on the fields that pack writes. It needs `pip install mace-torch`.

hpctrain fit --train shards --valid_fraction 0.2 --out mace_run --dtype float64 \
  --inputs numbers positions cell pbc numbers:lengths --targets energy forces \
  --concatenate numbers positions forces --objective hpctrain:energy_and_forces \
  --model docs/examples/mace_potential.py:Potential --model_args elements=[29] energies=[0.0] \
  --batch_size 4 --lr 0.01 --epochs 100
"""

from collections import namedtuple

import torch
from mace.modules import MACE, RealAgnosticResidualInteractionBlock
from mace.modules.models import o3  # e3nn loads only after MACE

from hpctrain import neighbour_graph

Outputs = namedtuple("Outputs", "energy forces stress")  # These name the datasets of predict.


class Potential(MACE):
    def __init__(self, elements, energies):
        super().__init__(
            atomic_numbers=elements,
            atomic_energies=energies,
            num_elements=len(elements),
            r_max=4.0,
            avg_num_neighbors=15,
            num_bessel=8,
            num_polynomial_cutoff=5,
            num_interactions=2,
            interaction_cls=RealAgnosticResidualInteractionBlock,
            interaction_cls_first=RealAgnosticResidualInteractionBlock,
            max_ell=1,
            correlation=2,
            hidden_irreps=o3.Irreps("16x0e"),
            MLP_irreps=o3.Irreps("16x0e"),
            gate=torch.nn.functional.silu,
        )

    @torch.enable_grad()
    def forward(self, numbers, positions, cell, pbc, lengths):
        graph = neighbour_graph(positions, cell, pbc, lengths, self.r_max)
        graph["node_attrs"] = (numbers[:, None] == self.atomic_numbers).to(positions)
        if not graph["node_attrs"].any(1).all():
            raise ValueError("A structure has an element that is not among elements.")
        found = super().forward(graph, training=self.training, compute_stress=True)
        return Outputs(found["energy"], found["forces"], found["stress"])
