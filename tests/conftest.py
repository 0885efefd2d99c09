import os

import pytest
import torch

from freewheel.network import LOOPBACK, reserved_port

from support.models import save_model
from support.workers import open_harness

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)  # for models this small, more only get in each other's way


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """$FREEWHEEL_TEST_CACHE names one to use again, which spares the long suites their warm starts."""
    os.environ["FREEWHEEL_CACHE"] = os.environ.get("FREEWHEEL_TEST_CACHE") or str(
        tmp_path_factory.mktemp("cache")
    )


@pytest.fixture(scope="module")
def module_harness(private_cache):
    """It ends with the module, since other tests check that no process is left."""
    with open_harness() as harness:
        yield harness


@pytest.fixture
def harness(module_harness):
    """Real workers for one test. All are forked from one import of torch."""
    before = set(module_harness.runtime.workers)
    yield module_harness
    module_harness.stop(*set(module_harness.runtime.workers) - before)


@pytest.fixture
def port():
    """One on loopback that refuses connections until the test listens on it."""
    with reserved_port(LOOPBACK) as port:
        yield port


@pytest.fixture(scope="session")
def model_folders(tmp_path_factory):
    """Two small random models with grouped heads: a Qwen3 with tied embeddings, and a Llama without."""
    return {
        "qwen3": save_model(tmp_path_factory.mktemp("qwen3"), "qwen3", tie_word_embeddings=True),
        "llama": save_model(tmp_path_factory.mktemp("llama"), "llama", tie_word_embeddings=False),
    }


@pytest.fixture(params=["qwen3", "llama"])
def each_model(request, model_folders):
    return model_folders[request.param]


@pytest.fixture(scope="session")
def model(model_folders):
    return model_folders["qwen3"]
