"""Tiny random models of many families, saved as a user's own would be."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-70m"
REASONING = "HuggingFaceTB/SmolLM3-3B"
REAL_MODELS = (SMALL, DEFAULT, GPT2, PYTHIA)  # those whose weights `make test` downloads

LAYERS = 6
_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_WINDOW = {"sliding_window": 5}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 3}
_EXPERTS = {"num_experts_per_tok": 2}

FAMILIES = {
    "llama": {},
    "qwen2": _ALTERNATING | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "qwen3_5_text": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"] * 3,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "mistral": _WINDOW,
    "gemma2": _ALTERNATING | {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0},
    "gemma3_text": _ALTERNATING | {"head_dim": 16},
    "gemma4_text": _ALTERNATING
    | {
        "head_dim": 8,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 49152,
        "final_logit_softcapping": 4.0,
    },
    "phi3": _WINDOW
    | {
        "original_max_position_embeddings": 12,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
        },
    },
    "olmo2": {},
    "smollm3": {},
    "granite": {"residual_multiplier": 0.4, "logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "gpt2": {"n_inner": 48},
    "gpt_neox": {},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
    "gpt_oss": _ALTERNATING | _EXPERTS | {"head_dim": 8, "num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 3, "block_auto_adjust_ff_dim": False},
}


def build_model(directory, family="llama", dtype=torch.float32, **settings):
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    settings = _COMMON | FAMILIES.get(family, {}) | {"vocab_size": len(tokenizer)} | settings
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():  # norms and biases start at values that would hide mistakes
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    model.to(dtype).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
