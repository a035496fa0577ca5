"""`python -m hpctrain`."""

from hpctrain.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
