"""Downloads from a mock hub: which files are fetched, caches shared with other programs, errors."""

import errno
import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, errors, file_download, hf_hub_download, snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from explorer.core.events import ignore_event
from explorer.core.model import ModelSpec
from explorer.errors import DownloadRequiredError
from explorer.model.loading import hub
from tests.integration.test_adapters import train_adapter
from tests.support.drivers import NAMES, TEXT
from tests.support.mock_hub import Failure, serve_mock_hub
from tests.support.model_loading import assert_same_logits, compute_logits, edit_json, get_load_error, load_model
from tests.support.terminal import EXPLORER

MODEL, ADAPTER = "mock/model", "mock/adapter"
PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A mock hub and an empty cache, for this process and its children."""
    with serve_mock_hub() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        yield server


@pytest.fixture
def delays(monkeypatch):
    """The arguments of `time.sleep`, which returns at once."""
    recorded = []
    monkeypatch.setattr(time, "sleep", recorded.append)
    return recorded


@pytest.fixture
def directory(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


@pytest.fixture
def trained_adapter(server, tiny_model, tmp_path):
    """Publishes a base, and saves an adapter for it in `tmp_path / "adapter"`."""
    server.publish(MODEL, tiny_model)
    model = train_adapter(tiny_model, tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=MODEL)
    return model


def cache_files(name, *files):
    """Download files one at a time, as peft and transformers do."""
    for file in files:
        with suppress(errors.RemoteEntryNotFoundError):
            hf_hub_download(name, file)


def find_source(name):
    return hub.resolve_source(ModelSpec(name), ignore_event, "")


def test_a_first_download_accepts_a_huge_etag_timeout(server, tiny_model):
    commit = server.publish(MODEL, tiny_model)
    process = subprocess.run(
        [*EXPLORER, "report", "--model", MODEL, "--text", TEXT, "--options", *NAMES, "--json"],
        env=os.environ | {"HF_HUB_ETAG_TIMEOUT": "1500000000"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    reference = AutoModelForCausalLM.from_pretrained(tiny_model)
    first, second = compute_logits(reference, report["token_ids"])[report["option_token_ids"]]
    assert report["gap"] == pytest.approx(float(first - second), abs=1e-4)
    assert report["revision"] == commit


@pytest.mark.parametrize("layout", ["renamed", "nested", "explicit", "pickle", "stale index"])
def test_only_the_weights_that_transformers_reads_are_downloaded(layout, server, directory):
    weights, index = directory / "model.safetensors", directory / "model.safetensors.index.json"
    expected = {"model.safetensors"}
    torch.save(load_file(weights), directory / "pytorch_model.bin")
    shutil.copy(weights, directory / "consolidated.safetensors")
    if layout in ("renamed", "nested"):
        model = AutoModelForCausalLM.from_pretrained(directory)
        weights.unlink()
        model.save_pretrained(directory, max_shard_size="7MB")
        (directory / "shards").mkdir()
        expected = set()
        for number, shard in enumerate(directory.glob("model-*.safetensors")):
            name = f"{'shards/' * (layout == 'nested')}part[{number}].safetensors"
            index.write_text(index.read_text().replace(shard.name, name))
            shard.rename(directory / name)
            expected.add(name)
        assert len(expected) > 1
    elif layout == "explicit":
        weights.write_bytes(b"not read")
        edit_json(directory / "config.json", transformers_weights="consolidated.safetensors")
        expected = {"consolidated.safetensors"}
    elif layout == "pickle":
        weights.unlink()
        expected = {"pytorch_model.bin"}
    else:
        index.write_text('{"metadata": {}, "weight_map": {"a": "deleted.safetensors"}}')
    reference = AutoModelForCausalLM.from_pretrained(directory)
    server.publish(MODEL, directory)
    assert_same_logits(load_model(MODEL), reference)
    requested = server.list_requested_files()
    assert {name for name in requested if name.endswith((".safetensors", ".bin"))} == expected
    assert_same_logits(load_model(directory), reference)
    server.requests.clear()
    assert find_source(MODEL).fetch_weights(hub.MODEL_WEIGHTS, ignore_event) and not server.requests


@pytest.mark.parametrize("is_partly_cached", [False, True])
def test_named_templates_are_downloaded(is_partly_cached, server, directory):
    templates = {"default": "chat", "tool_use": "tools"}
    AutoTokenizer.from_pretrained(directory, chat_template=templates).save_pretrained(directory)
    (directory / "checkpoint-1").mkdir()
    shutil.copy(directory / "config.json", directory / "checkpoint-1")
    server.publish(MODEL, directory)
    if is_partly_cached:
        snapshot_download(MODEL, ignore_patterns="*/*")
    assert load_model(MODEL).tokenizer.chat_template == templates
    assert "checkpoint-1/config.json" not in server.list_requested_files()


def test_an_adapter_fetches_its_base_and_then_needs_no_network(server, trained_adapter, directory, tmp_path):
    shutil.copy(directory / "config.json", tmp_path / "adapter")
    server.publish(ADAPTER, tmp_path / "adapter")
    first = load_model(ADAPTER)
    assert_same_logits(first, trained_adapter)
    server.requests.clear()
    assert load_model(ADAPTER, revision=first.info.revision).info == first.info
    assert not server.requests
    server.publish(MODEL, directory)
    snapshot_download(MODEL)
    assert not load_model(ADAPTER).info.has_same_weights(first.info)


@pytest.mark.parametrize("contents", ["template", "tokenizer", "base"])
def test_an_adapter_that_peft_cached_loads_as_from_a_clean_cache(
    contents, server, trained_adapter, tiny_model, tmp_path
):
    if contents == "tokenizer":
        AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path / "adapter")
    elif contents == "base":
        shutil.copytree(tiny_model, tmp_path / "adapter", dirs_exist_ok=True)
        edit_json(tmp_path / "adapter/config.json", rms_norm_eps=0.1)
    (tmp_path / "adapter/chat_template.jinja").write_text("the adapter's")
    server.publish(ADAPTER, tmp_path / "adapter")
    expected = load_model(ADAPTER)
    shutil.rmtree(constants.HF_HUB_CACHE)
    cache_files(ADAPTER, *PEFT_FILES)
    loaded = load_model(ADAPTER)
    assert (loaded.tokenizer.chat_template, loaded.info) == ("the adapter's", expected.info)
    assert_same_logits(loaded, expected.structure.model)


def test_a_partly_cached_adapter_is_refused_while_its_files_are_unknown(
    server, trained_adapter, tmp_path, delays, monkeypatch
):
    server.publish(ADAPTER, tmp_path / "adapter")
    find_source(MODEL).fetch_weights(hub.MODEL_WEIGHTS, ignore_event)
    cache_files(ADAPTER, *PEFT_FILES)
    with pytest.raises(DownloadRequiredError):
        load_model(ADAPTER, may_download=False)
    server.failures.append(Failure("/", 503))
    assert "503 Service Unavailable" in get_load_error(ADAPTER)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in get_load_error(ADAPTER)
    assert_same_logits(load_model(ADAPTER, tokenizer=MODEL), trained_adapter)


def test_a_model_that_transformers_cached_needs_no_network(server, tiny_model):
    commit = server.publish(MODEL, tiny_model)
    absent = ("adapter_config.json", "special_tokens_map.json", "added_tokens.json")
    cache_files(MODEL, *server.commits[commit], *absent)
    server.requests.clear()
    assert load_model(MODEL).info.revision == commit and not server.requests
    shutil.rmtree(next(Path(constants.HF_HUB_CACHE).glob("*/.no_exist")))
    server.failures.append(Failure("/", 403))
    assert load_model(MODEL).info.revision == commit


@pytest.mark.parametrize("missing", ["chat_template.jinja", "generation_config.json"])
def test_a_partly_cached_model_is_completed_at_its_commit(missing, server, directory):
    commit = server.publish(MODEL, directory)
    cache_files(MODEL, *server.commits[commit].keys() - {missing})
    server.publish(MODEL, directory)
    server.requests.clear()
    source = find_source(MODEL)
    assert source.commit == commit and source.has_file(missing)
    assert "model.safetensors" not in server.list_requested_files()


@pytest.mark.parametrize("fragment", ["/revision/", "/tree/", "model.safetensors"])
@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (403, {"X-Error-Message": "Token lacks scope"}, "403 Forbidden for mock/model (Token lac"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated. Accept its terms"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "HF_TOKEN"),
        (429, {"Retry-After": "3"}, "429 Too Many Requests for mock/model. Try again in 3 s."),
        (503, {}, "503 Service Unavailable for mock/model. Try again later."),
    ],
)
def test_an_http_error_is_named(fragment, status, headers, expected, server, tiny_model, delays):
    server.publish(MODEL, tiny_model)
    server.failures.append(Failure(fragment, status, headers=headers))
    assert expected in get_load_error(MODEL)
    assert bool(delays) == (status in (429, 503)) and len(delays) <= 6


@pytest.mark.parametrize("fragment", ["/revision/", "/tree/", "config.json"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_transient_error_is_retried(fragment, status, server, tiny_model, delays):
    commit = server.publish(MODEL, tiny_model)
    server.failures.append(Failure(fragment, status, 2, {"Retry-After": "7"}))
    assert find_source(MODEL).commit == commit
    assert not server.failures[0].count and all(delay >= 7 for delay in delays)


def test_a_long_rate_limit_is_reported_without_waiting(server, tiny_model, delays):
    server.publish(MODEL, tiny_model)
    server.failures.append(Failure("/api/", 429, headers={"RateLimit": '"api";r=0;t=240'}))
    assert "Try again in 240 s." in get_load_error(MODEL) and not delays


def test_an_unknown_name_or_revision_is_named(server, tiny_model):
    server.publish(MODEL, tiny_model)
    assert "No model 'mock/other' was found" in get_load_error("mock/other")
    assert "has no revision 'v2'" in get_load_error(MODEL, revision="v2")


def test_an_interrupted_download_is_reported_and_resumed(server, tiny_model, delays):
    commit = server.publish(MODEL, tiny_model)
    server.failures.append(Failure("model.safetensors", 200))
    assert get_load_error(MODEL).startswith("Downloading mock/model failed: ")
    server.failures.clear()
    assert load_model(MODEL).info.revision == commit


def test_a_full_disk_names_the_cache_directory(server, tiny_model, monkeypatch):
    def raise_quota_error(*_, **__):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    server.publish(MODEL, tiny_model)
    monkeypatch.setattr(file_download, "http_get", raise_quota_error)
    assert f"written to {constants.HF_HUB_CACHE}: Disk quota exceeded" in get_load_error(MODEL)
