"""What all ranks must do before rank 0 can save a job."""

from collections.abc import Iterator
from contextlib import contextmanager

from hpctrain.train.job import Job


@contextmanager
def ready_to_save(job: Job, writes: bool) -> Iterator[None]:
    """Inside, rank 0's model and `job.state_dict()` stand for all ranks. Collective.

    Training then goes on as if there had been no save. `writes` is false without a run folder.
    """
    job.stepper.exchange.settle()
    job.replicas.require_same()
    if not writes:
        yield
        return
    with job.replicas.buffers.pooled():
        job.probe.note(job.progress.reached)
        job.replicas.buffers.gather()
        job.stepper.gather_state()
        yield
