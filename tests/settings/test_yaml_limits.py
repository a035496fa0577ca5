"""Settings past the limits are refused before they are built."""

import pytest

from hpctrain import InputError
from hpctrain.settings import yaml_file

MERGES = "m0: &m0 {a: 1}\n" + "".join(
    f"m{n + 1}: &m{n + 1} {{<<: [{', '.join([f'*m{n}'] * 9)}]}}\n" for n in range(14)
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("item", ["1,", "- 1\n", "a: 1\n", "["])
def test_too_many_values_are_counted_without_parsing(item, encoding):
    text = "\ufeff@ is not YAML, as parsing would say at once\n" + item * 1_000_001
    with pytest.raises(InputError, match=r"big\.yaml has over 1,000,000 values"):
        yaml_file.parse(text.encode(encoding), "big.yaml")


@pytest.mark.parametrize("text", [MERGES, "&a [*a]", "[" * 33 + "1" + "]" * 33])
def test_merges_circles_and_depth_are_refused(text):
    with pytest.raises(InputError, match="over 1,000,000 values or 32 levels"):
        yaml_file.parse(text, "odd.yaml")


def test_what_is_within_the_limits_is_read():
    assert repr(yaml_file.parse("[" * 32 + "1" + "]" * 32, "")) == "[" * 32 + "1" + "]" * 32
    assert yaml_file.parse("a: &a {b: 1}\nc: {<<: *a}", "") == {"a": {"b": 1}, "c": {"b": 1}}
