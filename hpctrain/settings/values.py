"""The types of settings. Each takes a value as people type it, in a flag or in YAML."""

import re
from collections.abc import Callable
from functools import partial
from os import PathLike, fspath
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from hpctrain.base.checker import Boolean, Integer, Real, checked, must_be
from hpctrain.base.errors import InputError, near_choices
from hpctrain.base.options import as_list
from hpctrain.base.scores import METRICS
from hpctrain.base.units import parse_duration, parse_size
from hpctrain.data.periods import Period
from hpctrain.optim.factors import parse_schedule

_DEVICES = ("auto", "cpu", "cuda", "xpu", "hpu", "mtia")


def _text(value: object) -> object:
    return fspath(value) if isinstance(value, PathLike) else value


def _name(value: object) -> object:
    if isinstance(text := _text(value), str) and "\0" in text:  # HDF5 would cut the name there
        raise InputError(f"cannot be {text!r}, which holds a NUL character.")
    return text


def _many(value: object) -> list[object]:
    return [_text(item) for item in as_list(value)]


def _listed(value: object) -> list[object]:
    """Split names at commas and spaces. References to code and to objects stay whole."""
    items = map(str, _many(value))
    parts = (
        [item] if is_object(item) or ":" in item else re.split(r"[\s,]+", item) for item in items
    )
    return [name for part in parts for name in part if name]


def _numbers(value: object) -> list[object]:
    return re.findall(r"[^\s,\[\]]+", _words(value))


def _plain(value: object) -> object:
    """Turn tuples, paths and numpy's numbers into values that YAML can hold."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else _text(value)


def _words(value: object) -> str:
    return " ".join(map(str, _many(value)))


def _dates(value: object) -> list[str]:
    """Return dates as text. Two in one text are split, but a date keeps its time of day."""
    items = [f"{item:04d}" if isinstance(item, int) else str(item) for item in _many(value)]
    if len(items) == 2:
        return [item.strip() for item in items]
    return re.findall(r"[^\s,\[\]]+(?: \d\d:[^\s,\[\]]+)?", " ".join(items))


def _checked_period(dates: list[str]) -> list[str]:
    if len(dates) not in (0, 2):
        raise InputError("takes two dates, the first and the last, such as 1979 2019-06.")
    if dates:
        Period(dates[0], dates[1])  # raises if malformed
    return dates


def _optimizer_lines(value: object) -> object:
    """Return the optimizer lines, joining again the words into which a shell split a line."""
    items = [line for item in _many(value) for line in str(item).splitlines() if line.strip()]
    lines: list[str] = []
    for item in items:
        if lines and not re.match(r"(?i)\s*((default_)?optimizer\b(?!\S*:\w)|[#!])", item):
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    return lines[0] if len(lines) == 1 else lines


def _checked_by(parse: Callable[[str], object]) -> AfterValidator:
    """Return a validator that keeps a value as it was written, provided that it parses."""

    def check(value: str) -> str:
        if not is_object(value):
            parse(value)  # raises if malformed
        return value

    return AfterValidator(check)


def _steps_or_time(value: object) -> int | str:
    if not (text := str(value)).isdecimal():
        parse_duration(text)
        return text
    if not int(text):
        raise InputError("must be at least 1 step, or a time such as 10m.")
    return int(text)


def _word_or_bool(word: str, value: object) -> object:
    return word if str(value).strip().lower() == word else checked("", Boolean, value)


def one_of(*names: str, or_code: bool = False) -> BeforeValidator:
    """Return a validator of `names` in any letter case, and with `or_code` of the user's code."""

    def choose(value: object) -> str:
        text = str(value).strip()
        if or_code and _is_code(text):
            return text
        if (name := text.lower().removeprefix("torch.")) in names:
            return name
        other = " Your own is named as file.py:name or package.module:name." if or_code else ""
        if not names:
            raise InputError(f"must name a function as file.py:name or module:name, not {text!r}.")
        raise InputError(f"cannot be {text!r}. {near_choices(text, names)}{other}")

    return BeforeValidator(choose)


def _device_name(value: object) -> str:
    """Return `auto`, or a type of torch's devices with or without a number."""
    kind, colon, number = str(value).strip().lower().removeprefix("torch.").partition(":")
    if kind in ("gpu", "rocm", "hip") or kind.isdecimal():
        raise InputError(
            f"cannot be {str(value)!r}. Write cuda for NVIDIA's and AMD's GPUs, xpu for Intel's, "
            "or cuda:1 for one of them."
        )
    if kind not in _DEVICES:
        raise InputError(f"cannot be {str(value)!r}. {near_choices(kind, _DEVICES)}")
    if colon and (kind == "auto" or not number.isdecimal()):
        raise InputError(f"cannot be {str(value)!r}. Name one GPU as in cuda:1.")
    return kind + colon + number


def _is_code(text: str) -> bool:
    return is_object(text) or bool(re.fullmatch(r".+:[A-Za-z_][\w.]*", text))


def _model_name(value: object) -> str:
    """Tidy a model's name. `builders/subjects.py` knows which names exist, and refuses others."""
    text = str(value).strip()
    return text if _is_code(text) else text.lower().removeprefix("torch.")


def is_object(value: object) -> bool:
    """Return whether a setting holds a Python object's description, in angle brackets."""
    return isinstance(value, str) and value.startswith("<")


AutoOrBool = Annotated[
    bool | Literal["auto"],
    BeforeValidator(partial(_word_or_bool, "auto")),
    must_be("auto, true or false"),
]
GraphsOrBool = Annotated[
    bool | Literal["graphs"],
    BeforeValidator(partial(_word_or_bool, "graphs")),
    must_be("false, true or graphs"),
]
Count = Annotated[Integer, Field(ge=1)]
Axis = Annotated[Integer, Field(gt=-(2**31), lt=2**31)]
Natural = Annotated[Integer, Field(ge=0, lt=2**63)]
Number = Annotated[Real, Field(ge=0)]
Counts = Annotated[list[Count], BeforeValidator(_numbers)]
Axes = Annotated[list[Axis], BeforeValidator(_numbers)]
Text = Annotated[str, BeforeValidator(_name), Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_many)]
Dates = Annotated[list[Text], BeforeValidator(_dates), AfterValidator(_checked_period)]
Keywords = Annotated[dict[str, JsonValue], BeforeValidator(_plain)]
Size = Annotated[str, BeforeValidator(_words), _checked_by(parse_size)]
Duration = Annotated[str, BeforeValidator(_words), _checked_by(parse_duration)]
StepsOrTime = Annotated[int | str, BeforeValidator(_steps_or_time)]
ScheduleWords = Annotated[str, BeforeValidator(_words), _checked_by(parse_schedule)]
OptimizerLines = Annotated[str | list[str], BeforeValidator(_optimizer_lines)]
DeviceName = Annotated[str, BeforeValidator(_device_name)]
ModelName = Annotated[str, BeforeValidator(_model_name)]
Code = Annotated[str, one_of(or_code=True)]
Metrics = Annotated[list[Annotated[str, one_of(*METRICS, or_code=True)]], BeforeValidator(_listed)]
