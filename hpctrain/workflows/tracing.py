"""A TorchScript trace that is refused if it would keep only the examples' way through the model."""

import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# What hands a tensor's values to Python, where a trace cannot follow them.
_READS = {
    "__array__", "__bool__", "__complex__", "__contains__", "__dlpack__", "__float__", "__index__",
    "__int__", "allclose", "equal", "is_nonzero", "item", "numpy", "tolist",
}  # fmt: skip
# In a trace, these give tensors.
_SIZES = {"shape", "size", "numel", "nelement"}
# What gives a result whose size depends on values, as indexing with a mask does too.
_SELECTIONS = {"argwhere", "bincount", "masked_select", "nonzero", "unique", "unique_consecutive"}
# What takes only the type or the shape of its first argument.
_FACTORIES = {
    "empty_like", "full_like", "ones_like", "zeros_like", "new_empty", "new_full", "new_ones",
    "new_tensor", "new_zeros",
}  # fmt: skip
_COMPARISONS = {
    "__eq__", "__ge__", "__gt__", "__le__", "__lt__", "__ne__", "eq", "ge", "gt", "le", "lt", "ne",
}  # fmt: skip
# Libraries read sizes to check their arguments and to plan their work.
_LIBRARIES = (str(Path(__file__).parents[1]), torch.__path__[0], sysconfig.get_path("purelib"))


class FixedValue(Exception):
    """The model reads a value that depends on its inputs, and a trace would keep that value."""


def trace(module: nn.Module, inputs: tuple[Tensor, ...]) -> torch.jit.ScriptModule:
    """Trace the module. Python may read its weights and the shape of a row, but nothing else."""
    doubled = tuple(torch.cat([values, values]) for values in inputs)
    with _Reads(module) as reads:
        traced: torch.jit.ScriptModule = torch.jit.trace(module, inputs, check_trace=False)
    if reads.place:
        raise FixedValue(
            f"{reads.place} turns a tensor that depends on the inputs into a Python value, so a "
            "trace would hold only for the example rows"
        )
    if reads.sizes_read:  # Those that depend on the number of rows differ in a second trace.
        with _Reads(module) as again:
            torch.jit.trace(module, doubled, check_trace=False)
        for place, sizes in reads.sizes_read.items():
            if again.sizes_read.get(place, sizes) != sizes:
                raise FixedValue(
                    f"{place} uses the number of rows in Python, so a trace would not hold for "
                    "every number"
                )
    return traced


class _Reads(TorchFunctionMode):
    """Follows which tensors are the same for any input, and notes where Python reads another.

    Attributes:
        place: The file and line of the first such read.
        sizes_read: The sizes on which Python has acted, by the line of the user's code.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.place: str | None = None
        # Each is kept by its id, and kept alive so that no other gets that id.
        self._fixed = {id(t): t for part in module.modules() for t in _tensors(vars(part))}
        self._selected: dict[int, Tensor] = {}
        self.sizes_read: dict[str, list[list[int]]] = {}
        # The tensors that come from sizes alone, each with those sizes by the ids of their tensors.
        self._from_sizes: dict[int, tuple[Tensor, dict[int, int]]] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _: object,
        arguments: tuple[Any, ...] = (),
        keywords: Any = None,
    ) -> object:
        result = function(*arguments, **(keywords or {}))
        if not torch.jit.is_tracing():
            return result
        name = getattr(function, "__name__", "")
        if name == "__get__":  # of a property
            name = getattr(getattr(function, "__self__", None), "__name__", "")
        given = list(_tensors([arguments, keywords]))
        is_selected = any(id(tensor) in self._selected for tensor in given)
        if name in (*_SIZES, "__len__"):
            varies = is_selected
        else:
            sources = given
            if name in _FACTORIES and not is_selected:
                sources = given[1:]
            elif name in ("to", "type_as"):
                sources = given[:1]
            varies = any(id(tensor) not in self._fixed for tensor in sources)
        if varies and name in (*_READS, "__len__"):
            self.place = self.place or _caller()
        made = {id(t): t for t in _tensors(arguments[0] if name == "__setitem__" else result)}
        if name == "split" and len(given) == 1:
            self._note_split(arguments, keywords or {})
        if not varies:
            self._fixed |= made
            self._follow_sizes(name, arguments, given, made)
        elif made:
            self._note_varying(made, given)
            if is_selected or self._selects(name, given, result):
                self._selected |= made
        return result

    def _follow_sizes(
        self, name: str, arguments: tuple[Any, ...], given: list[Tensor], made: dict[int, Tensor]
    ) -> None:
        """Note which sizes a result comes from, or that Python has read them."""
        if name in _SIZES:
            self._from_sizes |= {key: (size, {key: int(size)}) for key, size in made.items()}
            return
        if name == "__len__":
            self._note_read([len(given[0])])
            return
        sources = [self._from_sizes[id(one)][1] for one in given if id(one) in self._from_sizes]
        sizes = {key: size for source in sources for key, size in source.items()}
        if sizes and name in _READS:
            self._note_read(list(sizes.values()))
        elif sizes and not (name in _COMPARISONS and self._is_sanity_check(*arguments[:2])):
            self._from_sizes |= {key: (tensor, sizes) for key, tensor in made.items()}

    def _is_sanity_check(self, size: Tensor, other: object = None) -> bool:
        """Whether a size is compared with an equal one, or with so few rows as the check tries."""
        if isinstance(other, Tensor):
            return torch.equal(size, other)
        _, sources = self._from_sizes.get(id(size), (size, {}))
        return id(size) in sources and other in (0, 1, 2)

    def _note_split(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
        """Note the size of a split axis, since a trace keeps the number of pieces."""
        axis = arguments[2] if len(arguments) > 2 else keywords.get("dim", 0)
        self._note_read([int(arguments[0].size(axis))])

    def _note_read(self, sizes: list[int]) -> None:
        frame = _calling_frame()
        is_library = any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
        if not is_library and not (frame.line or "").startswith("assert "):
            self.sizes_read.setdefault(_caller(), []).append(sizes)

    def _note_varying(self, made: dict[int, Tensor], given: list[Tensor]) -> None:
        """Stop treating tensors as fixed once an operation in place has changed their memory."""
        for changed in (one for one in given if id(one) in made and id(one) in self._fixed):
            memory = _memory(changed)
            self._fixed = {key: one for key, one in self._fixed.items() if _memory(one) != memory}

    def _selects(self, name: str, given: list[Tensor], result: object) -> bool:
        if name == "__getitem__":
            return any(one.dtype == torch.bool and id(one) not in self._fixed for one in given[1:])
        return name in _SELECTIONS or (name == "where" and isinstance(result, tuple))


def _calling_frame() -> traceback.FrameSummary:
    """Return the frame that called the tensor's method, be it in one of torch's own modules."""
    passing_on = (
        __file__,
        torch.overrides.__file__,
        torch._tensor.__file__,
        torch.functional.__file__,
    )
    stack = reversed(traceback.extract_stack())
    return next(frame for frame in stack if frame.filename not in passing_on)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _caller() -> str:
    """Return the innermost line of the stack that is neither torch's nor this file's."""
    for frame in reversed(traceback.extract_stack()):
        if frame.filename != __file__ and not Path(frame.filename).is_relative_to(
            torch.__path__[0]
        ):
            return f"{frame.filename}, line {frame.lineno}"
    return "The model"
