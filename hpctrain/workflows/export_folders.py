"""Exports that are a folder of another program's files, with one such folder for each member."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from hpctrain.base import atomic
from hpctrain.base.errors import InputError
from hpctrain.builders import subjects
from hpctrain.workflows.loading import Predictor
from hpctrain.workflows.output_file import naming, require_replaceable


def export_folder(predictors: Sequence[Predictor], out: Path, data: list[str] | None) -> list[str]:
    """Write and check `out`, and return the lines with which LAMMPS uses it or its first member."""
    kind = subjects.n2p2_export()
    exports = [kind(one.spec.settings, one.scaled) for one in predictors]
    names = [f"member-{n}" for n in range(1, len(exports) + 1)] if exports[1:] else ["."]

    def is_export(folder: Path) -> bool:
        return kind.is_export(folder) or all(
            re.fullmatch(r"member-\d+", path.name) and path.is_dir() and kind.is_export(path)
            for path in folder.iterdir()
        )

    require_replaceable(out, "an earlier export and nothing else", is_export, is_folder=True)
    with naming(out, InputError):
        target = out.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = atomic.new_draft_folder(target)
        try:
            for name, export in zip(names, exports, strict=True):
                (draft / name).mkdir(exist_ok=True)
                export.write(draft / name, data)
            require_replaceable(out, "an earlier export and nothing else", is_export, True)
            atomic.publish_folder(draft, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return exports[0].usage(target / names[0])
