"""Build Horovod against the installed torch and MPI, and test it."""

import argparse
from pathlib import Path

from hpctrain.base.errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--source", type=Path, metavar="FILE", help="Horovod's source archive, to build offline.")
    add("--force", action="store_true", help="Build again, even if it works or a wheel is cached.")


def run(args: argparse.Namespace) -> None:
    from hpctrain.horovod_install.build import check_archive, install
    from hpctrain.horovod_install.check import RANKS, find_fault

    if args.source:
        check_archive(args.source)
    if args.force or find_fault():
        install(args.source, rebuild=args.force)
        if fault := find_fault():
            raise RunError(
                f"Horovod is installed but does not work. {fault}\n"
                "Build it again with --force, or train without it with --backend mpi."
            )
    print(f"Horovod works: an all-reduce on {RANKS} ranks gave the right answer.")
