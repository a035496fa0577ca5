import compileall
import os
import signal
import tempfile

import pytest
from hypothesis import settings

from hpctrain.cluster import signals
from tests import simulation, support, workers
from tests.browser import browser  # noqa: F401
from tests.forks import ForkServers
from tests.quick import LeaveOutSlowTests
from tests.slurm import slurm  # noqa: F401
from tests.sweeping import command, project  # noqa: F401

os.environ.update(support.LOCAL_MPI)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=80)
settings.register_profile("few", settings.get_profile("seeded"), max_examples=15)
settings.register_profile("fewest", settings.get_profile("seeded"), max_examples=5)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=LeaveOutSlowTests.__doc__)
    parser.addoption("--device", choices=simulation.NAMES, help="Run on a simulated GPU.")
    parser.addoption("--half", action="store_true", help="Take only this --device's test files.")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    return workers.count(config.getoption("quick"))


def pytest_configure(config):
    config.pluginmanager.register(workers)
    if not hasattr(config, "workerinput"):  # once for all workers
        _keep_out_of_the_users_home(config)
        # With PYTHONDONTWRITEBYTECODE set, each rank would compile the package again.
        compileall.compile_dir(support.ROOT / "hpctrain", quiet=2)
    if config.getoption("quick"):
        config.pluginmanager.register(LeaveOutSlowTests())
        settings.load_profile("few")
    if config.getoption("device"):
        _simulate(config)


def _simulate(config):
    from tests.simulated_suite import OnSimulatedDevice

    if not simulation.FILE.exists():
        pytest.exit(f"{simulation.FILE} is missing", returncode=int(bool(os.environ.get("CI"))))
    config.pluginmanager.register(OnSimulatedDevice(config.option.device, config.option.half))
    settings.load_profile("fewest")


def _keep_out_of_the_users_home(config):
    """Give the run one folder for user files. Caches stay, since they hold Horovod's wheel."""
    home = tempfile.TemporaryDirectory(prefix="hpctrain-home-")
    config.add_cleanup(home.cleanup)
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"):
        os.environ[name] = home.name


@pytest.fixture(scope="session", autouse=True)
def _launches():
    """Gives this worker its fork servers, and a folder that no other worker's mpirun removes."""
    # Not pytest's folder: the path of a socket holds only about 100 characters.
    with tempfile.TemporaryDirectory(prefix="launches-", dir="/tmp") as folder:
        os.environ.update(OMPI_MCA_orte_tmpdir_base=folder)
        support.fork_servers = ForkServers(folder)
        yield
        support.fork_servers.close()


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
