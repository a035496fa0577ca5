"""Runs parts of a task through torch.compile, in training steps and nowhere else.

Validation, probes and predictions run eagerly, so their shapes and modes compile nothing.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import compile_graph, is_of_the_compiler, leaves_of

P = ParamSpec("P")
T = TypeVar("T")

_FIXED_FORMS = 2  # a full batch and a short one


class Compiler:
    """Decides when the functions that it has wrapped run compiled.

    Args:
        setting: The setting `compile`. With False, functions stay as they are.

    Attributes:
        is_wanted: Whether anything will be compiled.
        is_on: Whether a call that is made now runs compiled.
        graphs: How many graphs have been compiled.
    """

    def __init__(self, setting: bool | str, device: torch.device) -> None:
        self.is_wanted, self.is_on, self.graphs = bool(setting), False, 0
        self._replays = setting == "graphs" and has_graphs(device)
        if self.is_wanted and device.type == "cpu":
            _require_cpp_compiler()

    def wrap(self, function: Callable[P, T]) -> Callable[P, T]:
        return _Compiled(self, function) if self.is_wanted else function

    def stepping(self, step: int) -> AbstractContextManager[None]:
        """Compile inside, but not in a run's first step, which checks the model and the data.

        The rule goes by the step's number, so that a resumed run computes the same bits.
        """
        if self._replays:  # A replay may now overwrite the outputs of the step before.
            torch.compiler.cudagraph_mark_step_begin()
        return self.switched(step > 1) if self.is_wanted else nullcontext()

    @contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        before, self.is_on = self.is_on, is_on
        try:
            yield
        except Exception as error:
            if is_on and is_of_the_compiler(error):  # A backward pass compiles when it first runs.
                raise _failure(error) from None
            raise
        finally:
            self.is_on = before

    def backend(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        """Compile one graph, so that it draws the random numbers that eager code would."""
        self.graphs += 1
        options = {"fallback_random": True, "triton.cudagraphs": self._replays}
        if any(map(_is_complex, graph.graph.nodes)):
            # torch would put channels last for convolutions, and then fail to add complex values.
            options["layout_optimization"] = False
        return partial(_with_one_derivative, compile_graph(graph, examples, options))


class _Compiled(Generic[P, T]):
    """A function that is compiled for its first two forms of arguments, and once for all others.

    Left to itself, torch would give full batches slower code for any size once it has met a short
    one. Their rounding would then depend on where the run was resumed.
    """

    def __init__(self, compiler: Compiler, function: Callable[P, T]) -> None:
        self._compiler, self._eager = compiler, function
        self._forms: list[list[object]] = []
        self._fixed, self._flexible = (
            torch.compile(_entry_to(function), backend=partial(compiler.backend), dynamic=dynamic)
            for dynamic in (False, True)
        )

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> T:
        if not self._compiler.is_on:
            return self._eager(*arguments, **keywords)
        form = _form_of(leaves_of((arguments, keywords)))
        if form is not None and form not in self._forms and len(self._forms) < _FIXED_FORMS:
            self._forms.append(form)
        compiled = self._fixed if form in self._forms else self._flexible
        with self._compiler.switched(False):  # Wrapped functions inside join this one's graph.
            try:
                return compiled(*arguments, **keywords)
            except (InputError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                failure = _failure(error)
            self._eager(*arguments, **keywords)  # A mistake in the model or the data shows here.
        raise failure


def has_graphs(device: torch.device) -> bool:
    """Return whether torch.compile can record and replay the kernels of this device."""
    return device.type == "cuda"


def _entry_to(function: Callable[..., T]) -> Callable[..., T]:
    """Return a caller with a code object of its own.

    torch compiles one code object at most 8 times, which the jobs of one process would use up.
    """

    def entry(*arguments: object, **keywords: object) -> T:
        return function(*arguments, **keywords)

    return FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)


def _form_of(arguments: list[object]) -> list[object] | None:
    """Return the shapes and numbers, or None if an object such as a graph hides them."""
    if not all(isinstance(one, Tensor | int | float | str | None) for one in arguments):
        return None
    return [one.shape if isinstance(one, Tensor) else one for one in arguments]


def _with_one_derivative(graph: Callable[..., Sequence[object]], *inputs: object) -> object:
    """Run a graph, and refuse to differentiate its derivative, which torch may silently drop."""
    outputs = graph(*inputs)
    for node in {getattr(output, "grad_fn", None) for output in outputs}:
        if node is not None:
            node.register_prehook(_refuse_second_derivative)
    return outputs


def _refuse_second_derivative(_: object) -> None:
    if torch.is_grad_enabled():  # which in a backward pass means create_graph
        raise InputError(
            "torch.compile cannot train on a model's derivatives, such as forces or the residual "
            "of an equation. Set compile to false."
        )


def _require_cpp_compiler() -> None:
    name = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(name):
        raise InputError(
            f"compile needs a C++ compiler on every node, and {name} is not found. Load a "
            "compiler's module, name one in the variable CXX, or set compile to false."
        )


def _is_complex(node: torch.fx.Node) -> bool:
    example = node.meta.get("example_value")
    return isinstance(example, Tensor) and example.is_complex()


def _failure(error: Exception) -> InputError:
    error = getattr(error, "inner_exception", error)
    first_line = str(error).strip().partition("\n")[0]
    cause = f"{type(error).__name__}: {first_line}".rstrip(".: ")
    return InputError(f"torch.compile fails on this model: {cause}. Set compile to false.")
