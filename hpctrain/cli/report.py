"""Write DIR/report.html, one file that opens offline. The run or sweep may still be going."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="The out of a run or a sweep.")


def run(arguments: argparse.Namespace) -> None:
    from hpctrain.report.run_page import write_run_page

    print(f"Wrote {write_run_page(arguments.folder)}")
