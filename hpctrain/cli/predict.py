"""Write a run's predictions: one row for each input row, in order and in original units."""

import argparse
from functools import partial
from pathlib import Path

from hpctrain.cli.flags import add_settings, given_settings
from hpctrain.cli.local_ranks import on_ranks
from hpctrain.distributed.startup import join
from hpctrain.settings.checking import make_settings, overlaid
from hpctrain.settings.field_names import with_other_inputs

# How the run was launched says nothing about this job, so these start from their defaults.
_OF_THE_MACHINE = ("ranks", "parallel_processes", "threads", "device", "workers", "stall_timeout")
_OF_THE_RUN = (
    "model", "model_args", "inputs", "row_axis", "trajectory_axis", "constants", "pad", "lengths",
    "decode", "memory_budget", "batch_size", "precision", "series", "rollout", "stride",
    "concatenate", "period", "dilation", "members", "seed", "constraint", "shard_model",
)  # fmt: skip
# The choices of training that do not carry over to a prediction.
_OF_TRAINING = (
    "out", "per_rank", "rollout", "valid_rollout", "stride", "slices", "period", "valid_period",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--run",
        required=True,
        nargs="+",
        metavar="DIR",
        help="The run folder, whose settings are the defaults, or several for an ensemble.",
    )
    add("--data", required=True, nargs="+", metavar="PATH", help="Files, folders or patterns.")
    add(
        "--out",
        required=True,
        dest="file",
        type=Path,
        metavar="FILE",
        help="HDF5, or netCDF if it ends in .nc, or Zarr if it ends in .zarr.",
    )
    add("--ids", metavar="FIELD", help="A field to copy along, or none. [ids, if the data has it]")
    add_settings(parser, (*_OF_THE_MACHINE, *_OF_THE_RUN))


def run(arguments: argparse.Namespace) -> int | None:
    given = given_settings(arguments)
    ranks = make_settings({"ranks": given.get("ranks")}).ranks
    return on_ranks(ranks, partial(_predict, arguments, given))


def _predict(arguments: argparse.Namespace, given: dict[str, object]) -> None:
    from hpctrain.builders.runtime import running
    from hpctrain.runs import model_file
    from hpctrain.workflows.loading import load_runs, paths_of, will_shard
    from hpctrain.workflows.output_file import require_target
    from hpctrain.workflows.prediction_file import predict_to_file

    group, paths = join(), paths_of(arguments.run)
    for path in paths:
        group.run_on_root(partial(require_target, arguments.file, path, arguments.data))
    saved = {
        path: model_file.read_on_root(group, path, partial(will_shard, given, group))
        for path in paths
    }
    given = dict.fromkeys((*_OF_THE_MACHINE, *_OF_TRAINING)) | given
    trained = saved[paths[0]]["settings"]
    settings = make_settings(overlaid(trained, with_other_inputs(trained, given)))
    with running(settings, group) as runtime:
        load = partial(load_runs, paths, given, saved.pop, runtime)
        is_collective = any(will_shard(given, group, one["settings"]) for one in saved.values())
        predictors = load() if is_collective else group.run_on_all(load)
        rows = predict_to_file(predictors, runtime, arguments.data, arguments.file, arguments.ids)
    if group.rank == 0:
        print(f"Wrote {rows:,} rows to {arguments.file}")
