"""Templates, vocabularies and config options, as transformers reads them from a directory."""

import base64
import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mistral import tokenizer as mistral_integration

from tests.integration.test_adapters import train_adapter
from tests.support import tiny
from tests.support.drivers import NAMES, TEXT, run_json_command
from tests.support.model_loading import assert_same_logits, edit_json, load_model

TEMPLATES = {"default": "chat {{ messages }}", "tool_use": "tools {{ tools }}"}


@pytest.fixture
def directory(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def save_templates(directory, layout):
    (directory / "chat_template.jinja").unlink(missing_ok=True)
    if layout == "files":
        (directory / "chat_template.jinja").write_text(TEMPLATES["default"])
        (directory / "additional_chat_templates").mkdir()
        (directory / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATES["tool_use"])
        return
    path = directory / layout
    if not path.exists():
        path.write_text("{}")
    entries = [{"name": name, "template": template} for name, template in TEMPLATES.items()]
    edit_json(path, chat_template=entries)


@pytest.mark.parametrize("layout", ["files", "tokenizer_config.json"])
def test_named_templates_load_from_a_model_or_an_adapter(layout, directory, tiny_model, tmp_path):
    save_templates(directory, layout)
    assert AutoTokenizer.from_pretrained(directory).chat_template == TEMPLATES
    assert load_model(directory).tokenizer.chat_template == TEMPLATES
    train_adapter(tiny_model, tmp_path / "adapter")
    revision = load_model(tmp_path / "adapter").info.revision
    save_templates(tmp_path / "adapter", layout)
    loaded = load_model(tmp_path / "adapter")
    assert loaded.tokenizer.chat_template == TEMPLATES and loaded.info.revision != revision


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_if_the_tokenizer_has_none(file, directory):
    (directory / "chat_template.jinja").unlink()
    (directory / file).write_text(json.dumps({"chat_template": TEMPLATES["default"]}))
    assert load_model(directory).tokenizer.chat_template == TEMPLATES["default"]


@pytest.mark.parametrize("layout", ["converted", "tekken only", "explicit class"])
def test_tekken_loads_when_mistral_common_is_installed(layout, tmp_path, monkeypatch):
    tiny.build_model(tmp_path, "mistral")
    control_tokens = ["<unk>", "<s>", "</s>"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 259, "version": "v7"},
        "vocab": [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(control_tokens)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    expected = AutoTokenizer.from_pretrained(tiny.SMALL).encode(TEXT)
    if layout == "explicit class":
        edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="MistralCommonBackend")
    elif layout == "tekken only":
        for path in tmp_path.glob("tokenizer*"):
            path.unlink()
    if layout != "converted":
        expected = [1, *(byte + len(control_tokens) for byte in TEXT.encode())]
    monkeypatch.setattr(mistral_integration, "is_mistral_common_available", lambda: True)
    assert mistral_integration.resolve_mistral_format(tmp_path)[0]
    tokenizer = load_model(tmp_path).tokenizer
    assert tokenizer.encode(TEXT) == expected and tokenizer.eos_token_id == 2
    assert tokenizer.chat_template == (tmp_path / "chat_template.jinja").read_text()


@pytest.mark.parametrize(
    "option",
    [
        {"return_dict": False},
        {"torchscript": True},
        {"output_attentions": True, "output_hidden_states": True},
        {"attn_implementation": "flash_attention_2"},
    ],
    ids=lambda option: "+".join(option),
)
def test_runtime_options_in_the_config_change_no_figure(option, directory, tiny_model, capsys):
    edit_json(directory / "config.json", **option)
    reports = [
        run_json_command(capsys, "report", "--model", name, "--text", TEXT, "--options", *NAMES)
        for name in (directory, tiny_model)
    ]
    assert reports[0]["gap"] == reports[1]["gap"]


def test_return_dict_is_reset_in_a_nested_config(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    text = sizes | {"vocab_size": 49152, "head_dim": 8}
    vision = sizes | {"num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    reference = AutoModelForCausalLM.from_config(config)
    reference.save_pretrained(tmp_path)
    text_config = config.text_config.to_dict() | {"return_dict": False}
    edit_json(tmp_path / "config.json", text_config=text_config)
    assert_same_logits(load_model(tmp_path, tokenizer=tiny.SMALL), reference)
