"""Write DIR/report.html, one file that opens offline. The run or sweep may still be going."""

import argparse
from pathlib import Path

from hpctrain.sweep.folder import SweepFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="The out of a run or a sweep.")


def run(arguments: argparse.Namespace) -> None:
    if sweep := SweepFolder(arguments.folder).read():
        from hpctrain.sweep.page import write_sweep_page

        page = write_sweep_page(sweep)
    else:
        from hpctrain.report.run_page import write_run_page

        page = write_run_page(arguments.folder)
    print(f"Wrote {page}")
