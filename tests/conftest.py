import os
import signal
import tempfile

import pytest
from hypothesis import settings

from hpctrain.cluster import signals
from tests.browser import browser  # noqa: F401
from tests.quick import LeaveOutSlowTests
from tests.slurm import slurm  # noqa: F401
from tests.support import LOCAL_MPI
from tests.sweeping import command, project  # noqa: F401

os.environ.update(LOCAL_MPI)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=80)
settings.register_profile("few", settings.get_profile("seeded"), max_examples=15)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=LeaveOutSlowTests.__doc__)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # workers inherit the folder
        _keep_out_of_the_users_home(config)
    if config.getoption("quick"):
        config.pluginmanager.register(LeaveOutSlowTests())
        settings.load_profile("few")


def _keep_out_of_the_users_home(config):
    """Give the run one folder for user files. Caches stay, since they hold Horovod's wheel."""
    home = tempfile.TemporaryDirectory(prefix="hpctrain-home-")
    config.add_cleanup(home.cleanup)
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"):
        os.environ[name] = home.name


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """Makes a new folder on each call, for tests that run many examples."""
    return lambda: tmp_path_factory.mktemp("example")


@pytest.fixture(autouse=True)
def _signals_as_they_were():
    """Commands that tests call in this process take over its signals."""
    with signals.listening():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        yield
    signals.received.clear()
