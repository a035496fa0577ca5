"""Train. The same command again resumes."""

import argparse
import gc
from collections.abc import Callable
from functools import cache, partial

from hpctrain.base.errors import InputError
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
    if not spec.settings.train:
        raise InputError("Set train to HDF5 files, folders or patterns, as in --train data/.")
    if not spec.settings.out:
        raise InputError("Set out to a folder for the run, as in --out runs/first.")
    return on_ranks(spec.settings.ranks, partial(_fit, spec))


def _fit(spec: RunSpec) -> None:
    _load_fit()(spec, join())


@cache
def _load_fit() -> Callable[..., object]:
    """Import `fit` with the garbage collector off, since torch's objects live to the end."""
    gc.disable()
    try:
        from hpctrain.workflows.fitting import fit

        gc.freeze()
        return fit
    finally:
        gc.enable()
