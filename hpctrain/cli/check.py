"""Try the launcher, the backend, the data and the fastest flags. Start it as you would fit."""

import argparse
from functools import partial

from hpctrain.cli.flags import add_settings, given_settings, process_start
from hpctrain.cli.local_ranks import on_ranks
from hpctrain.distributed.startup import join
from hpctrain.settings.run_spec import RunSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int | None:
    spec = RunSpec.of(
        join().run_on_root(lambda: given_settings(arguments)), started=process_start()
    )
    return on_ranks(spec.settings.ranks, partial(_check, spec))


def _check(spec: RunSpec) -> int:
    from hpctrain.workflows.checkup import check

    group, failed = join(), False
    for verdict, subject, words in check(spec, group):
        failed |= verdict == "FAIL"
        if group.rank == 0:
            print(f"{verdict:5}{subject}: {words}", flush=True)
    return 2 if failed else 0
