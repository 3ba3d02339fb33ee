"""llama.cpp's server on loopback, with a Llama model that is converted to GGUF."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx2
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

_START_TIMEOUT_SECONDS = 300


def convert_to_gguf(name, path):
    """Write the cached model `name`, which has SmolLM's architecture and tokenizer, to `path`."""

    def find_file(file_name):
        return Path(hf_hub_download(name, file_name, local_files_only=True))

    config, tokenizer, tokenizer_config = (
        json.loads(find_file(f"{stem}.json").read_bytes()) for stem in ("config", "tokenizer", "tokenizer_config")
    )
    vocabulary = tokenizer["model"]["vocab"]
    special_ids = {token["id"] for token in tokenizer["added_tokens"]}
    writer = gguf.GGUFWriter(path, "llama")
    for setting, value in {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "head_count": config["num_attention_heads"],
        "head_count_kv": config["num_key_value_heads"],
        "layer_norm_rms_eps": config["rms_norm_eps"],
        "rope_freq_base": config["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": sorted(vocabulary, key=vocabulary.get),
        "token_types": [gguf.TokenType["CONTROL" if i in special_ids else "NORMAL"] for i in range(len(vocabulary))],
        "token_merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]],
        "bos_token_id": config["bos_token_id"],
        "eos_token_id": config["eos_token_id"],
        "add_bos_token": False,
        "chat_template": tokenizer_config["chat_template"],
    }.items():
        getattr(writer, f"add_{setting}")(value)
    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for tensor_name, weight in load_file(find_file("model.safetensors")).items():
        if tensor_name.endswith(("q_proj.weight", "k_proj.weight")):
            # RoPE pairs a head's two halves in transformers, and adjacent dimensions in llama.cpp.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        packed = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(tensor_names.get_name(tensor_name, [".weight"]), packed, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def run_llama_server(model_path, *options):
    """Yield the origin of a server that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    origin, log_path = f"http://127.0.0.1:{port}", model_path.with_suffix(".log")
    command = ["llama-server", "--model", model_path, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", "1", "--ctx-size", "2048", "--no-warmup", *options]
    with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not _is_ready(origin):
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.05)
            yield origin
        finally:
            process.kill()


def _is_ready(origin):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{origin}/health", trust_env=False).status_code == 200
    return False
