"""Build Horovod against the installed torch and MPI, and test it."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source",
        type=Path,
        metavar="FILE",
        help="build from this copy of Horovod's source archive, without a network",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="build again, even if Horovod works or a wheel is cached",
    )


def run(args: argparse.Namespace) -> int | None:
    from hpctrain.horovod_install.build import BuildError, check_archive
    from hpctrain.horovod_install.check import RANKS, find_fault

    if args.source:
        check_archive(args.source)
    if args.force or find_fault():
        try:
            _install(args.source, rebuild=args.force)
        except BuildError as error:
            return _fail(str(error))
        if fault := find_fault():
            return _fail(
                f"Horovod is installed but does not work. {fault}\n"
                "Build it again with --force, or train without it with --backend mpi."
            )
    print(f"Horovod works: an all-reduce on {RANKS} ranks gave the right answer.")
    return None


def _install(archive: Path | None, rebuild: bool) -> None:
    from hpctrain.horovod_install.build import VERSION, Build
    from hpctrain.horovod_install.tools import find_toolchain

    build = Build(find_toolchain())
    wheel = None if rebuild else build.cached_wheel()
    if not wheel:
        print(f"Building Horovod {VERSION}, which takes minutes. Log: {build.log}", flush=True)
        wheel = build.make_wheel(archive)
    print(f"Installing {wheel}", flush=True)
    build.install(wheel)


def _fail(message: str) -> int:
    print(f"hpctrain: error: {message}", file=sys.stderr)
    return 1
