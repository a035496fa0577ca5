"""Sees when a thread waits in a collective that the user's code has called, and not hpctrain."""

import dis
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType

_LIBRARIES = (
    "horovod.",
    "torch.distributed.",
    "torch.nn.parallel.distributed",
    "torch.nn.modules._functions",  # where SyncBatchNorm reads what a GPU has gathered
)
_BETWEEN = ("torch.autograd.function", __name__)
_MODULE_CALLS = ("torch.nn.modules.module", "torch.nn.modules.container", "torch.autograd")
# mpi4py is compiled and leaves no frame, so its methods are known by their names.
_MPI_METHODS = {
    "allgather", "allgatherv", "allreduce", "alltoall", "alltoallv", "barrier", "bcast", "exscan",
    "gather", "gatherv", "reduce", "reduce_scatter", "scan", "scatter", "scatterv",
}  # fmt: skip


def foreign_collective(thread: int) -> str | None:
    """Return the collective that a thread is inside and who has called it, or None."""
    if (innermost := sys._current_frames().get(thread)) is None:
        return None
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    name = None
    while len(frames) > 1 and _module(frames[0]).startswith(_LIBRARIES + _BETWEEN):
        if (module := _module(frame := frames.pop(0))).startswith("torch.distributed.fsdp"):
            return None
        if module.startswith(_LIBRARIES) and frame.f_code.co_name != "wrapper":
            name = frame.f_code.co_qualname
    if _module(frames[0]).startswith("hpctrain.") or not (name := name or _mpi_method(innermost)):
        return None
    caller = next((one for one in frames if not _module(one).startswith(_MODULE_CALLS)), frames[0])
    return f"{name}, called at {Path(caller.f_code.co_filename).name}:{caller.f_lineno}"


def keep_horovod_visible() -> None:
    """Let other threads run while Horovod waits, which would hold the interpreter lock."""
    library = getattr(sys.modules.get("horovod.torch.mpi_ops"), "mpi_lib", None)
    if library is None or (wait := library.horovod_torch_wait_and_clear).__module__ == __name__:
        return

    def wait_in_python(handle: int) -> None:
        with suppress(ValueError):  # Horovod's own wait reports a bad handle.
            while not library.horovod_torch_poll(handle):
                time.sleep(0)
        wait(handle)

    library.horovod_torch_wait_and_clear = wait_in_python


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _mpi_method(frame: FrameType) -> str | None:
    """Return the name of the method that a frame is calling, if a communicator has it too."""
    steps = [one for one in dis.get_instructions(frame.f_code) if one.offset <= frame.f_lasti]
    if not ("mpi4py.MPI" in sys.modules and steps and "CALL" in steps[-1].opname):
        return None
    # The method's name is the last attribute whose expression starts where the call does.
    start = _start(steps[-1])
    names = [
        one.argval
        for one in steps
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD") and _start(one) == start
    ]
    return names[-1] if names and names[-1].lower() in _MPI_METHODS else None


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
