"""Picks the command and turns its outcome into an exit status."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from hpctrain.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    name, *words = sys.argv[1:] if argv is None else argv
    command = importlib.import_module(f"hpctrain.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(f"hpctrain {name}", description=command.__doc__)
    command.add_arguments(parser)
    try:
        return command.run(parser.parse_args(words)) or 0
    except InputError as error:
        print(f"hpctrain: error: {error}", file=sys.stderr)
        return 2
