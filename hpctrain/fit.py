"""Makes `python -m hpctrain.fit` run `hpctrain fit`, for launchers that take a module."""

import sys

from hpctrain.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["fit", *sys.argv[1:]]))
