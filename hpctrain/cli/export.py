"""Write a run's model, with its scaling built in, as files that run without hpctrain."""

import argparse
from pathlib import Path

from hpctrain.base.errors import InputError
from hpctrain.cli.flags import add_settings, given_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--run",
        required=True,
        nargs="+",
        metavar="DIR",
        help="The run folder, or several for their mean. n2p2 keeps them apart.",
    )
    add("--format", required=True, type=str.lower, choices=["torchscript", "onnx", "pt2", "n2p2"])
    add(
        "--out",
        required=True,
        dest="file",
        type=Path,
        metavar="PATH",
        help="The file to write, or for n2p2 the folder.",
    )
    add(
        "--dtype",
        dest="exported_dtype",
        choices=["float32", "float64"],
        help="Of the file's weights, inputs and outputs. MOOSE needs float64. [as trained]",
    )
    add(
        "--data",
        nargs="+",
        metavar="PATH",
        help="Take the example rows from these HDF5 files. [made up from the scaling]",
    )
    add_settings(parser, ("model", "model_args", "constraint", "inputs"))


def run(arguments: argparse.Namespace) -> None:
    from hpctrain.workflows import exporting
    from hpctrain.workflows.export_folders import export_folder
    from hpctrain.workflows.loading import as_one, load_runs
    from hpctrain.workflows.output_file import require_target

    is_folder = arguments.format == "n2p2"
    for run in arguments.run:
        require_target(arguments.file, run, arguments.data, is_folder)
    if is_folder and arguments.exported_dtype == "float32":
        raise InputError("n2p2 and LAMMPS compute in float64. Remove --dtype.")
    given = given_settings(arguments)
    predictors = load_runs(arguments.run, given)
    if is_folder:
        lines = export_folder(predictors, arguments.file, arguments.data)
        whose = f"the first of its {len(predictors)} members" if predictors[1:] else "it"
        said = f"Wrote {arguments.file}, which matches the trained model. To use {whose} in LAMMPS:"
        print(said, *lines, sep="\n  ")
        return
    spec, scaled = predictors[0]
    if spec.settings.concatenate:
        raise InputError(
            "A model of rows of different lengths cannot be exported, since a trace would fix "
            "their lengths. Use predict, load_model or hpctrain.ase.Calculator, or for hdnnp "
            "--format n2p2."
        )
    examples = exporting.example_rows(scaled, spec.settings, arguments.data)
    ports = exporting.export(
        as_one(predictors),
        examples,
        spec.settings.inputs,
        arguments.format,
        arguments.file,
        arguments.exported_dtype,
    )
    print(f"Wrote {arguments.file}, which matches the trained model.", *ports, sep="\n  ")
