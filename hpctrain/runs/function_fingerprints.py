"""What a Python function does, as plain values that a resume can compare."""

import dis
import inspect
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import nn

_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"


def code_and_values(thing: object) -> dict[str, object]:
    """Return a checksum of a callable's code, and the values that the code reads, by name.

    The functions of the same module that it calls count too. Comments and line numbers do not.
    The checksum's key names Python's version, since each version compiles in its own way.
    """
    values: dict[str, object] = {}
    if not inspect.isroutine(thing) and callable(thing):
        thing = thing.forward if isinstance(thing, nn.Module) else thing.__call__
    if not isinstance(first := getattr(thing, "__func__", thing), FunctionType):
        return values
    functions = [first]
    instructions: list[tuple[str, str]] = []
    for function in functions:  # which grows
        own = list(_instructions(function.__code__))
        instructions += own
        words = [argument for _, argument in own]
        read = {name: function.__globals__[name] for name in words if name in function.__globals__}
        read |= bound_values(function)
        if function is first and isinstance(thing, MethodType):
            read["self"] = thing.__self__
        for name, value in read.items():
            if isinstance(value, FunctionType):
                if value.__globals__ is first.__globals__ and value not in functions:
                    functions.append(value)
                continue
            values[name] = value
            values |= {f"{name}.{k}": item for k, item in _members(value).items() if k in words}
    return values | {f"code ({_PYTHON})": zlib.crc32(repr(instructions).encode())}


def bound_values(function: FunctionType) -> dict[str, object]:
    """Return a function's default arguments and the variables of its closure."""
    parameters = inspect.signature(function).parameters.values()
    found = {one.name: one.default for one in parameters if one.default is not one.empty}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not set yet
            found[name] = cell.cell_contents
    return found


def _instructions(code: CodeType) -> Iterator[tuple[str, str]]:
    """Yield each operation with its argument as text, also those of inner functions."""
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            yield from _instructions(argument)
        elif isinstance(argument, frozenset):  # whose order differs between processes
            yield instruction.opname, str(sorted(map(repr, argument)))
        else:
            yield instruction.opname, str(argument)


def _members(value: object) -> Mapping[object, object]:
    """Return the entries or attributes of something that may hold a program's options."""
    if isinstance(value, Mapping):
        return value
    return {} if isinstance(value, ModuleType) else getattr(value, "__dict__", {})
