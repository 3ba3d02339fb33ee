import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import explorer.api.model  # noqa: F401 (binds the real EngineCore, before any test replaces it)
from explorer.core.model import ModelSpec
from explorer.model import memory
from explorer.model.kernels import streaming
from explorer.model.loading import hub
from explorer.model.prepared import cpu_kernel
from tests.support import tiny
from tests.support.drivers import create_engine, get_shared_engine

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that outnumber the cores wait on each other
    threads = max(1, (os.cpu_count() or 1) // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


@pytest.fixture(scope="session", autouse=True)
def _download_models():
    """Fetched before any test, so that none depends on the network."""
    if os.environ.get("HF_HUB_OFFLINE"):  # tests on random weights need only one cached tokenizer
        return
    for name in tiny.REAL_MODELS:
        source = hub.resolve_source(ModelSpec(name), lambda _: None, "")
        source.fetch_weights(hub.MODEL_WEIGHTS, lambda _: None)
    hub.resolve_source(ModelSpec(tiny.REASONING), lambda _: None, "", tokenizer_only=True)


@pytest.fixture(scope="session", autouse=True)
def _compile_kernels():
    """Otherwise a test's model would gain them at an arbitrary moment."""
    if streaming.is_supported():
        streaming.KERNEL.compile_function()
        cpu_kernel.KERNEL.compile_function()


@pytest.fixture(autouse=True)
def _isolate_user_directories(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    for kind in ("DATA", "CONFIG", "CACHE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / kind.lower()))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.build_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def get_engine():
    """Return a function from a model's name to an engine, which a module's tests share."""
    return functools.cache(lambda name: get_shared_engine(create_engine(name).spec))


@pytest.fixture(autouse=True)
def _share_engines_with_commands(monkeypatch):
    monkeypatch.setattr("explorer.engine.core.EngineCore", get_shared_engine)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would traverse all of torch and transformers


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="module", autouse=True)
def _release_memory():
    yield
    gc.collect()
    memory.release_freed_memory()
