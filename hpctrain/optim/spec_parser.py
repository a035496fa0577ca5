"""Optimizer lines, as in RuNNer's input.nn. Importing loads no torch or MPI.

    default_optimizer adam lr=0.001 loss_function=mae
    optimizer 1 kalman nue=0.9987 p_initial=1.0 lambda=0.98   # a comment
    optimizer 2 lr=0.01
    optimizer 3 torch.optim:NAdam betas=0.9,0.99

The default line gives its type to the lines that name none, and each of its keys to every line
whose type has that key. Its loss_function passes over the Kalman filter, which fits squared errors.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from hpctrain.base.checker import NOT_NEGATIVE, Boolean, Keys, Value, read_by
from hpctrain.base.errors import InputError, blaming, listing
from hpctrain.base.keyword_file import KeywordFile, split_lines
from hpctrain.base.options import LOSSES
from hpctrain.optim.gathered import GatheredOptimizer
from hpctrain.optim.gathered.registry import AVERAGED, REGISTERED, check_nesterov
from hpctrain.optim.n2p2_keys import translated
from hpctrain.optim.named import REFERENCE, OpenKeys, as_word, is_named, spelled

_NUMBERED, _DEFAULT = "optimizer", "default_optimizer"
_EXAMPLE = "'optimizer 1 kalman lambda=0.98'"
_DEFAULT_KIND = "adam"
_LOSS_KEY = "loss_function"
CLOSURE_KEY = "closure"
SOAP_LR = 0.05
# The start of a line, up to its type.
_OPENING = rf"\s*(?i:{_NUMBERED}\s+\d+\s+|{_DEFAULT}\s+)?"
_NAMING = re.compile(rf"^({_OPENING})({REFERENCE})(?![^\s#!])")


@dataclass(frozen=True)
class OptimizerLine:
    """One optimizer.

    Attributes:
        kind: The name of a type, or a reference to code.
        options: The keys that its own line or the default line gave.
        factory: What that reference names, once it has been imported.
    """

    index: int
    kind: str
    options: dict[str, Value]
    loss_function: str | None = None
    factory: Callable[..., Any] | None = None

    @property
    def takes_lr(self) -> bool:
        """Whether its learning rate is the setting `lr`. That of L-BFGS is a search's start."""
        has_own = "lr" in self.options or _is_lbfgs(self.kind)
        return "lr" in keys_of(self.kind).rules and not has_own

    def __str__(self) -> str:
        written = spelled if is_named(self.kind) else _written
        pairs = [f"{key}={written(value)}" for key, value in _values(self).items()]
        return " ".join([_NUMBERED, str(self.index), self.kind, *pairs])


def parse_optimizers(lines: Sequence[str]) -> list[OptimizerLine]:
    """Return the optimizers of the `optimizer` setting, in the order of their numbers.

    The setting holds optimizer lines, or one short form such as `sgd momentum=0.9`.
    """
    texts = _whole_lines([lines] if isinstance(lines, str) else lines)
    for text in texts:
        if len(texts) > 1 and not _has_keyword(text):
            raise InputError(
                f"{_quoted(text)} stands among other optimizer lines, so it must start with "
                f"{_DEFAULT}, or with {_NUMBERED} and a number, as in {_EXAMPLE}."
            )
    return _resolved([_split(text, f"In {_quoted(text)}") for text in texts or [_DEFAULT_KIND]])


def lines_naming_code(lines: str | Sequence[str]) -> dict[str, str]:
    """Return each line whose type is a reference to code, with that reference. Checks nothing."""
    found = map(_NAMING.match, _whole_lines([lines] if isinstance(lines, str) else lines))
    return {one.string: unquote(one[2]) for one in found if one}


def with_references(line: str, change: Callable[[str], str]) -> str:
    """Return a line with `change` applied to its type, if that is a reference to code."""
    return _NAMING.sub(lambda found: found[1] + as_word(change(unquote(found[2]))), line)


def wants_full_batch(lines: str | Sequence[str]) -> bool:
    """Return whether the lines, or an object's description, stand for L-BFGS. Checks nothing."""
    return any(map(_is_lbfgs, _kinds_in(lines)))


def is_only_soap(lines: str | Sequence[str]) -> bool:
    """Return whether soap is the one type that the lines name. Checks nothing."""
    return {kind.lower() for kind in _kinds_in(lines)} == {"soap"}


def _kinds_in(lines: str | Sequence[str]) -> list[str]:
    texts = _whole_lines([lines] if isinstance(lines, str) else lines)
    words = (re.match(rf"{_OPENING}<?([^\s(>]*)", text) for text in texts)
    return [word[1] for word in words if word and word[1] and "=" not in word[1]]


def _is_lbfgs(kind: str) -> bool:
    return kind.rpartition(":")[2].lower() == "lbfgs"


def read_optimizer_lines(path: str | os.PathLike[str]) -> list[str]:
    """Return the checked optimizer lines of a file, or else those that its n2p2 keys mean."""
    return optimizer_lines_in(KeywordFile.read(path, "optimizer lines from"))


def optimizer_lines_in(file: KeywordFile) -> list[str]:
    own = file.every(*(line.key for line in file.lines if _has_keyword(line.text)))
    found = [(line.text, f"{line.place} ({_quoted(line.text)})") for line in own]
    found = found or [(text, f"The optimizer's keys in {file.name}") for text in translated(file)]
    if not found:
        raise InputError(
            f"{file.name} has no line that starts with {_NUMBERED} or {_DEFAULT}, and no "
            f"updater_type or kalman keys. Add one such as {_EXAMPLE}, and save the file as plain "
            "text (UTF-8, not UTF-16)."
        )
    _resolved([_split(text, place) for text, place in found])
    return [text for text, _ in found]


def with_option(
    lines: Sequence[str], key: str, value: object, index: int | None = None
) -> list[str]:
    """Return the lines with `key` set on optimizer `index`, or on all whose type has that key."""
    optimizers, key = parse_optimizers(lines), key.lower()
    if index is None:
        # If none has the key, reading it for the first one lists the choices.
        chosen = [line for line in optimizers if _inherits(line.kind, key) or key in _keys_in(line)]
        chosen = chosen or [line for line in optimizers if is_named(line.kind)] or optimizers[:1]
    elif not (chosen := [line for line in optimizers if line.index == index]):
        indices = listing(line.index for line in optimizers)
        raise InputError(
            f"There is no optimizer {index} to set {key} on. The choices are: {indices}."
        )
    changed = {line.index: line for line in optimizers}
    for line in chosen:
        with blaming(f"Setting {key} in {_quoted(str(line))}"):
            pair = _keys_in(line).get(key, key), value
            values = _values(line) | keys_of(line.kind).read(line.kind, [pair])
            changed[line.index] = _checked(line.index, line.kind, values)
            texts = map(spelled if is_named(line.kind) else _written, values.values())
            if any(re.search(r"^$|[\s=#!]", text) for text in texts):
                raise InputError(f"{key} must be one word without =, # or !, not {value!r}.")
    return [str(line) for line in changed.values()]


def kind_names() -> list[str]:
    """Return the types that a line can name now."""
    return [*AVERAGED, *REGISTERED]


def gathered_class(kind: str) -> type[GatheredOptimizer] | None:
    """Return the class of a gathered kind, or None for a kind that averages its gradients."""
    return REGISTERED.get(kind)


def keys_of(kind: str) -> Keys:
    """Return the keys that a line of this kind takes."""
    if is_named(kind):
        return OpenKeys({"lr": NOT_NEGATIVE, CLOSURE_KEY: Boolean, _LOSS_KEY: _LOSS_NAME})
    if kind not in kind_names():
        raise InputError(
            f"There is no optimizer type {kind!r}. The choices are: {', '.join(kind_names())}. "
            "Any other is named with a colon, as in torch.optim:NAdam or file.py:name."
        )
    own = AVERAGED[kind] if kind in AVERAGED else REGISTERED[kind]._keys()
    return Keys({**own.rules, _LOSS_KEY: _LOSS_NAME}, own.aliases)


@dataclass(frozen=True)
class _Fields:
    """A line's words, not yet checked against its type. The default line has no index."""

    place: str
    index: int | None
    kind: str | None
    pairs: list[tuple[str, str]]

    def pairs_for(self, kind: str) -> list[tuple[str, str]]:
        """Return the keys and values. Only the keywords of named code keep their capitals."""
        return self.pairs if is_named(kind) else [(k.lower(), value) for k, value in self.pairs]


def _has_keyword(text: str) -> bool:
    # A slip such as `optimizer1` or `optimizer=adam` must be refused rather than passed over.
    is_reference = is_named(text.partition(" ")[0])  # such as optimizer.py:Lion
    return not is_reference and bool(re.match(rf"({_NUMBERED}|{_DEFAULT})(?![a-z_])", text.lower()))


def _whole_lines(items: Sequence[str]) -> list[str]:
    """Return the items' lines, joined again where a shell split one into words."""
    texts: list[str] = []
    for item in items:
        if not isinstance(item, str):
            raise InputError(f"An optimizer line must be text such as {_EXAMPLE}, not {item!r}.")
        lines = [text for text in split_lines(item) if text]
        if texts and lines and not _has_keyword(lines[0]):
            texts[-1] += " " + lines.pop(0)
        texts += lines
    return texts


def _split(text: str, place: str) -> _Fields:
    words = re.sub(r" ?([=,]) ?", r"\1", text).split()
    index: int | None = 1
    with blaming(place):
        if _has_keyword(text):
            keyword = words.pop(0).lower()
            if keyword == _DEFAULT:
                index = None
            elif keyword == _NUMBERED and words and re.fullmatch(r"0*[1-9][0-9]{0,8}", words[0]):
                index = int(words.pop(0).lstrip("0"))
            else:
                raise InputError(
                    f"A line starts with the word {_DEFAULT}, or with the word {_NUMBERED} and a "
                    f"number from 1 up, as in {_EXAMPLE}."
                )
        kind = words.pop(0) if words and "=" not in words[0] else None
        if kind and not is_named(kind):
            keys_of(kind := kind.lower())
        pairs = []
        for word in words:
            key, _, value = word.partition("=")
            if not key or not value or "=" in value:
                is_second = word.lower() in kind_names()
                hint = (
                    f" Give several optimizers as lines, such as {_EXAMPLE}." if is_second else ""
                )
                raise InputError(f"Write key=value after the type, not {_quoted(word)}.{hint}")
            pairs.append((key, value))
    return _Fields(place, index, kind, pairs)


def _resolved(lines: list[_Fields]) -> list[OptimizerLine]:
    by_index: dict[int | None, _Fields] = {}
    for line in lines:
        if by_index.setdefault(line.index, line) is not line:
            name = _DEFAULT if line.index is None else f"{_NUMBERED} {line.index}"
            advice = "Keep one" if line.index is None else "Give each its own number"
            raise InputError(f"{line.place}: There is already a line for {name}. {advice}.")
    default = by_index.get(None, _Fields("", None, None, []))
    numbered = {index: line for index, line in by_index.items() if index is not None}
    numbered = numbered or {1: _Fields(default.place, 1, None, [])}
    kinds = {index: line.kind or default.kind or _DEFAULT_KIND for index, line in numbered.items()}
    with blaming(default.place):
        _check_default(default, set(kinds.values()), alone=len(lines) == 1)
    optimizers = []
    for index, kind in sorted(kinds.items()):
        keys, line = keys_of(kind), numbered[index]
        takes_all = is_named(kind) and kind == default.kind
        passed_on = [p for p in default.pairs_for(kind) if takes_all or _inherits(kind, p[0])]
        with blaming(default.place):
            inherited = keys.read(kind, passed_on)
        with blaming(line.place):
            own = keys.read(kind, line.pairs_for(kind))
            optimizers.append(_checked(index, kind, inherited | own))
    return optimizers


def _check_default(default: _Fields, kinds_in_use: set[str], alone: bool) -> None:
    """Refuse a default key that suits neither the line's type nor, without one, any in use."""
    kind = default.kind or _DEFAULT_KIND
    others = set() if default.kind else kinds_in_use - {kind}
    pairs = [p for p in default.pairs_for(kind) if not any(_inherits(k, p[0]) for k in others)]
    for key, _ in pairs:
        if others and key not in keys_of(kind).names:
            names = dict.fromkeys(name for k in sorted(kinds_in_use) for name in keys_of(k).names)
            raise InputError(
                f"No optimizer has the key {key!r}. The choices are: {', '.join(names)}."
            )
    values = keys_of(kind).read(kind, pairs)
    # A lone default line is the optimizer itself, so none of its keys may be passed over.
    if alone:
        _checked(1, kind, values)


def _inherits(kind: str, key: str) -> bool:
    """Return whether a key that is meant for all optimizers reaches one of this kind."""
    return (key := key.lower()) in keys_of(kind).names and not (
        key == _LOSS_KEY and uses_jacobian(kind)
    )


def _keys_in(line: OptimizerLine) -> dict[str, str]:
    """Return the keys that a line gives, by their spelling in lower case."""
    return {key.lower(): key for key in line.options}


def _values(line: OptimizerLine) -> dict[str, Value]:
    return line.options | ({_LOSS_KEY: line.loss_function} if line.loss_function else {})


def _checked(index: int, kind: str, values: dict[str, Value]) -> OptimizerLine:
    """Make the line, and refuse values that are each valid but do not go together."""
    options = {key: value for key, value in values.items() if key != _LOSS_KEY}
    loss_function = str(values[_LOSS_KEY]) if _LOSS_KEY in values else None
    if uses_jacobian(kind) and loss_function not in (None, "mse"):
        raise InputError(
            f"{kind} minimizes squared errors, so its {_LOSS_KEY} must be mse, not {loss_function}."
        )
    if kind == "sgd":
        check_nesterov(options.get("nesterov"), options.get("momentum"), options.get("dampening"))
    if subclass := gathered_class(kind):
        arguments: dict[str, Any] = dict(options)
        try:
            subclass(**arguments)
        except ValueError as error:
            raise InputError(str(error)) from None
    return OptimizerLine(index, kind, options, loss_function)


def _written(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 200 else text[:200] + "...")


def is_gathered(choice: object) -> bool:
    """Return whether a line, an object, a class or a partial names a gathered optimizer."""
    if isinstance(choice, OptimizerLine):
        return gathered_class(choice.kind) is not None
    kind = getattr(choice, "func", choice)
    is_class = isinstance(kind, type) and issubclass(kind, GatheredOptimizer)
    return is_class or isinstance(choice, GatheredOptimizer)


def uses_jacobian(kind: str) -> bool:
    """Return whether the kind fits signed errors, which makes its loss the squared error."""
    return kind in REGISTERED and REGISTERED[kind].uses_jacobian


def _loss_name(given: object) -> str:
    text = str(given)
    if text.lower() in LOSSES:
        return text.lower()
    if re.fullmatch(r"[^\s=,#!]+:[A-Za-z_][\w.]*", text):
        return text
    raise InputError(f"must be {', '.join(LOSSES)} or module:name, not {given!r}.")


_LOSS_NAME = read_by(_loss_name)
