"""A TorchScript trace that is refused if it would keep only the examples' way through the model."""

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


class FixedValue(Exception):
    """The model reads a value that depends on its inputs, and a trace would keep that value."""


def trace(module: nn.Module, inputs: tuple[Tensor, ...]) -> torch.jit.ScriptModule:
    """Trace the module. Python may read its weights and its inputs' shapes, but nothing else."""
    with _Reads(module) as reads:
        traced: torch.jit.ScriptModule = torch.jit.trace(module, inputs, check_trace=False)
    if reads.place:
        raise FixedValue(
            f"{reads.place} turns a tensor that depends on the inputs into a Python value, so a "
            "trace would hold only for the example rows"
        )
    return traced


class _Reads(TorchFunctionMode):
    """Follows which tensors are the same for any input, and notes where Python reads another.

    Attributes:
        place: The file and line of the first such read.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.place: str | None = None
        # Each is kept by its id, and kept alive so that no other gets that id.
        self._fixed = {id(t): t for part in module.modules() for t in _tensors(vars(part))}
        self._selected: dict[int, Tensor] = {}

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
        if not varies:
            self._fixed |= made
        elif made:
            self._note_varying(made, given)
            if is_selected or self._selects(name, given, result):
                self._selected |= made
        return result

    def _note_varying(self, made: dict[int, Tensor], given: list[Tensor]) -> None:
        """Stop treating tensors as fixed once an operation in place has changed their memory."""
        for changed in (one for one in given if id(one) in made and id(one) in self._fixed):
            memory = _memory(changed)
            self._fixed = {key: one for key, one in self._fixed.items() if _memory(one) != memory}

    def _selects(self, name: str, given: list[Tensor], result: object) -> bool:
        if name == "__getitem__":
            return any(one.dtype == torch.bool and id(one) not in self._fixed for one in given[1:])
        return name in _SELECTIONS or (name == "where" and isinstance(result, tuple))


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
