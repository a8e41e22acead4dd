import os

import pytest
from hypothesis import HealthCheck, settings

import allrail
from harness import cuda
from harness.capabilities import require_capability
from harness.lab import Lab, require_qemu
from harness.network import Network
from harness.worker import find_setting_variables

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests without a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run each file on one xdist worker, and all users of the lab on one, so that it boots once."""
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker("lab")
        is_lab_test = item.get_closest_marker("lab")
        item.add_marker(pytest.mark.xdist_group("lab" if is_lab_test else item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cuda.has_gpu():
        (pytest.fail if item.config.getoption("require_gpu") else pytest.skip)("needs a GPU")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in find_setting_variables():
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def namespaces():
    """The `Network` class. Also requested just to require root."""
    require_capability(os.geteuid() == 0, "root, to create network namespaces")
    return Network


@pytest.fixture
def network(namespaces):
    with namespaces() as network:
        yield network


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    require_qemu()
    lab = Lab(tmp_path_factory.mktemp("lab"))
    yield lab
    lab.close()


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


@pytest.fixture
def node():
    with allrail.Node("127.0.0.1:0") as node:
        yield node
