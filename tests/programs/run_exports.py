"""A user's program, which knows nothing of hpctrain: run_exports.py FOLDER.

For each NAME.pt, .pt2 or .onnx it reads the rows in NAME.in.npz, and writes the outputs for all
of them at once, and then for each alone, to NAME.out.npz.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch

sys.modules["hpctrain"] = None  # any import of it fails


def outputs(path, inputs):
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(None, inputs)
    module = torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path)
    result = module(*map(torch.from_numpy, inputs.values()))
    return [one.detach().numpy() for one in (result if isinstance(result, tuple) else [result])]


for path in [*Path(sys.argv[1]).glob("*.pt*"), *Path(sys.argv[1]).glob("*.onnx")]:
    inputs = dict(np.load(path.with_suffix(".in.npz")))
    rows = range(len(next(iter(inputs.values()))))
    singly = [outputs(path, {n: v[row : row + 1] for n, v in inputs.items()}) for row in rows]
    pairs = zip(outputs(path, inputs), zip(*singly, strict=True), strict=True)
    np.savez(path.with_suffix(".out.npz"), *(np.stack([a, np.concatenate(b)]) for a, b in pairs))
