"""A model as a TorchScript, ONNX or pt2 file, which is kept only if it gives the same numbers."""

import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from hpctrain.base import atomic
from hpctrain.base.collectives import Alone
from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import uncompiled
from hpctrain.builders.fields import fitted_roles, inputs_of, open_shards, trained_shapes
from hpctrain.builders.models import in_dtype, setting_for
from hpctrain.builders.shape_checks import require_fitting_inputs
from hpctrain.loaders.micro_batch import Conversion, MicroBatch
from hpctrain.models.ensemble import members_of
from hpctrain.models.named_outputs import NamedOutputs, tensors_of
from hpctrain.models.scaled import InputSpec, Scale, ScaledModel, dtype_of, name_of
from hpctrain.models.state import copy_of
from hpctrain.settings.definitions import Settings
from hpctrain.workflows.export_formats import (
    ExportSource,
    Reader,
    Tensors,
    Writer,
    cut_rows,
    ways_to_write,
)
from hpctrain.workflows.export_marks import is_export
from hpctrain.workflows.output_file import naming, require_replaceable
from hpctrain.workflows.predicting import output_name

T = TypeVar("T")

_ROWS = 24
# The checks have other rows and batch sizes than the trace, which shows what a trace has fixed.
_CHECKED = (range(3, 4), range(4, 6), range(_ROWS))
# Small rows are also checked in a large batch, for which a model may have a branch of its own.
_MOST_ROWS, _MOST_VALUES = 2049, 1 << 15
_TOLERANCES = {"float32": 1e-3, "float64": 1e-6}  # of an output's deviation
_ROUNDINGS = 100  # that may add up on the way through a model


class Examples(NamedTuple):
    """Inputs to trace an export with, and to check it on."""

    inputs: tuple[Tensor, ...]  # of _ROWS rows each
    made_up: bool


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
    """Write `out`, and describe each of its inputs and outputs.

    Without `dtype`, these have the run's own types, so float64 wherever a scale is wide.
    """
    _require_replaceable(out)
    scaled = scaled.around(uncompiled(scaled.model))
    trained = setting_for(dtype_of(scaled.model))
    inputs = _converted(examples.inputs, Conversion(getattr(torch, trained)).for_model(scaled))
    advice = ""
    if examples.made_up:
        advice = " Give real rows with --data, if made-up ones do not suit it."
    expected, own_names = _expected(scaled, inputs, advice)
    if len(names) != len(inputs):
        names = [f"input_{number}" for number in range(1, len(inputs) + 1)]
    # A forecast gives the fields that it takes, and ONNX has one set of names for both.
    outputs = [f"{name}_out" if name in names else name for name in own_names]
    outputs = outputs or [output_name(index) for index in range(len(expected[0]))]
    exported, ports = scaled.around(copy_of(scaled.model)), inputs
    if dtype:
        exported = in_dtype(exported, dtype).eval()
        ports = _converted(inputs, Conversion(getattr(torch, dtype)))
    is_narrowed = dtype == "float32" and _has_wide_scales(exported)
    source = ExportSource(exported, ports, list(names), outputs, is_narrowed, bool(own_names))
    precision = min(dtype or trained, trained)
    allowed = [_allowed_error(scaled, *pair, precision) for pair in enumerate(expected[-1])]

    failures = []
    for write, load in ways_to_write(kind, scaled):
        try:
            with _silenced():
                content, found = _tried(write, load, source)
            for ours, theirs in zip(found, expected, strict=True):
                _compare(ours, theirs, allowed)
        except _Unfit as unfit:
            failures.append(str(unfit))
        else:
            _publish(content, out)
            return [*map(_port, names, source.inputs), *map(_port, outputs, found[-1])]
    if (kind == "onnx" or (dtype or trained) != trained) and _draws(scaled, inputs):
        raise InputError(
            "The model draws random numbers, which would be others in ONNX or in another dtype, "
            "so the export cannot be checked. Use --format torchscript or pt2, without --dtype."
        )
    needed = "float64" if is_narrowed else trained
    raise InputError(_refusal(kind, failures, dtype or trained, needed))


def _require_replaceable(out: Path) -> None:
    require_replaceable(out, "an earlier export", is_export)


def _publish(content: bytes, out: Path) -> None:
    with naming(out, InputError):
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(out) as draft:
            draft.write_bytes(content)
            _require_replaceable(out)


def _refusal(kind: str, failures: list[str], dtype: str, needed: str) -> str:
    cause = failures[-1]
    if len(failures) > 1:
        cause = f"compiling it fails ({failures[0]}), and so does tracing it ({cause})"
    options = [] if kind == "torchscript" else ["--format torchscript"]
    if dtype != needed:
        options.append(f"--dtype {needed}, in which the run computes")
    elif dtype == "float64" and "NOT_IMPLEMENTED" in cause:
        options.append("--dtype float32, in which onnxruntime has more operations")
    advice = f"Try {' or '.join(options)}" if options else "Make torch.jit.script accept it"
    return (
        f"The model cannot be exported as {kind}: {cause}. {advice}, or run it through "
        "hpctrain.load_model."
    )


def _expected(
    scaled: ScaledModel, inputs: Tensors, advice: str
) -> tuple[list[Tensors], tuple[str, ...]]:
    """Return the outputs for each batch of the check, and their names in a mapping or dataclass."""
    try:
        given = _on_batches(lambda batch: scaled.predict(batch, {}), inputs)
    except Exception as error:
        raise InputError(f"The model fails on the example rows: {_gist(error)}.{advice}") from None
    results = [tensors_of(output)[0] for output in given]
    if not results[-1] or not all(isinstance(output, Tensor) for output in results[-1]):
        raise InputError(
            "To be exported, the model must return a tensor, or a tuple or dict of them."
        )
    if not all(output.isfinite().any() for output in results[-1]):
        raise InputError(f"The model gives only NaN or infinity on the example rows.{advice}")
    names = tensors_of(given[-1])[1] if isinstance(given[-1], NamedOutputs) else ()
    return [tuple(output.detach() for output in outputs) for outputs in results], names


def _tried(write: Writer, load: Reader, source: ExportSource) -> tuple[bytes, list[Tensors]]:
    """Return the file's content, and the export's outputs for each batch of the check."""
    try:
        content = write(source)
        return content, _on_batches(load(content), source.inputs)
    except Exception as error:  # exporters fail with errors of many types
        raise _Unfit(_gist(error)) from None


def _allowed_error(scaled: ScaledModel, index: int, output: Tensor, dtype: str) -> Tensor:
    """Return an output's tolerance: a share of its spread, which may be far below its size."""
    values, scales = _widened(output), members_of(scaled)[0].target_scales
    if index < len(scales) and (scale := scales[index]) and scale.mean.ndim < values.ndim:
        deviation, own = scale.full_deviation, getattr(torch, dtype)
        size = _largest((values - scale.mean) / deviation) * deviation
    else:
        deviation = _largest(values - values[values.isfinite()].mean())
        size, own = _largest(values), dtype_of(scaled.model)
    return _TOLERANCES[dtype] * deviation + _ROUNDINGS * _epsilon(own) * size


def _compare(found: Tensors, expected: Tensors, allowed: Sequence[Tensor]) -> None:
    batch = f"with a batch of {len(expected[0])}" if expected[0].ndim else "with another batch"
    shapes = [[list(output.shape) for output in outputs] for outputs in (found, expected)]
    if shapes[0] != shapes[1]:
        raise _Unfit(f"{batch}, the export gives shapes {shapes[0]} instead of {shapes[1]}")
    for ours, theirs, most in zip(found, expected, allowed, strict=True):
        rounding = 4 * _epsilon(theirs.dtype)  # The run itself gives no more digits than that.
        ours, theirs = _widened(ours), _widened(theirs)
        errors = (ours - theirs).abs()
        agree = errors <= most + rounding * theirs.abs().nan_to_num(0, 0)
        agree |= (ours == theirs) | (ours.isnan() & theirs.isnan())
        if not agree.all():
            raise _Unfit(f"{batch}, the export is off by up to {errors[~agree].max():.3g}")


def _widened(values: Tensor) -> Tensor:
    return values.detach().to(torch.complex128 if values.is_complex() else torch.float64)


def _largest(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0, 0).max()


def _epsilon(dtype: torch.dtype) -> float:
    is_double = dtype in (torch.float64, torch.complex128)
    return torch.finfo(torch.float64 if is_double else torch.float32).eps


@contextmanager
def _silenced() -> Iterator[None]:
    sink = io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _gist(error: BaseException) -> str:
    """Return one line of an error's innermost cause, which exporters wrap in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return re.sub(r"\x1b\[[\d;]*m", "", line).split(". ")[0][:300].rstrip(".:")


def _has_wide_scales(scaled: ScaledModel) -> bool:
    return any(isinstance(part, Scale) and part.is_wide for part in scaled.modules())


def _converted(inputs: Tensors, conversion: Conversion) -> Tensors:
    return conversion.tensors(MicroBatch(inputs, (), (), _ROWS)).inputs


def _on_batches(call: Callable[[Tensors], T], inputs: Tensors) -> list[T]:
    """Return the result for each batch of the check, with random draws that every call repeats."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return list(map(call, _batches(inputs)))


def _draws(scaled: ScaledModel, inputs: Tensors) -> bool:
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        scaled.predict(next(_batches(inputs)), {})
        return not before.equal(torch.get_rng_state())


def _batches(inputs: Tensors) -> Iterator[Tensors]:
    """Yield the batches that an export is checked on, the largest last."""
    width = sum(values[0].numel() for values in inputs)
    many = min(_MOST_ROWS, _MOST_VALUES // max(width, 1))
    for rows in _CHECKED:
        yield cut_rows(inputs, rows)
    if many > _ROWS:
        yield cut_rows(inputs, range(many))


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
    """Make up rows within one deviation of the mean, or without a scale between 0 and 1."""
    dtype = getattr(torch, column.dtype)
    values = torch.rand(_ROWS, *column.shape, generator=random, dtype=torch.float64)
    if scale:
        values = scale.undo(2 * values - 1)
        dtype = torch.float64 if scale.is_wide and dtype.is_floating_point else dtype
    return (values if dtype.is_floating_point or dtype.is_complex else values.round()).to(dtype)
