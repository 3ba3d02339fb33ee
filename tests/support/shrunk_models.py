"""A tiny random model of any type that transformers registers, made by shrinking its defaults."""

import dataclasses
import re

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

VOCABULARY = 1000
WINDOW = 12  # longer than the self-check's prompt, as a real model's is
LAYERS = 4
_MOST_PARAMETERS = 5_000_000

# The first pattern that matches a setting's whole name gives its value.
_SIZES = {
    r"index_n_heads": 32,  # with few, a sparse attention's scores tie at zero
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|word_embed_proj_dim|embedding_(size|dim)": 32,
    r"(input|output)_embedding_size|attention_hidden_size|lru_width|projector_(in|out)put_dim": 32,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(de|en)coder_layers|num_blocks|depth": LAYERS,
    r"(.*_)?(num_key_value_heads|num_kv_heads|kv_n_heads)": 4,
    r"(.*_)?(attention_heads|n_heads?|num_heads|num_(key|value)_heads)": 4,
    r"(.*_)?(head_dim|d_head|dim_head|kv_channels)|rotary_dim": 8,
    r"(moe|shared|expert).*(intermediate|hidden)_size|.*_rank|hidden_size_per_layer_input": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|d_inner|dff|dim_ff": 48,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace": 1,
    r"sliding_window(_size)?|(attention_)?window_size": WINDOW,
    r"attention_chunk_size|index_topk|floor_scale": WINDOW,
    r"(mamba_)?(d_state|chunk_size)|(ssm_)?state_size": 8,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 128,
    r"initializer_range|init_std": 0.15,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"is_decoder|causal": True,
}
_IF_UNSET = "num_key_value_heads|num_experts|^head_dim"  # others stay None, which turns them off
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
_HYBRID = ["linear_attention", "full_attention"] * 2
# What the patterns cannot know: settings that must agree with each other.
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MULTIMODAL_ROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4},
    "dots3_note_vision_encoder": {"adapter_in_dim": 32, "adapter_out_dim": 32},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "dots3_note_text": {
        "per_layer_config": {
            index: {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16} for index in (1, 3)
        }
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": {"activation_sparsity_pattern": [0.5, 0.0] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"moe_layers": [1, 3]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_n_heads": 4,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "mllama_text_model": {"cross_attention_layers": [2]},
    "qwen3_vl_text": {"rope_parameters": _MULTIMODAL_ROPE},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": WINDOW, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16, "attn_layer_period": 2},
    "zaya": {"num_experts_per_tok": 1},
}


def build_tiny_config(kind, **own):
    return _shrink_config(CONFIG_MAPPING[kind](), _OWN.get(kind, {}) | own)


def _shrink_config(default, own):
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    layers = getattr(default, "num_hidden_layers", None)
    settings = {}
    for name in declared:
        value = vars(default).get(name)
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrink_config(value, _OWN.get(value.model_type, {})).to_dict()
        elif size is not None and (isinstance(value, int | float) or re.search(_IF_UNSET, name)):
            settings[name] = size
        elif re.search(r"token_(id|index)$", name) and isinstance(value, int | list):
            settings[name] = 0 if "pad" in name else 1 if "bos" in name else 2
        elif isinstance(value, list | tuple) and len(value) == layers:
            kinds = [item for index, item in enumerate(value) if item not in value[:index]]
            settings[name] = (kinds * LAYERS)[:LAYERS] if size is None else [size] * LAYERS
    if "qk_rope_head_dim" in settings and "qk_head_dim" in settings:
        settings["qk_head_dim"] = 16
    return type(default)(**settings | own)


def build_tiny_model(config, maker=AutoModelForCausalLM):
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in maker.from_config(config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = maker.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():  # norms, biases and gates start at values that would hide mistakes
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def save_model(model, directory):
    """With a tokenizer of single bytes, which any vocabulary here can hold."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    model.save_pretrained(directory)
