import pytest

from harness.engines import find_free_addresses, save_checkpoint
from harness.models import download_model, save_tiny_llama, save_tiny_moe


@pytest.fixture
def checkpoint(tmp_path):
    return save_checkpoint(tmp_path)


@pytest.fixture
def addresses():
    return find_free_addresses()


@pytest.fixture(scope="session")
def pythia():
    return download_model("EleutherAI/pythia-70m")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    return save_tiny_moe(tmp_path_factory.mktemp("moe"))
