"""Write a run's model, with its scaling built in, as a file that runs without hpctrain."""

import argparse
from pathlib import Path

from hpctrain.cli.flags import add_settings, given_settings
from hpctrain.settings.checking import overlaid


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--run", required=True, metavar="DIR", help="The run folder.")
    add("--format", required=True, type=str.lower, choices=["torchscript", "onnx", "pt2"])
    add("--out", required=True, dest="file", type=Path, metavar="FILE", help="Where to write.")
    add(
        "--dtype",
        dest="exported_dtype",
        choices=["float32", "float64"],
        help="Of the file's weights, inputs and outputs. MOOSE needs float64. [the run's]",
    )
    add(
        "--data",
        nargs="+",
        metavar="PATH",
        help="Take the example rows from these HDF5 files. [made up from the scaling]",
    )
    add_settings(parser, ("model", "model_args", "inputs"))


def run(arguments: argparse.Namespace) -> None:
    from hpctrain.builders.models import restore_model
    from hpctrain.runs import model_file
    from hpctrain.settings.run_spec import RunSpec
    from hpctrain.workflows import exporting
    from hpctrain.workflows.output_file import require_target

    require_target(arguments.file, arguments.run, arguments.data)
    saved = model_file.read_model(arguments.run)
    spec = RunSpec.of(overlaid(saved["settings"], given_settings(arguments)))
    scaled = restore_model(saved, spec).eval()
    examples = exporting.example_rows(scaled, spec.settings, arguments.data)
    ports = exporting.export(
        scaled,
        examples,
        spec.settings.inputs,
        arguments.format,
        arguments.file,
        arguments.exported_dtype,
    )
    print(f"Wrote {arguments.file}, which matches the trained model.", *ports, sep="\n  ")
