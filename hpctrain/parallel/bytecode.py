"""What a function's compiled code does and names, apart from its comments and line numbers."""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

_FILLERS = ("NOP", "EXTENDED_ARG")  # which come and go with the layout of the source


@lru_cache(maxsize=4096)
def operations(code: CodeType) -> tuple[tuple[str, object], ...]:
    """Return each operation with its argument, also those of inner functions."""
    instructions = [one for one in dis.get_instructions(code) if one.opname not in _FILLERS]
    offsets = [one.offset for one in instructions]
    found: list[tuple[str, object]] = []
    for one in instructions:
        argument = code.co_consts[one.arg or 0] if one.opcode in dis.hasconst else one.argval
        if isinstance(argument, CodeType):
            found += operations(argument)
        elif isinstance(argument, frozenset):  # whose order differs between processes
            found.append((one.opname, tuple(sorted(argument, key=repr))))
        elif one.opcode in dis.hasjrel:
            found.append((one.opname, bisect_left(offsets, one.argval)))
        else:
            found.append((one.opname, argument))
    return tuple(found)


def words_in(code: CodeType, only_read: bool = False) -> set[str]:
    """Return the names and the constant texts that the code uses, or only those that it reads."""
    arguments = (value for name, value in operations(code) if "LOAD" in name or not only_read)
    return set(_texts(tuple(arguments)))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _texts(item)
