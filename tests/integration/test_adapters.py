"""Fine-tunes, against peft's own forward pass in float32."""

import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from explorer.errors import DownloadRequiredError
from explorer.model.kernels.linear import get_weight
from tests.support import tiny
from tests.support.drivers import NAMES, TEXT, run_json_command
from tests.support.model_loading import IDS, assert_same_logits, compute_logits, edit_json, get_load_error, load_model

PROJECTIONS = ["q_proj", "down_proj"]


@pytest.fixture(scope="module")
def base_models(tmp_path_factory):
    kinds = {
        "untied": ("llama", {}),
        "tied": ("llama", {"tie_word_embeddings": True}),
        "gpt2": ("gpt2", {}),
        "experts": ("qwen3_moe", {}),
    }
    return {
        name: tiny.build_model(tmp_path_factory.mktemp(name), family, torch.bfloat16, **settings)
        for name, (family, settings) in kinds.items()
    }


def train_adapter(base, directory, rows=None, save_embeddings="auto", **settings):
    """Saves an adapter whose every trained number has moved. Returns the model as trained."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if rows:
        model.resize_token_embeddings(rows)
    settings = {"r": 4, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.03
    model.save_pretrained(directory, save_embedding_layers=save_embeddings)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ("untied", {"use_dora": True, "use_rslora": True, "target_modules": "all-linear"}),
        ("untied", {"init_lora_weights": "pissa", "modules_to_save": ["norm", "lm_head"]}),
        ("untied", {"rows": 49_216, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("untied", {"rows": 49_000}),
        ("tied", {"rows": 49_160, "target_modules": ["embed_tokens", "v_proj"]}),
        ("tied", {"target_modules": ["lm_head"], "save_embeddings": False}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"trainable_token_indices": [11, 314]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
        ("experts", {"target_parameters": ["mlp.experts.down_proj"], "target_modules": []}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_an_adapter_on_sixteen_bit_weights_equals_peft(base, settings, base_models, tmp_path):
    trained = train_adapter(base_models[base], tmp_path, **settings)
    loaded = load_model(tmp_path, weights="16")
    assert loaded.info.precision == "bfloat16"
    assert_same_logits(loaded, trained)


def test_an_adapter_is_applied_alone_or_beside_its_base(base_models, tmp_path, capsys):
    trained = train_adapter(base_models["untied"], tmp_path / "alone")
    shutil.copy(f"{base_models['untied']}/config.json", tmp_path / "alone")
    beside = shutil.copytree(base_models["untied"], tmp_path / "beside")
    trained.save_pretrained(beside)
    edit_json(beside / "adapter_config.json", base_model_name_or_path="nobody/nothing")
    reports = [
        run_json_command(capsys, "report", "--model", name, "--text", TEXT, "--options", *NAMES)
        for name in (tmp_path / "alone", beside, base_models["untied"])
    ]
    first, second = compute_logits(trained, reports[0]["token_ids"])[reports[0]["option_token_ids"]]
    alone, together, base = (report["gap"] for report in reports)
    assert [alone, together] == pytest.approx([float(first - second)] * 2, abs=1e-4)
    assert abs(base - alone) > 1e-3
    assert reports[0]["revision"] == reports[1]["revision"] != reports[2]["revision"]


def test_only_the_adapted_weights_are_widened(base_models, tmp_path):
    train_adapter(base_models["untied"], tmp_path)
    attention = load_model(tmp_path, weights="16").structure.model.model.layers[0].self_attn
    assert get_weight(attention.q_proj).dtype == torch.float32
    assert get_weight(attention.k_proj).dtype == torch.bfloat16


def test_an_adapter_brings_its_template_and_its_tokens(base_models, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(base_models["tied"])
    tokenizer.add_tokens(["<verdict>"])
    trained = train_adapter(base_models["tied"], tmp_path, len(tokenizer), save_embeddings=True)
    (tmp_path / "chat_template.jinja").write_text("its own")
    assert load_model(tmp_path).tokenizer.chat_template == "its own"
    tokenizer.save_pretrained(tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.tokenizer.encode("<verdict>") == [49_152]
    assert_same_logits(loaded, trained, [*IDS, 49_152])


def test_adapters_that_cannot_be_right_are_refused(base_models, tmp_path):
    train_adapter(base_models["untied"], tmp_path)
    file = tmp_path / "adapter_config.json"
    settings = file.read_text()
    for changes, cause in (
        ({"peft_type": "PREFIX_TUNING"}, "type PREFIX_TUNING"),
        ({"task_type": "SEQ_CLS"}, "for SEQ_CLS"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"base_model_name_or_path": "/gone/base"}, 'Set "base_model_name_or_path"'),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"r": 5}, "does not match"),
        ({"target_modules": ["q_proj"]}, "does not match"),
        ({"target_modules": [*PROJECTIONS, "k_proj"]}, "does not match"),
    ):
        file.write_text(settings)
        edit_json(file, **changes)
        assert cause in get_load_error(tmp_path)
    edit_json(file, base_model_name_or_path="nobody/nothing")
    with pytest.raises(DownloadRequiredError, match="nobody/nothing"):
        load_model(tmp_path, may_download=False)
    (tmp_path / "adapter_model.safetensors").unlink()
    assert "no adapter_model.safetensors" in get_load_error(tmp_path)
    train_adapter(base_models["untied"], tmp_path, 49_160, False, modules_to_save=["embed_tokens"])
    assert "would be random" in get_load_error(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("initialisation", ["pissa", "olora", "orthogonal", "gaussian", "eva", "mica", "nora"])
def test_an_adapter_equals_the_trained_model_under_any_seed(initialisation, base_models, tmp_path):
    trained = train_adapter(base_models["untied"], tmp_path, init_lora_weights=initialisation)
    for seed in (2, 3):
        torch.manual_seed(seed)
        assert_same_logits(load_model(tmp_path), trained)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_whose_base_cannot_be_rebuilt_is_refused(base_models, tmp_path):
    train_adapter(base_models["untied"], tmp_path, init_lora_weights="pissa_niter_2")
    for initialisation in ("pissa_niter_2", "corda", "astra", "lora_ga"):
        edit_json(tmp_path / "adapter_config.json", init_lora_weights=initialisation)
        assert f"init_lora_weights={initialisation}, which changed" in get_load_error(tmp_path)
