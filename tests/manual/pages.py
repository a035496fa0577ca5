"""Takes commands from the manual's pages, and runs them in a real shell."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from contextlib import redirect_stdout

import pytest

from tests import support
from tests.support import ROOT, finish, start

_BASH = shutil.which("bash")  # A test may empty PATH.

# The shell expands the words, hands them to the test, and waits until that has run them.
_HAND_OVER = r"""
hand_over() { printf '\0'; printf '%s\0' "$#" "$@"; read -r; }
hpctrain() { hand_over hpctrain "$@"; }
python() { hand_over python "$@"; }
"""


def blocks(page, language):
    """The code blocks whose language matches. `page` is a name in docs, or a whole path."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.M | re.S)


def changed(text, changes):
    for old, new in (changes or {}).items():
        assert old in text
        text = text.replace(old, new)
    return text


def commands(page, matching=None, changes=None):
    """The page's sh blocks, or the commands of the sh and console blocks that match a pattern."""
    script = ""
    for block in blocks(page, "sh|console" if matching else "sh"):
        if re.search(matching or "", block):
            typed = re.findall(r"^\$ ((?:.*\\\n)*.*\n)", block, re.M)
            script += "".join(typed) or block
    assert script
    return changed(re.sub(r"^srun (?=hpctrain)", "", script, flags=re.M), changes)


def words_of(page, matching, changes=None):
    """The words of a block's only command."""
    return shlex.split(commands(page, matching, changes).replace("\\\n", ""))


def shown(page, matching=""):
    """The lines of output in the one console block that matches."""
    (block,) = (block for block in blocks(page, "console") if re.search(matching, block))
    output = re.sub(r"^\$ (.*\\\n)*.*\n", "", block, flags=re.M)
    return [line for line in output.splitlines() if line != "..."]


def like_a_clone(folder):
    for name in ("docs", "slurm"):
        if not (folder / name).exists():
            (folder / name).symlink_to(ROOT / name)
    return folder


def run_page(page, folder, matching=None, changes=None):
    """What the page's commands print, each in a process of its own."""
    script = commands(page, matching, changes)
    env = {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    shell = start("bash", "-ec", script, cwd=like_a_clone(folder), env=env)
    return finish(shell, timeout=300).stdout


@pytest.fixture
def run_here(command, tmp_path, monkeypatch):
    """Like `run_page` in tmp_path, but `hpctrain` and `python -c` need not import torch again.

    Only `--ranks` has a time limit of its own, so a page with `mpirun` is for `run_page`.
    """
    monkeypatch.chdir(like_a_clone(tmp_path))

    def execute(program, *words):
        if program == "python":
            assert words[0] == "-c"
            return printed_by(words[1])
        if "--ranks" in words:
            return support.hpctrain(*words, ranks=int(words[words.index("--ranks") + 1])).stdout
        return command(*words)

    def run(page, matching=None, changes=None):
        script, printed = _HAND_OVER + commands(page, matching, changes), ""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([_BASH, "-ec", script], **pipes) as shell:
            while True:
                printed += _up_to_null(shell.stdout)
                if not (count := _up_to_null(shell.stdout)):
                    break
                printed += execute(*(_up_to_null(shell.stdout) for _ in range(int(count))))
                print(file=shell.stdin, flush=True)
        assert shell.returncode == 0, printed
        return printed

    return run


def printed_by(code):
    with redirect_stdout(io.StringIO()) as output:
        exec(code, {"__name__": "__main__"})
    return output.getvalue()


def _up_to_null(stream):
    return "".join(iter(lambda: stream.read(1).strip("\0"), ""))
