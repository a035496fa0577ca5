"""The table of built-in models that take their shapes from the data. Importing loads no torch."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hpctrain.models.base import BuiltinModel


class Builtin(NamedTuple):
    """What is known of a built-in model before its class is loaded.

    Attributes:
        load: Imports the class.
        settings: Those that its constructor takes as keywords, in place of `model_args`.
        defaults: Its values for settings that the user leaves unset.
    """

    load: Callable[[], type["BuiltinModel"]]
    settings: tuple[str, ...]
    defaults: Mapping[str, object]


def _mlp() -> type["BuiltinModel"]:
    from hpctrain.models.mlp import MLP

    return MLP


BUILTINS = {
    "mlp": Builtin(_mlp, ("hidden", "activation"), {"standardize": True, "dtype": "float32"}),
}
