"""Writes a model as TorchScript, pt2 or ONNX in memory, and reads that back to run it."""

import io
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from hpctrain.base.extras import require_extra
from hpctrain.base.torch_compat import map_tensors
from hpctrain.base.version import __version__
from hpctrain.models.base import traits_of
from hpctrain.models.ensemble import Ensemble, members_of
from hpctrain.models.named_outputs import NamedOutputs, tensors_of
from hpctrain.models.scaled import ScaledModel, as_tuple
from hpctrain.workflows.export_marks import MARK
from hpctrain.workflows.tracing import trace

Tensors = tuple[Tensor, ...]
Runner = Callable[[Tensors], Tensors]

TRACED_ROWS = range(3)


class ExportSource(NamedTuple):
    """The model to export and its example inputs, in the dtype of the file."""

    scaled: ScaledModel
    inputs: Tensors
    input_names: list[str]
    output_names: list[str]
    is_narrowed: bool  # to float32, although some scale works in float64
    has_names: bool = False  # since the model returns a mapping or a dataclass

    def module(self) -> nn.Module:
        return _Exported(self)


class _Exported(nn.Module):
    """Takes the inputs in their order, and gives only tensors, in the type of the file."""

    def __init__(self, source: ExportSource) -> None:
        super().__init__()
        self.scaled, self._is_narrowed = source.scaled, source.is_narrowed
        self.training = False

    def forward(self, *inputs: Tensor) -> Tensor | Tensors:
        output = self.scaled.predict(inputs, {})
        if isinstance(output, NamedOutputs):
            tensors, _ = tensors_of(output)
            output = tensors[0] if len(tensors) == 1 else tensors
        if self._is_narrowed:  # A wide scale works in float64.
            output = map_tensors(lambda t: t.float() if t.dtype == torch.float64 else t, output)
        return cast(Tensor | Tensors, output)


# The file is made in memory, since torch's writers abort the process on a full disk.
Writer = Callable[[ExportSource], bytes]
Reader = Callable[[bytes], Runner]


def ways_to_write(kind: str, scaled: ScaledModel) -> list[tuple[Writer, Reader]]:
    """Return the writers to try in turn, each with the loader of its files."""
    if kind == "onnx":
        for package in ("onnx", "onnxscript", "onnxruntime"):
            require_extra(package, "onnx", "Exporting to ONNX")
        return [(_write_onnx, _load_onnx)]
    if kind == "pt2":
        return [(_write_program, _load_program)]
    # Compiling keeps branches and torch.autograd.grad, but takes only part of Python.
    has_branches = any(traits_of(one.model).has_branches for one in members_of(scaled))
    writers = [_write_compiled] if has_branches else []
    return [(write, _load_torchscript) for write in (*writers, _write_traced)]


def _write_compiled(source: ExportSource) -> bytes:
    members = [one.around(torch.jit.script(one.model)) for one in members_of(source.scaled)]
    compiled = members[0] if len(members) == 1 else source.scaled.around(Ensemble(members))
    if len(members) > 1 or not compiled.is_plain or compiled.ports.keywords or source.has_names:
        return _write_traced(source._replace(scaled=compiled))
    return _saved(compiled.model)


def _write_traced(source: ExportSource) -> bytes:
    return _saved(trace(source.module(), cut_rows(source.inputs, TRACED_ROWS)))


def _saved(module: nn.Module) -> bytes:
    file = io.BytesIO()
    torch.jit.save(module, file, {MARK: __version__})
    return file.getvalue()


def _load_torchscript(content: bytes) -> Runner:
    module = torch.jit.load(io.BytesIO(content))
    return lambda inputs: as_tuple(module(*inputs))


def _with_any_rows(source: ExportSource, fewest: int | None = None) -> tuple[object]:
    return (({0: torch.export.Dim("rows", min=fewest)},) * len(source.inputs),)


def _write_program(source: ExportSource) -> bytes:
    def exported() -> torch.export.ExportedProgram:
        # Some operations lay out a single row differently, so torch vouches only for 2 or more.
        # The program takes 1 all the same, and the check shows whether it is right then.
        inputs, shapes = cut_rows(source.inputs, TRACED_ROWS), _with_any_rows(source, fewest=2)
        return torch.export.export(source.module(), inputs, dynamic_shapes=shapes, strict=False)

    try:
        program = exported()
    except Exception:
        # tensorly, which FNOs use, plans an einsum when it first sees its shapes, and that fixes
        # the rows. The second time it takes the plan from its cache.
        program = exported()
    file = io.BytesIO()
    program.example_inputs = None  # They may be rows of the user's data.
    torch.export.save(program, file, extra_files={MARK: __version__})
    return file.getvalue()


def _load_program(content: bytes) -> Runner:
    module = torch.export.load(io.BytesIO(content)).module()
    return lambda inputs: as_tuple(module(*inputs))


def _write_onnx(source: ExportSource) -> bytes:
    program = torch.onnx.export(
        source.module(),
        cut_rows(source.inputs, TRACED_ROWS),
        input_names=source.input_names,
        output_names=source.output_names,
        dynamic_shapes=_with_any_rows(source),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    model.producer_name, model.producer_version = MARK, __version__
    return bytes(model.SerializeToString())


def _load_onnx(content: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised as well
    options.intra_op_num_threads = 1  # it would pin threads to cores outside a job's own
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(inputs: Tensors) -> Tensors:
        pairs = zip(session.get_inputs(), inputs, strict=True)
        outputs = session.run(None, {port.name: values.numpy() for port, values in pairs})
        return tuple(map(torch.from_numpy, outputs))

    return run


def cut_rows(inputs: Tensors, rows: range) -> Tensors:
    """Copy these rows, since a model may work in place. The examples repeat as needed."""
    return tuple(values[torch.tensor(rows) % len(values)] for values in inputs)
