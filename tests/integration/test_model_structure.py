"""Hook points and the self-check: families of every build, against hooks on modules named here."""

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from explorer.core.model import ModelSpec
from explorer.core.runs import Intervention, Run
from explorer.core.targets import Node, Path
from explorer.core.units import Kind, Unit
from explorer.errors import UserError
from explorer.model.backend import Backend
from explorer.model.kernels import attention
from explorer.model.loading.loader import load_model
from explorer.model.structure.discovery import ModelStructure
from tests.scripts import census
from tests.support import shrunk_models
from tests.support.comparison import assert_close, compare_with_reference
from tests.support.hooked_model import IDS, SCORED, HookedModel, make_scaler, make_setter

# The blocks, and in each the neurons' projection, the heads' projection, the MLP and the attention.
_LLAMA = "mlp.down_proj", "self_attn.o_proj", "mlp", "self_attn"
_OPT = "model.decoder.layers", "fc2", "self_attn.out_proj", "fc2", "self_attn"
_BLOOM = "transformer.h", "mlp.dense_4h_to_h", "self_attention.dense", "mlp", "self_attention"
NAMES = {
    "gpt_neo": ("transformer.h", "mlp.c_proj", "attn.attention.out_proj", "mlp", "attn"),
    "gptj": ("transformer.h", "mlp.fc_out", "attn.out_proj", "mlp", "attn"),
    "opt": _OPT,
    "bloom": _BLOOM,
    "falcon": _BLOOM,
    "deepseek_v3": ("model.layers", *_LLAMA),
    "llama4": ("language_model.model.layers", "feed_forward.down_proj", _LLAMA[1], "feed_forward", "self_attn"),
    "mistral3": ("model.language_model.layers", *_LLAMA),
    "qwen3_vl": ("model.language_model.layers", *_LLAMA),
}
WRAPPERS = ("llama4", "mistral3", "qwen3_vl")
POST_NORM = {"do_layer_norm_before": False, "word_embed_proj_dim": 16}  # as in OPT-350M
CASES = [
    *((family, {}) for family in NAMES),
    ("opt", POST_NORM),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("falcon", {"alibi": True, "parallel_attn": False, "multi_query": False, "bias": True}),
]


def load_model_pair(directory, family, weights="32", **settings):
    maker = AutoModelForImageTextToText if family in WRAPPERS else AutoModelForCausalLM
    model = shrunk_models.build_tiny_model(shrunk_models.build_tiny_config(family, **settings), maker)
    shrunk_models.save_model(model.bfloat16() if weights == "16" else model, directory)
    untouched = maker.from_pretrained(directory, attn_implementation="eager", dtype=torch.float32)
    return load_model(ModelSpec(str(directory), device="cpu", weights=weights), lambda _: None), untouched


def build_hooked_model(model, family):
    blocks, *parts = NAMES[family]
    present = dict(model.named_modules())
    paths = {
        (layer, kind): f"{blocks}.{layer}.{part}".rstrip(".")
        for layer in range(shrunk_models.LAYERS)
        for kind, part in zip(Kind, [*parts, ""], strict=True)
    }
    names = {site: path for site, path in paths.items() if path in present}  # experts: no neurons
    heads = dict.fromkeys(range(shrunk_models.LAYERS), 4)
    return HookedModel(model, names, heads, residual_inside=family == "bloom")


def create_backend(loaded):
    return Backend(loaded, lambda _: ())


def compute_statistics(loaded):
    return create_backend(loaded).compute_unit_statistics(Run(IDS), SCORED, "decision", None)


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_every_instrument_equals_hooks_on_named_modules(family, settings, tmp_path):
    loaded, untouched = load_model_pair(tmp_path, family, **settings)
    hooked = build_hooked_model(untouched, family)
    assert set(loaded.structure.points) == set(hooked.names)
    assert compare_with_reference(loaded, hooked)
    assert not np.isnan(compute_statistics(loaded)["direct"]).any()


@pytest.mark.parametrize(("family", "settings"), [("opt", POST_NORM), ("bloom", {}), ("gptj", {})])
def test_a_direct_push_is_the_effect_with_sublayers_and_scales_held(family, settings, tmp_path):
    loaded, untouched = load_model_pair(tmp_path, family, **settings)
    hooked, direct = build_hooked_model(untouched, family), compute_statistics(loaded)["direct"]
    sublayers = [Unit(*site) for site in hooked.names if site[1] in (Kind.ATTN, Kind.MLP)]
    frozen = {unit: make_setter(hooked.get_activations(unit), slice(None)) for unit in sublayers}
    before, scales = hooked.run_forward().logits[0, -1], {}

    def apply_frozen_norm(norm, args, _):
        centred = args[0] - args[0].mean(-1, keepdim=True)
        scale = scales.setdefault(norm, (centred.square().mean(-1, True) + norm.eps).rsqrt())
        return centred * scale * norm.weight + norm.bias

    for module in untouched.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.register_forward_hook(apply_frozen_norm)
    hooked.run_forward()
    for name in ("L1.H2", "L1.N5", "L0.MLP", "L2.ATTN", "L1.RESID"):
        unit = Unit.from_string(name)
        others = [pair for pair in frozen.items() if pair[0].depth != unit.depth]
        shifts = before - hooked.run_forward([*others, (unit, make_scaler(0, -1))]).logits[0, -1]
        assert_close(direct[loaded.info.layout.get_row(unit)], shifts[SCORED[0]] - shifts[SCORED[1]], name)
        assert_close(create_backend(loaded).describe_unit(Run(IDS), unit)[1], shifts - shifts.mean(), name)
    assert np.isnan(compute_statistics(loaded)["loudness"]).all() == (settings is POST_NORM)  # no last norm


@pytest.mark.parametrize("family", ["falcon", "bloom", "llama4"])
def test_sixteen_bit_weights_change_no_unit_and_no_figure(family, tmp_path, monkeypatch):
    monkeypatch.setattr("explorer.model.kernels.linear._CPU_BLOCK_SIZE", 500)
    loaded, untouched = load_model_pair(tmp_path, family, weights="16")
    hooked = build_hooked_model(untouched, family)
    assert (loaded.info.precision, set(loaded.structure.points)) == ("bfloat16", set(hooked.names))
    assert compare_with_reference(loaded, hooked)
    assert not np.isnan(compute_statistics(loaded)["direct"]).any()


def test_a_prediction_head_leaves_no_direct_push(tmp_path):
    loaded, _ = load_model_pair(tmp_path, "modernbert-decoder")
    figures = compute_statistics(loaded)
    assert np.isnan([*figures["direct"], *figures["loudness"]]).all()
    assert figures["bias_direct"] is None
    assert create_backend(loaded).describe_unit(Run(IDS), Unit(1, Kind.MLP))[1] is None


def test_an_mlp_beside_experts_is_one_sublayer_with_them(tmp_path):
    experts = {"enable_moe_block": True, "top_k_experts": 2, "moe_intermediate_size": 16}
    loaded, untouched = load_model_pair(tmp_path, "gemma4_text", **experts)
    norm = untouched.model.layers[1].post_feedforward_layernorm
    norm.register_forward_pre_hook(lambda _, args: args[0] * 0)
    run = Run(IDS).add_interventions([Intervention(Node(Unit(1, Kind.MLP), "all"))])
    assert_close(
        create_backend(loaded).compute_gap(run, SCORED), HookedModel(untouched, {}, {}).compute_gap(), "the gap"
    )
    assert not loaded.info.layout.count_units(1, Kind.NEURON)
    assert np.isfinite(compute_statistics(loaded)["direct"]).all()


def test_a_second_mixer_leaves_no_paths(tmp_path):
    loaded, _ = load_model_pair(tmp_path, "falcon_h1")
    path = Intervention(Path(Node(Unit(0, Kind.MLP)), None))
    with pytest.raises(UserError, match="has no paths"):
        create_backend(loaded).compute_gap(Run(IDS).add_interventions([path]), SCORED)


@pytest.mark.parametrize(
    ("kind", "outcome", "detail"),
    [
        ("laguna", census.INCREMENTAL, "N H MLP ATTN RESID"),  # heads differ by layer
        ("granitemoeshared", census.INCREMENTAL, "H MLP ATTN RESID"),
        ("qwen2_moe", census.INCREMENTAL, "H MLP ATTN RESID"),
        ("nemotron_h", census.INCREMENTAL, "N H MLP ATTN RESID"),  # one sublayer in each block
        ("openai-gpt", census.SLOWER, "N H MLP ATTN RESID"),  # blocks return lists
        ("diffllama", census.SLOWER, "N MLP ATTN RESID"),  # a slice is not one head's
        ("gemma3n_text", census.SLOWER, "N H MLP ATTN RESID; no direct pushes"),  # four streams
        ("xlnet", census.REFUSED, "This model failed the self-check: it is not causal"),
        ("hrm_text", census.REFUSED, "This architecture is not supported: its blocks do not run"),
    ],
)
def test_a_sample_of_the_census(kind, outcome, detail):
    actual = census.check_model_type(kind)
    assert (actual[0], actual[1][: len(detail)]) == (outcome, detail)


def _disable_soft_cap(monkeypatch):
    scoring = attention._ScoreConfig
    monkeypatch.setattr(attention, "_ScoreConfig", lambda scale, _, sinks: scoring(scale, None, sinks))


def _detach_query_gradient(monkeypatch):
    few = attention._attend_few_queries
    monkeypatch.setattr(attention, "_attend_few_queries", lambda query, *rest: few(query.detach(), *rest))


@pytest.mark.parametrize(
    "spoil",
    [
        _disable_soft_cap,
        _detach_query_gradient,
        lambda monkeypatch: monkeypatch.delattr(transformers.DynamicLayer, "get_mask_sizes"),
        lambda monkeypatch: monkeypatch.delattr(transformers.cache_utils, "DynamicSlidingWindowLayer"),
    ],
)
def test_inexact_incremental_execution_falls_back_to_full_passes(spoil, tmp_path, monkeypatch):
    spoil(monkeypatch)
    loaded, untouched = load_model_pair(tmp_path, "gemma2", attn_logit_softcapping=0.5)
    assert not loaded.executor.is_incremental
    assert_close(
        create_backend(loaded).compute_gap(Run(IDS), SCORED), HookedModel(untouched, {}, {}).compute_gap(), "the gap"
    )


def test_a_model_that_reads_ahead_is_refused(tmp_path):
    with pytest.raises(UserError, match="not causal"):
        load_model_pair(tmp_path, "bert", is_decoder=False)


def test_a_model_with_no_gradient_is_refused(tmp_path, monkeypatch):
    class Forward(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, **_: Forward.apply(x))
    with pytest.raises(UserError, match="gradient cannot be run"):
        load_model_pair(tmp_path, "llama")


def test_blocks_are_found_with_no_weights():
    with torch.device("meta"):
        skeleton = AutoModelForImageTextToText.from_config(AutoConfig.for_model("mistral3"))
    assert ModelStructure(skeleton).blocks == list(skeleton.model.language_model.layers)
