"""A value that an optimizer line takes is also taken by a setting, and the other way round."""

import pytest

from hpctrain import InputError
from hpctrain.optim.spec_parser import parse_optimizers
from hpctrain.settings.checking import make_settings, overlaid


def option(key, text):
    return parse_optimizers([f"adam {key}={text}"])[0].options[key]


@pytest.mark.parametrize(
    ("meaning", "texts"),
    [(True, ".true. .T. True yes y on 1"), (False, ".FALSE. .f. false no n off 0")],
)
def test_booleans(meaning, texts):
    for text in texts.split():
        assert option("amsgrad", text) is meaning
        for name in ("shuffle", "standardize", "shard_optimizer"):
            assert getattr(make_settings({name: text}), name) is meaning


def test_numbers():
    for text, meaning in {"1d-3": 0.001, "2.5E1": 25, ".5": 0.5, "+3": 3, "1_000": 1000}.items():
        assert option("lr", text) == make_settings({"lr": text}).lr == meaning


def test_a_bad_boolean_gets_the_same_words():
    with pytest.raises(InputError, match=r"amsgrad must be true or false, not 'maybe'\.$"):
        option("amsgrad", "maybe")
    with pytest.raises(InputError, match=r"^shuffle must be true or false, not 'maybe'\.$"):
        make_settings({"shuffle": "maybe"})
    with pytest.raises(InputError, match=r"^shard_optimizer must be auto, true or false, not 'x'"):
        make_settings({"shard_optimizer": "x"})


def test_switching_a_setting_off_keeps_its_alternative():
    changed = overlaid({"allow_duplicates": True}, {"drop_last": ".false."})
    assert make_settings(changed).allow_duplicates
