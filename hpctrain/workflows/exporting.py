"""A model as a TorchScript, ONNX or pt2 file, which is kept only if it gives the same numbers."""

import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hpctrain import atomic
from hpctrain._comm import Alone
from hpctrain._torch_compat import map_tensors, uncompiled
from hpctrain.builders.fields import fitted_roles, inputs_of, open_shards, trained_shapes
from hpctrain.builders.fitness import require_fitting_inputs
from hpctrain.builders.models import in_dtype, setting_for
from hpctrain.errors import InputError
from hpctrain.extras import require_extra
from hpctrain.loaders.micro_batch import Conversion, MicroBatch
from hpctrain.log import logger
from hpctrain.models.base import traits_of
from hpctrain.models.ensemble import Ensemble, members_of
from hpctrain.models.scaled import InputSpec, Scale, ScaledModel, as_tuple, dtype_of, name_of
from hpctrain.models.state import copy_of
from hpctrain.settings.schema import Settings
from hpctrain.workflows.output_file import naming
from hpctrain.workflows.predicting import output_name

Tensors = tuple[Tensor, ...]
Runner = Callable[[Tensors], Tensors]

_ROWS = 24
# The checks have other rows and other batch sizes, which shows what a trace has fixed.
_TRACED = slice(0, 3)
_CHECKED = (slice(3, 4), slice(4, 6), slice(0, _ROWS))
_TOLERANCES = {"float32": 1e-3, "float64": 1e-6}  # of the largest output, in scaled units


class Examples(NamedTuple):
    """Inputs to trace an export with, and to check it on."""

    inputs: tuple[Tensor, ...]  # of _ROWS rows each
    made_up: bool


class _Source(NamedTuple):
    """What is exported, in the dtype of the file."""

    scaled: ScaledModel
    inputs: Tensors
    input_names: list[str]
    output_names: list[str]

    def module(self) -> nn.Module:
        return _InOneType(self.scaled) if _has_wide_scales(self.scaled) else self.scaled


class _InOneType(nn.Module):
    """Gives its outputs in float32 like its inputs, although a wide scale works in float64."""

    def __init__(self, scaled: ScaledModel) -> None:
        super().__init__()
        self.scaled = scaled

    def forward(self, *inputs: Tensor) -> Tensor | Tensors:
        return map_tensors(
            lambda t: t.float() if t.dtype == torch.float64 else t, self.scaled(*inputs)
        )


Writer = Callable[[_Source, Path], None]
Loader = Callable[[Path], Runner]


class _Unfit(Exception):
    """One way of exporting has failed, or gives other results than the model."""


def export(
    scaled: ScaledModel,
    examples: Examples,
    names: Sequence[str],
    kind: str,
    out: Path,
    dtype: str | None,
) -> list[str]:
    """Write `out`, and describe each of its inputs and outputs."""
    scaled = scaled.around(uncompiled(scaled.model))
    trained = setting_for(dtype_of(scaled.model))
    dtype = dtype or trained
    coarser = min(dtype, trained)
    # A file in the model's own type is held only to the digits that this type has.
    rounding = Conversion(getattr(torch, trained))
    inputs = _converted(
        examples.inputs, rounding.for_model(scaled) if dtype == "float64" else rounding
    )
    advice = " Give real rows with --data, if made-up ones do not suit it." * examples.made_up
    expected = _expected(
        scaled, _converted(inputs, Conversion(getattr(torch, trained)).for_model(scaled)), advice
    )
    if len(names) != len(inputs):
        names = [f"input_{number}" for number in range(1, len(inputs) + 1)]
    outputs = [output_name(index) for index in range(len(expected[0]))]
    exported = in_dtype(scaled.around(copy_of(scaled.model)), dtype).eval()
    ports = _converted(inputs, Conversion(getattr(torch, dtype)))
    source = _Source(exported, ports, list(names), outputs)

    failures = []
    for write, load in _ways(kind, scaled):
        try:
            with naming(out, InputError), _silenced() as caught:
                out.parent.mkdir(parents=True, exist_ok=True)
                with atomic.replacing(out) as draft:
                    draft.touch()  # for an OSError, which the writers would bury
                    found = _tried(write, load, source, draft)
                    for ours, theirs in zip(found, expected, strict=True):
                        _compare(scaled, ours, theirs, coarser)
        except _Unfit as unfit:
            failures.append(str(unfit))
        else:
            _warn_of_fixed_branches(caught)
            _warn_of_lost_digits(exported)
            return [*map(_port, names, source.inputs), *map(_port, outputs, found[-1])]
    raise InputError(_refusal(kind, failures, dtype, trained))


def _refusal(kind: str, failures: list[str], dtype: str, trained: str) -> str:
    cause = failures[-1]
    if len(failures) > 1:
        cause = f"compiling it fails ({failures[0]}), and so does tracing it ({cause})"
    options = ["--format torchscript"] * (kind != "torchscript")
    if dtype != trained:
        options.append(f"--dtype {trained}, in which it was trained")
    elif dtype == "float64" and "NOT_IMPLEMENTED" in cause:
        options.append("--dtype float32, in which onnxruntime has more operations")
    advice = f"Try {' or '.join(options)}" if options else "Make torch.jit.script accept it"
    return (
        f"The model cannot be exported as {kind}: {cause}. {advice}, or run it through "
        "hpctrain.load_model."
    )


def _expected(scaled: ScaledModel, inputs: Tensors, advice: str) -> list[Tensors]:
    try:
        results = [as_tuple(scaled(*_cut(inputs, rows))) for rows in _CHECKED]
    except Exception as error:
        raise InputError(f"The model fails on the example rows: {_gist(error)}.{advice}") from None
    if not all(isinstance(output, Tensor) for output in results[-1]):
        raise InputError("To be exported, the model must return a tensor or a tuple of tensors.")
    if not all(output.isfinite().any() for output in results[-1]):
        raise InputError(f"The model gives only NaN or infinity on the example rows.{advice}")
    return [tuple(output.detach() for output in outputs) for outputs in results]


def _tried(write: Writer, load: Loader, source: _Source, path: Path) -> list[Tensors]:
    try:
        write(source, path)
        run = load(path)
        return [run(_cut(source.inputs, rows)) for rows in _CHECKED]
    except Exception as error:  # exporters fail with errors of many types
        if isinstance(error, OSError) and error.errno:
            raise
        raise _Unfit(_gist(error)) from None


def _ways(kind: str, scaled: ScaledModel) -> list[tuple[Writer, Loader]]:
    """Writers to try in turn, each with the loader of its files."""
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


def _write_compiled(source: _Source, path: Path) -> None:
    members = [one.around(torch.jit.script(one.model)) for one in members_of(source.scaled)]
    compiled = members[0] if len(members) == 1 else source.scaled.around(Ensemble(members))
    if len(members) > 1 or not compiled.is_plain:
        _write_traced(source._replace(scaled=compiled), path)
    else:
        torch.jit.save(compiled.model, path)


def _write_traced(source: _Source, path: Path) -> None:
    inputs = _cut(source.inputs, _TRACED)
    torch.jit.save(torch.jit.trace(source.module(), inputs, check_trace=False), path)


def _load_torchscript(path: Path) -> Runner:
    module = torch.jit.load(path)
    return lambda inputs: as_tuple(module(*inputs))


def _with_any_rows(source: _Source) -> tuple[object]:
    return (({0: torch.export.Dim("rows")},) * len(source.inputs),)


def _write_program(source: _Source, path: Path) -> None:
    inputs = _cut(source.inputs, _TRACED)
    program = torch.export.export(
        source.module(), inputs, dynamic_shapes=_with_any_rows(source), strict=False
    )
    with path.open("wb") as file:  # torch insists on the ending of a name
        torch.export.save(program, file)


def _load_program(path: Path) -> Runner:
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda inputs: as_tuple(module(*inputs))


def _write_onnx(source: _Source, path: Path) -> None:
    torch.onnx.export(
        source.module(),
        _cut(source.inputs, _TRACED),
        path,
        input_names=source.input_names,
        output_names=source.output_names,
        dynamic_shapes=_with_any_rows(source),
        dynamo=True,
        external_data=False,
        verbose=False,
    )


def _load_onnx(path: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised as well
    options.intra_op_num_threads = 1  # it would pin threads to cores outside a job's own
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(inputs: Tensors) -> Tensors:
        pairs = zip(session.get_inputs(), inputs, strict=True)
        outputs = session.run(None, {port.name: values.numpy() for port, values in pairs})
        return tuple(map(torch.from_numpy, outputs))

    return run


def _compare(scaled: ScaledModel, found: Tensors, expected: Tensors, dtype: str) -> None:
    batch = f"with a batch of {len(expected[0])}" if expected[0].ndim else "with another batch"
    shapes = [[list(output.shape) for output in outputs] for outputs in (found, expected)]
    if shapes[0] != shapes[1]:
        raise _Unfit(f"{batch}, the export gives shapes {shapes[0]} instead of {shapes[1]}")
    # Undoing the scaling rounds to the digits of the mean, which may dwarf the deviation.
    rounding = 4 * torch.finfo(getattr(torch, dtype)).eps
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        wide = torch.complex128 if theirs.is_complex() else torch.float64
        ours, theirs = ours.detach().to(wide), theirs.to(wide)
        scale = scaled.target_scales[index] if index < len(scaled.target_scales) else None
        size = (scale(theirs) if scale else theirs).abs().nan_to_num(0, 0).max()
        allowed = _TOLERANCES[dtype] * (size.clamp(min=1) * scale.deviation if scale else size)
        errors = (ours - theirs).abs()
        agree = errors <= allowed + rounding * theirs.abs().nan_to_num(0, 0)
        agree |= (ours == theirs) | (ours.isnan() & theirs.isnan())
        if not agree.all():
            raise _Unfit(f"{batch}, the export is off by up to {errors[~agree].max():.3g}")


@contextmanager
def _silenced() -> Iterator[list[warnings.WarningMessage]]:
    sink = io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with redirect_stdout(sink), redirect_stderr(sink):
                yield caught
    finally:
        logging.disable(logging.NOTSET)


def _warn_of_fixed_branches(caught: list[warnings.WarningMessage]) -> None:
    for one in caught:
        is_of_torch = Path(one.filename).is_relative_to(Path(torch.__file__).parent)
        if str(one.message).startswith("Converting a tensor") and not is_of_torch:
            logger.warning(
                f"{one.filename}, line {one.lineno} turns a tensor into a Python value. The export "
                "keeps the value that it had for the example rows, whatever its input."
            )
            return


def _gist(error: BaseException) -> str:
    """One line of the innermost cause, which the exporters wrap in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return re.sub(r"\x1b\[[\d;]*m", "", line).split(". ")[0][:300].rstrip(".:")


def _has_wide_scales(scaled: ScaledModel) -> bool:
    return any(isinstance(part, Scale) and part.is_wide for part in scaled.modules())


def _warn_of_lost_digits(exported: ScaledModel) -> None:
    if _has_wide_scales(exported):
        logger.warning(
            "An input or output varies so little around its mean that the file's float32 rounds "
            "some of that away. Export with --dtype float64."
        )


def _converted(inputs: Tensors, conversion: Conversion) -> Tensors:
    return conversion.tensors(MicroBatch(inputs, (), (), _ROWS)).inputs


def _cut(inputs: Tensors, rows: slice) -> Tensors:
    """Copies, since a model may work in place."""
    return tuple(values[rows].clone() for values in inputs)


def _port(name: str, values: Tensor) -> str:
    shape = ", ".join(["rows", *map(str, values.shape[1:])][: values.ndim])
    return f"{name}: {name_of(values.dtype)} [{shape}]"


def example_rows(scaled: ScaledModel, settings: Settings, paths: list[str] | None) -> Examples:
    if paths:
        return Examples(_read(scaled, settings, paths), made_up=False)
    if not scaled.columns:
        raise InputError("The run has not recorded its inputs' shapes. Give some rows with --data.")
    random = torch.Generator().manual_seed(0)
    pairs = zip_longest(scaled.columns, scaled.input_scales)
    return Examples(tuple(_made_up(*pair, random) for pair in pairs), made_up=True)


def _read(scaled: ScaledModel, settings: Settings, paths: list[str]) -> tuple[Tensor, ...]:
    roles = inputs_of(settings, scaled)
    settings = settings.model_copy(update={"rollout": 1})
    data = open_shards(paths, settings, roles, Alone(), pad_to=trained_shapes(roles, scaled))
    if not len(data):
        raise InputError("The data has no rows to take examples from.")
    batch = next(iter(data.subset(0, _ROWS).batches(_ROWS, shuffle=False)))
    conversion = Conversion(dtype_of(scaled.model)).for_model(scaled)
    inputs = conversion.tensors(fitted_roles(roles, data).split(batch)).inputs
    require_fitting_inputs(scaled, inputs)
    return tuple(values[torch.arange(_ROWS) % len(values)] for values in inputs)


def _made_up(column: InputSpec, scale: Scale | None, random: torch.Generator) -> Tensor:
    """Within a deviation of the mean, or else between 0 and 1, which few models refuse."""
    dtype = getattr(torch, column.dtype)
    values = torch.rand(_ROWS, *column.shape, generator=random, dtype=torch.float64)
    if scale:
        values = scale.undo(2 * values - 1)
        dtype = torch.float64 if scale.is_wide and dtype.is_floating_point else dtype
    return (values if dtype.is_floating_point or dtype.is_complex else values.round()).to(dtype)
