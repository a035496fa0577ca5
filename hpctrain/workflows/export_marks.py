"""Recognises the files that `export` wrote, without loading or unpickling them."""

import mmap
import re
import zipfile
from pathlib import Path

MARK = "hpctrain"  # the name of an extra file in an archive, and ONNX's producer

# An ONNX file begins with its version and its producer's name.
_ONNX_START = re.compile(rb"\x08.\x12.(%b|pytorch)" % MARK.encode(), re.DOTALL)
# An export without the mark is known by the class of its outermost module, if that is ours.
_TORCHSCRIPT_START = b"\x80\x02c__torch__.hpctrain."
_OUTERMOST_IN_PT2 = re.compile(rb'"nn_module_stack": ?"[^,"]*,,hpctrain\.')
_OUTERMOST_IN_ONNX = b"['hpctrain."


def is_export(path: Path) -> bool:
    """Whether `export` wrote the file, in any of its formats."""
    with path.open("rb") as file:
        if start := _ONNX_START.match(file.read(16)):
            if start[1] == MARK.encode():
                return True
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return content.find(_OUTERMOST_IN_ONNX) >= 0
    try:
        with zipfile.ZipFile(path) as archive:
            return any(_is_mark(archive, name) for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError):  # also if it is encrypted
        return False


def _is_mark(archive: zipfile.ZipFile, name: str) -> bool:
    inner = name.partition("/")[2]  # torch puts everything into one folder
    if inner == "data.pkl":
        with archive.open(name) as member:
            return member.read(len(_TORCHSCRIPT_START)) == _TORCHSCRIPT_START
    if inner == "models/model.json":
        with archive.open(name) as member:
            return bool(_OUTERMOST_IN_PT2.search(member.read(1 << 20)))
    return inner == f"extra/{MARK}" or name == f"extra_files/{MARK}"  # the latter in torch 2.6
