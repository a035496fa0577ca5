"""Optimizer lines: what they mean, how they may be written, and how they are refused."""

import inspect
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctrain.base.errors import InputError
from hpctrain.base.options import MAX_FILE_BYTES
from hpctrain.optim.spec_parser import (
    OptimizerLine,
    gathered_class,
    keys_of,
    kind_names,
    parse_optimizers,
    read_optimizer_lines,
    uses_jacobian,
    with_option,
)
from tests.support import python, shared

THREE_LINES = [
    "default_optimizer adam lr=0.001 loss_function=mae",
    "optimizer 1 kalman nue=0.99870 p_initial=1.0 lambda=0.98000   # a comment",
    "optimizer 2 lr=0.01",
]
RUNNER = OptimizerLine(1, "kalman", {"nu": 0.9987, "p_initial": 1.0, "lambda": 0.98})
THREE_PARSED = [RUNNER, OptimizerLine(2, "adam", {"lr": 0.01}, "mae")]


def test_importing_and_parsing_load_neither_torch_nor_mpi():
    program = (
        "import sys; from hpctrain.optim.spec_parser import parse_optimizers\n"
        "parse_optimizers(['optimizer 1 kalman', 'optimizer 2 gathered_adam'])\n"
        "print([name for name in ('torch', 'mpi4py', 'horovod') if name in sys.modules])"
    )
    assert python("-c", program).stdout.strip() == "[]"


@pytest.mark.parametrize("lines", [THREE_LINES, THREE_LINES[::-1], ["\n".join(THREE_LINES)]])
def test_the_default_line_fills_in_types_and_keys(lines):
    assert parse_optimizers(lines) == THREE_PARSED


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([], [(1, "adam", {})]),
        (["kalman"], [(1, "kalman", {})]),
        ("sgd momentum=0.9", [(1, "sgd", {"momentum": 0.9})]),
        (["sgd", "momentum=0.9"], [(1, "sgd", {"momentum": 0.9})]),
        (["optimizer", "2", "sgd", "optimizer", "1"], [(1, "adam", {}), (2, "sgd", {})]),
        (["lr=1.0d-3"], [(1, "adam", {"lr": 0.001})]),
        (["default_optimizer sgd lr=.5"], [(1, "sgd", {"lr": 0.5})]),
        (["default_optimizer sgd", "optimizer 07"], [(7, "sgd", {})]),
        (["default_optimizer loss_function=MAE"], [(1, "adam", {}, "mae")]),
        (["adam loss_function=My.Losses:Soft"], [(1, "adam", {}, "My.Losses:Soft")]),
        (["adamw betas=(0.8, 0.9)"], [(1, "adamw", {"beta1": 0.8, "beta2": 0.9})]),
        (["kalman epsilon=1D-2 ! as in n2p2"], [(1, "kalman", {"p_initial": 100.0})]),
        (["adam lr=1_0"], [(1, "adam", {"lr": 10.0})]),
        (["kalman decoupled=.TRUE."], [(1, "kalman", {"decoupled": True})]),
        (
            ["default_optimizer lr=0.5 lambda=0.9", "optimizer 1 kalman", "optimizer 2 sgd"],
            [(1, "kalman", {"lambda": 0.9}), (2, "sgd", {"lr": 0.5})],
        ),
        (
            ["default_optimizer kalman nu=0.9", "optimizer 1 nue=0.8"],
            [(1, "kalman", {"nu": 0.8})],
        ),
    ],
)
def test_accepted(lines, expected):
    assert parse_optimizers(lines) == [OptimizerLine(*fields) for fields in expected]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["optimizer 1 kalmann"], r"'optimizer 1 kalmann'.*choices are: adam, .*kalman"),
        (["kalman lamda=0.9"], r"no key 'lamda'.*choices are: .*lambda"),
        (["kalman lr=0.1"], "kalman has no key 'lr'"),
        (["kalman lambda=1.5"], r"'kalman lambda=1.5'.*above 0 and at most 1, not '1.5'"),
        (["kalman nu=0.9 nue=0.9"], "given twice, as nu and as nue"),
        (["kalman lambda=0.9 eta=0.1"], "Keep the keys of one form"),
        (["kalman form=standard nu=0.9"], "nu belongs to the fading form"),
        (["kalman qtau=1 qtau_per_epoch=1"], "not both"),
        (["kalman p_initial=10 p_max=1"], "p_max must be at least p_initial"),
        (["kalman loss_function=mae"], "must be mse"),
        (["default_optimizer kalman loss_function=mae"], "must be mse"),
        (["adam lr=-1"], "lr must be .* at least 0"),
        (["adam lr=nan"], "finite"),
        (["adam lr=1e999"], "finite"),
        (["adam lr=1__0"], "finite"),
        (["adam lr"], "key=value"),
        (["adam lr="], "key=value"),
        (["adam betas=0.9"], "two numbers"),
        (["adam amsgrad=maybe"], "true or false"),
        (["adam loss_function=l3"], "mse, mae, .* or module:name"),
        (["sgd nesterov=true"], "needs a momentum"),
        (["optimizer 0 adam"], "number from 1 up"),
        (["optimizer adam"], "number from 1 up"),
        (["optimizer1 adam"], "number from 1 up"),
        (["optimizer 1", "optimizer 01 sgd"], "'optimizer 01 sgd'.*already a line for optimizer 1"),
        (["default_optimizer", "default_optimizer"], "already a line for default_optimizer"),
        (["default_optimizer nu=1", "optimizer 1 sgd"], "No optimizer has the key 'nu'"),
        (["default_optimizer adam lr=-1", "optimizer 1 kalman"], "default_optimizer.*lr must"),
        (["adam", "optimizer 2 sgd"], "stands among other optimizer lines"),
        ([{"lr": 1}], "must be text"),
    ],
)
def test_refused(lines, message):
    with pytest.raises(InputError, match=message):
        parse_optimizers(lines)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "RMSprop", "SGD"])
def test_averaged_kinds_take_torchs_own_keys(name):
    arguments = set(inspect.signature(getattr(torch.optim, name)).parameters)
    keys = set(keys_of(name.lower()).names) - {"beta1", "beta2", "loss_function"}
    assert "lr" in keys
    assert keys <= arguments
    assert gathered_class(name.lower()) is None
    assert not uses_jacobian(name.lower())


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_runner_file_gives_only_its_optimizer_lines(tmp_path, newline):
    real = json.loads(shared("oracles/kalman.json").read_text())["optimizer_lines"]
    others = [*real["runner1"]["lines"], *real["n2p2"]["lines"], "opt 1", "optimizer_type 3"]
    comments = ["# optimizer 5 sgd", "! cutoff in \N{ANGSTROM SIGN}", ""]
    text = newline.join([*others, *comments, "\t" + real["runner2"][0]["line"], *others])
    path = tmp_path / "input.nn"
    path.write_bytes(text.encode("utf-8-sig") + b" # caf\xe9")
    assert parse_optimizers(read_optimizer_lines(path)) == [RUNNER]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"elements H O\n\noptimizer 1 kalman nue=2\n", r"input.nn, line 3 .*nu must be"),
        (b"optimizer 1\noptimizer 1\n", "line 2 .*already a line"),
        (b"optimizer=adam\n", "line 1 .*number from 1 up"),
        (b"epochs 10\n", "no line that starts with optimizer"),
        ("optimizer 1\n".encode("utf-16"), "not UTF-16"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "input.nn").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_optimizer_lines(tmp_path / "input.nn")


def test_a_missing_or_huge_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*input\.nn"):
        read_optimizer_lines(tmp_path / "input.nn")
    (tmp_path / "input.nn").write_bytes(bytes(MAX_FILE_BYTES + 1))
    with pytest.raises(InputError, match="larger than 16 MiB"):
        read_optimizer_lines(tmp_path / "input.nn")


def test_an_option_reaches_the_optimizers_that_have_the_key():
    assert with_option(THREE_LINES, "LR", 0.5) == [
        "optimizer 1 kalman nu=0.9987 p_initial=1.0 lambda=0.98",
        "optimizer 2 adam lr=0.5 loss_function=mae",
    ]
    assert with_option(["kalman nu=0.5"], "nue", "9d-1") == ["optimizer 1 kalman nu=0.9"]
    assert with_option(["optimizer 1", "optimizer 2"], "betas", [0.5, 0.75], index=2) == [
        "optimizer 1 adam",
        "optimizer 2 adam beta1=0.5 beta2=0.75",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("lr", 0.1, 3), "no optimizer 3 .*choices are: 1, 2"),
        (("lr", 0.1, 1), "kalman has no key 'lr'"),
        (("speed", 1), "no key 'speed'"),
        (("lambda", 2), "at most 1"),
        (("lr", 10**400), "finite"),
        (("eta", 0.1), "one form"),
    ],
)
def test_a_bad_option_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        with_option(THREE_LINES, *arguments)


@given(st.randoms(use_true_random=True))
def test_spacing_and_case_do_not_matter(random):
    def respelled(letter):
        before, after = random.choices(["", " ", "\t", "  \t "], k=2)
        spaced = {" ": f"{before} {after}", "=": f"{before}={after}"}
        return spaced.get(letter, random.choice([letter, letter.upper()]))

    lines = ["".join(map(respelled, f" {line} ")) for line in THREE_LINES]
    assert parse_optimizers(lines) == THREE_PARSED


@given(st.floats(min_value=0, allow_infinity=False), st.sampled_from("dDeE"))
def test_fortran_numbers_are_exact(number, letter):
    text = f"{number:.17e}".replace("e", letter)
    assert parse_optimizers([f"sgd lr={text}"])[0].options == {"lr": number}


KINDS = kind_names()
KEYS = sorted({key for kind in KINDS for key in keys_of(kind).names})
VALUES = st.one_of(
    st.sampled_from(["0.5", "1", "1d-3"]),
    st.sampled_from(["true", "mae", "a:b", "standard", "0.9,0.99", "5e-324", "9" * 5000, ""]),
    st.floats(),
    st.text(max_size=4),
)


@st.composite
def plausible_lines(draw):
    kind = draw(st.sampled_from(KINDS))
    keys = st.sampled_from(draw(st.sampled_from([keys_of(kind).names, KEYS])))
    start = draw(st.sampled_from(["optimizer 1", "optimizer 2", "default_optimizer", ""]))
    pairs = [f"{key}={value}" for key, value in draw(st.lists(st.tuples(keys, VALUES), max_size=3))]
    return " ".join([start, draw(st.sampled_from([kind, ""])), *pairs])


def outcome(function, *arguments):
    """The function's result, or None after a refusal in one full line."""
    try:
        return function(*arguments)
    except InputError as error:
        assert "\n" not in str(error)
        assert str(error).endswith(".")
        return None


@settings(max_examples=250)
@given(st.lists(plausible_lines() | st.text() | st.text().map("optimizer {}".format), max_size=3))
def test_any_text_is_refused_or_gives_lines_that_read_back(lines):
    if (parsed := outcome(parse_optimizers, lines)) is not None:
        assert parsed
        assert parse_optimizers([str(line) for line in parsed]) == parsed


@given(st.lists(plausible_lines().map(str.encode) | st.binary(), max_size=4))
def test_any_file_is_refused_or_gives_lines_that_parse(scratch, lines):
    path = scratch() / "input.nn"
    path.write_bytes(b"\n".join(lines))
    if (found := outcome(read_optimizer_lines, path)) is not None:
        assert parse_optimizers(found)


@settings(max_examples=200)
@given(st.sampled_from(KEYS), VALUES | st.none() | st.integers() | st.lists(st.floats()))
def test_any_option_is_refused_or_gives_lines_that_parse(key, value):
    lines = [f"optimizer {index} {kind}" for index, kind in enumerate(KINDS, start=1)]
    if (changed := outcome(with_option, lines, key, value)) is not None:
        assert changed != lines
        assert [str(line) for line in parse_optimizers(changed)] == changed
