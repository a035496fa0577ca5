import os

import pytest
from hypothesis import settings

from tests.slurm import slurm  # noqa: F401
from tests.support import LOCAL_MPI

os.environ.update(LOCAL_MPI)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=80)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """Makes a new folder on each call, for tests that run many examples."""
    return lambda: tmp_path_factory.mktemp("example")
