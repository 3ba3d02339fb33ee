"""Models as people bring them: each loads with the right weights, or is refused with the cause."""

import io
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import gguf
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BertConfig, BertForMaskedLM

from explorer.core.model import ModelSpec
from explorer.errors import DownloadRequiredError, UserError
from explorer.model.kernels.precision import use_exact_arithmetic
from explorer.model.loading import fingerprint, hub
from tests.support import tiny
from tests.support.drivers import NAMES, TEXT, run_command, run_json_command
from tests.support.model_loading import assert_same_logits, compute_logits, edit_json, get_load_error, load_model
from tests.support.terminal import EXPLORER

RAW = ["--text", TEXT, "--options", *NAMES]


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def load_reference_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def get_error_output(capsys, *argv):
    status, out, err = run_command(capsys, *argv)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err


def remove_tokenizer(directory):
    for path in [*directory.glob("tokenizer*"), *directory.glob("chat_template*")]:
        path.unlink()


def test_unsuitable_models_are_refused(tmp_path, capsys):
    BertForMaskedLM(BertConfig(hidden_size=12, num_hidden_layers=1)).save_pretrained(tmp_path / "bert")
    assert "not a causal language model" in get_error_output(capsys, "report", "--model", tmp_path / "bert")
    assert "no chat template" in get_error_output(capsys, "report", "--model", tiny.GPT2)
    assert "has no config.json" in get_error_output(capsys, "report", "--model", tmp_path)
    assert "No model 'not a name!' was found" in get_error_output(capsys, "report", "--model", "not a name!")

    directory = Path(tiny.build_model(tmp_path / "llama"))
    config = json.loads((directory / "config.json").read_text())
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for changes, cause in (
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantised with gptq"),
        ({"num_hidden_layers": 7}, "lacks weights"),
        ({"intermediate_size": 50}, "such as model.layers.0.mlp.down_proj.weight"),
        ({"hidden_size": 2**13, "intermediate_size": 2**15, "num_hidden_layers": 900}, "does not fit: it needs"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "--trust-remote-code"),
    ):
        (directory / "config.json").write_text(json.dumps(config | changes))
        assert cause in get_error_output(capsys, "report", "--model", directory)
    assert not (tmp_path / "ran").exists()


def test_with_no_network_a_cached_model_runs_and_another_is_refused():
    with socket.socket() as unused:  # bound and not listening, so it refuses at once
        unused.bind(("127.0.0.1", 0))
        offline = os.environ | {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        cached, missing = (
            subprocess.run([*EXPLORER, "report", "--model", name, *RAW], env=offline, capture_output=True, text=True)
            for name in (tiny.PYTHIA, "some/model")
        )
    assert cached.returncode == 0 and "Findings" in cached.stdout
    assert missing.returncode == 2 and "the hub cannot be reached" in missing.stderr
    assert "Traceback" not in missing.stderr


def test_a_checkpoint_runs_and_verifies_with_another_tokenizer(tiny_model, tmp_path, capsys):
    checkpoint = shutil.copytree(tiny_model, tmp_path / "run" / "checkpoint-100")
    (tmp_path / "run" / "checkpoint-50").mkdir()
    remove_tokenizer(checkpoint)
    edit_json(checkpoint / "config.json", gradient_checkpointing=True, use_cache=False)
    assert f"such as {checkpoint}" in get_load_error(checkpoint.parent)
    assert "no tokenizer files. Give --tokenizer" in get_load_error(checkpoint)
    assert "Give --tokenizer a folder" in get_load_error(checkpoint, tokenizer="/gone")
    with pytest.raises(DownloadRequiredError):
        load_model(checkpoint, tokenizer="nobody/nothing", may_download=False)

    saved = tmp_path / "saved.session"
    argv = ["--model", checkpoint, "--tokenizer", tiny.SMALL, "--save", saved]
    actual = run_json_command(capsys, "report", *argv, *RAW)
    assert actual["gap"] == run_json_command(capsys, "report", "--model", tiny_model, *RAW)["gap"]
    assert run_command(capsys, "verify", saved)[0] == 0

    moved = checkpoint.rename(tmp_path / "moved")
    message = get_error_output(capsys, "verify", saved)
    assert "Give --model" in message and "download" not in message
    assert run_command(capsys, "verify", saved, "--model", moved)[0] == 0


def test_settings_with_no_vocabulary_are_no_tokenizer(model_directory):
    (model_directory / "tokenizer.json").unlink()
    assert "no tokenizer files" in get_load_error(model_directory)


def test_a_sentencepiece_file_is_enough(model_directory):
    remove_tokenizer(model_directory)
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 9),
        model_writer=written,
        vocab_size=300,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    (model_directory / "tokenizer.model").write_bytes(written.getvalue())
    expected = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue()).encode(TEXT)
    assert load_model(model_directory).tokenizer.encode(TEXT, add_special_tokens=False) == expected


def test_a_token_beyond_the_embeddings_is_named_only_when_it_is_used(model_directory, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    tokenizer.add_tokens(["<image>"])
    tokenizer.save_pretrained(model_directory)
    assert run_command(capsys, "report", "--model", model_directory, *RAW)[0] == 0
    assert "no decision" in get_error_output(capsys, "report", "--model", model_directory)  # its template is read
    for argv in (["--text", "An <image> of"], ["--text", "An", "--options", "<image>", " eel"]):
        assert "'<image>' is number 49,152" in get_error_output(capsys, "report", "--model", model_directory, *argv)
    with pytest.raises(UserError, match="only 49,152 embeddings"):
        compute_logits(load_model(model_directory).structure.model, [49_152])


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_few_float32_weights_among_sixteen_bit_ones_stay_exact(file, model_directory):
    weights = load_file(model_directory / "model.safetensors")
    mixed = {name: tensor.bfloat16() if tensor.ndim > 1 else tensor for name, tensor in weights.items()}
    (model_directory / "model.safetensors").unlink()
    (torch.save if file.endswith("bin") else save_file)(mixed, model_directory / file)
    loaded = load_model(model_directory, weights="16")
    assert loaded.info.precision == "bfloat16"
    assert_same_logits(loaded, load_reference_model(model_directory))


def test_fp8_weights_are_widened_and_labelled(model_directory):
    reference, weights = (load_reference_model(model_directory), load_file(model_directory / "model.safetensors"))
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 400
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scale.expand([n // 16 for n in weights[name].shape]).clone()
        reference.get_parameter(name).data = weights[name].float() * scale
    (model_directory / "model.safetensors").unlink()
    save_file(weights, model_directory / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    edit_json(model_directory / "config.json", quantization_config=settings)
    loaded = load_model(model_directory)
    assert loaded.info.precision == "float32 from fp8"
    assert_same_logits(loaded, reference)
    assert load_model(model_directory, weights="16").info.precision == "bfloat16 from fp8 (rounded)"


def test_mxfp4_experts_are_widened_exactly(tmp_path):
    tiny.build_model(tmp_path, "gpt_oss", torch.bfloat16, intermediate_size=32)
    reference, weights = load_reference_model(tmp_path), load_file(tmp_path / "model.safetensors")
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith(("up_proj", "down_proj"))]:
        codes = torch.randint(16, weights.pop(name).mT.shape, dtype=torch.uint8)
        weights[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).unsqueeze(2)
        weights[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 4, dtype=torch.uint8)
        reference.get_parameter(name).data = (torch.cat([sizes, -sizes])[codes.long()] / 16).mT
    (tmp_path / "model.safetensors").unlink()
    save_file(weights, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    loaded = load_model(tmp_path, weights="16")
    assert loaded.info.precision == "bfloat16 from mxfp4"
    assert_same_logits(loaded, reference)


def test_a_gguf_file_is_widened_and_labelled(tmp_path):
    tiny.build_model(tmp_path, "qwen3", intermediate_size=64, head_dim=128)  # beside it, and to be ignored
    reference = load_reference_model(tmp_path)
    writer = gguf.GGUFWriter(tmp_path / "small.gguf", "qwen3")
    for setting, value in {
        "block_count": tiny.LAYERS,
        "context_length": 1024,
        "embedding_length": 32,
        "feed_forward_length": 64,
        "head_count": 4,
        "head_count_kv": 2,
        "key_length": 128,
        "layer_norm_rms_eps": reference.config.rms_norm_eps,
        "rope_freq_base": 10_000,
        "tokenizer_model": "gpt2",
    }.items():
        getattr(writer, f"add_{setting}")(value)
    words = json.loads((tmp_path / "tokenizer.json").read_bytes())["model"]
    writer.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in words["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, tiny.LAYERS)
    for name, parameter in reference.named_parameters():
        kind = gguf.GGMLQuantizationType["Q4_0" if parameter.ndim == 2 else "F32"]
        packed = gguf.quantize(parameter.data.numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), packed, raw_dtype=kind)
        parameter.data = torch.tensor(gguf.dequantize(packed, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    loaded = load_model(tmp_path / "small.gguf")
    assert (loaded.info.precision, loaded.info.name) == ("float32 from gguf", str(writer.path))
    assert loaded.tokenizer.decode(loaded.tokenizer.encode(TEXT)) == TEXT
    assert_same_logits(loaded, reference)


_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 49152,
    "initializer_range": 0.15,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_WRAPPERS = {
    "llama4": (
        {"num_local_experts": 2, "intermediate_size_mlp": 48},
        {"num_hidden_layers": 1, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "mistral3": ({}, {"num_hidden_layers": 1}),
    "gemma3": ({}, {"num_hidden_layers": 1}),
    "gemma4": ({"vocab_size_per_layer_input": 49152, "hidden_size_per_layer_input": 8}, {"num_hidden_layers": 1}),
    "qwen3_vl": (
        {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
    ),
}


@pytest.mark.parametrize("family", _WRAPPERS)
def test_a_model_that_also_takes_images_loads_as_its_text_model(family, tmp_path):
    text, vision = _WRAPPERS[family]
    config = AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=_VISION | vision)
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in whole.parameters():
        parameter.data = (parameter + torch.randn_like(parameter) * 0.1).bfloat16()
    whole.save_pretrained(tmp_path)
    for parameter in whole.parameters():
        parameter.data = parameter.data.float()
    loaded = load_model(tmp_path, tokenizer=tiny.SMALL, weights="16")
    assert loaded.info.precision == "bfloat16"
    assert_same_logits(loaded, whole)


def test_the_revision_follows_the_contents_and_not_the_place(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_MIN_CACHED_FILE_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_TIMESTAMP_RESOLUTION", 0)
    first = load_model(model_directory).info
    model_directory = model_directory.rename(tmp_path / "moved")
    (model_directory / "trainer_state.json").write_text("{}")
    assert load_model(model_directory).info.has_same_weights(first)
    with monkeypatch.context() as unread:
        unread.delattr(fingerprint, "_compute_digest")
        assert load_model(model_directory).info.revision == first.revision

    revisions, file = {first.revision}, model_directory / "model.safetensors"
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-4001] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    revisions.add(load_model(model_directory).info.revision)
    (model_directory / "chat_template.jinja").write_text("another")
    revisions.add(load_model(model_directory).info.revision)
    edit_json(model_directory / "tokenizer_config.json", add_prefix_space=True)
    revisions.add(load_model(model_directory).info.revision)
    assert len(revisions) == 4


def test_a_hub_models_revision_with_another_tokenizer_finds_it_again(tiny_model):
    info = load_model(tiny.PYTHIA, tokenizer=tiny_model).info
    commit = hub.resolve_source(ModelSpec(tiny.PYTHIA), print, "").commit
    assert info.revision.startswith(f"{commit}+") and info.tokenizer == tiny_model
    again = load_model(info.name, revision=info.revision, tokenizer=info.tokenizer, may_download=False)
    assert again.info == info


def test_figures_carry_over_unless_weights_were_rounded_or_changed(tiny_model):
    info, rounded = load_model(tiny_model).info, load_model(tiny_model, weights="16").info
    assert info.has_same_weights(info.replace_fields(precision="bfloat16", device="cuda:1", name="/moved"))
    assert rounded.precision == "bfloat16 (rounded)" and rounded.has_same_weights(rounded)
    assert not info.has_same_weights(rounded)
    assert not info.has_same_weights(info.replace_fields(revision="another"))


def _get_torch_settings():
    return (
        torch.get_float32_matmul_precision(),
        torch.backends.cuda.matmul.allow_tf32,
        torch.backends.cudnn.allow_tf32,
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_rng_state().tolist(),
        transformers.logging.get_verbosity(),
    )


def test_the_callers_settings_neither_change_nor_reach_the_figures(tiny_model, request):
    expected, verbosity = (compute_logits(load_reference_model(tiny_model)), transformers.logging.get_verbosity())
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    request.addfinalizer(lambda: transformers.logging.set_verbosity(verbosity))
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    transformers.logging.set_verbosity_info()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        before = _get_torch_settings()
        model = load_model(tiny_model).structure.model
        with use_exact_arithmetic(), use_exact_arithmetic():
            assert torch.get_float32_matmul_precision() == "highest"
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
            assert (torch.ones(1, requires_grad=True) * 2).requires_grad
            actual = compute_logits(model)
        assert _get_torch_settings() == before
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)
