"""Makes `python -m hpctrain` run the command line."""

from hpctrain.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
