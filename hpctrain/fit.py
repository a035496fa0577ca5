"""`python -m hpctrain.fit`, which is `hpctrain fit`."""

import sys

from hpctrain.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["fit", *sys.argv[1:]]))
