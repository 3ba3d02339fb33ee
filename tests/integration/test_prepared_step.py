"""The prepared step against the model's own blocks, and its fallback."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from explorer.core.runs import Run
from explorer.model.interventions import hook_dispatch
from explorer.model.kernels import streaming
from explorer.model.prepared import cpu, prefill
from tests.support import tiny
from tests.support.backends import IDS, SCORED, approx_array, build_run, create_backend, generate_reply
from tests.support.prepared import assert_step_equals_blocks, build_runs
from tests.support.reference_model import ReferenceModel

pytestmark = pytest.mark.skipif(not streaming.is_supported(), reason="needs Linux and AVX2")

# Recurrent layers, soft caps, sinks, experts and shared keys have no instructions.
UNPREPARED = {"qwen3_5_text", "lfm2", "gemma2", "gpt_oss", "qwen3_moe", "gemma4_text"}
CASES = [
    *((family, torch.float32) for family in tiny.FAMILIES if family not in UNPREPARED),
    *((family, dtype) for family in ("qwen3", "gpt2") for dtype in (torch.bfloat16, torch.float16)),
]


@pytest.fixture(scope="module")
def backend(tiny_model):
    return create_backend(tiny_model)[1]


@pytest.mark.parametrize(("family", "dtype"), CASES)
def test_every_activation_equals_that_of_the_blocks(family, dtype, tmp_path):
    backend = create_backend(tiny.build_model(tmp_path, family, dtype), weights=str(8 * dtype.itemsize))[1]
    assert_step_equals_blocks(backend, build_runs())


@pytest.mark.parametrize("name", [tiny.SMALL, tiny.GPT2])
def test_a_real_model_equals_plain_hooks(name):
    (model, backend), reference = create_backend(name), ReferenceModel(name)
    assert model.executor.loader.get_step()
    for run in (Run(IDS), build_run("L0.H1"), build_run("L7.N5*3", "L9.MLP")):
        assert backend.compute_gap(run, SCORED) == pytest.approx(reference.compute_gap(run, SCORED), abs=1e-4)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_any_thread_count_gives_the_same_figures(backend, thread_count, monkeypatch):
    monkeypatch.setattr(streaming, "get_thread_count", lambda: min(thread_count, streaming.compilation.MAX_THREADS))
    assert_step_equals_blocks(backend, build_runs())


def test_a_reply_longer_than_the_tail_is_unchanged(backend, monkeypatch):
    monkeypatch.setattr(prefill, "_TAIL_CAPACITY", 8)
    assert_step_equals_blocks(backend, [build_run("L2.H0@all")], [SCORED], token_count=30)


def test_preempting_tasks_change_no_reply_and_no_gap(backend, tiny_model):
    run, reference, gaps = build_run("L2.H0@all"), ReferenceModel(tiny_model), []
    expected = generate_reply(backend, IDS, 10, run)
    others = [build_run("L2.H0@all", ids=IDS + expected[:length]) for length in range(10)]
    pauses = iter(range(10**6))

    def preempt_generation():
        if (index := next(pauses)) % 7 == 6:
            with hook_dispatch.use_pause_callback(lambda: None):
                other = others[index // 7 % len(others)]
                assert generate_reply(backend, other.ids, 1, other)[0] == expected[len(other.ids) - len(IDS)]
                gaps.append((backend.compute_gap(other, SCORED), reference.compute_gap(other, SCORED)))

    backend.clear_caches()
    with hook_dispatch.use_pause_callback(preempt_generation):
        assert generate_reply(backend, IDS, 10, run) == expected
    assert len(gaps) > 10
    assert np.array(gaps)[:, 0] == approx_array(np.array(gaps)[:, 1])


@pytest.mark.parametrize(
    "change",
    [
        lambda _, x: x.clamp(max=1e6),  # no instruction, and no effect on the sample ids
        lambda _, x: x * (1 + float(x.abs().max() > 1e6)),  # control flow that depends on values
    ],
)
def test_a_block_that_cannot_be_traced_runs_as_itself(tiny_model, change, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: change(mlp, forward(mlp, x)))
    model, backend = create_backend(tiny_model)
    assert (model.executor.loader.get_step(), model.info.is_incremental) == (None, True)
    run = build_run("L1.H1")
    assert backend.compute_gap(run, SCORED) == pytest.approx(
        ReferenceModel(tiny_model).compute_gap(run, SCORED), abs=1e-4
    )


def test_a_wrong_program_fails_the_check(tiny_model, monkeypatch):
    encode = cpu._encode_program
    monkeypatch.setattr(cpu, "_encode_program", lambda program: encode(program)[1:])
    assert create_backend(tiny_model)[0].executor.loader.get_step() is None


def test_the_model_answers_while_its_kernel_compiles(tiny_model, monkeypatch):
    monkeypatch.setattr(cpu.CpuInterpreter, "is_ready", lambda: False)
    model, backend = create_backend(tiny_model)
    gap = backend.compute_gap(Run(IDS), SCORED)
    assert model.executor.loader.get_step() is None
    monkeypatch.undo()
    assert backend.compute_gap(build_run("L3.H1*1.0001"), SCORED) == pytest.approx(gap, abs=1e-3)
    assert model.executor.loader.get_step()


@pytest.mark.parametrize("is_interpreted", [True, False])
def test_the_gpu_kernels_are_exact_and_compile_for_an_h100(is_interpreted, tmp_path):
    pytest.importorskip("triton")
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    window = {"sliding_window": 5, "use_sliding_window": True}
    directories = [
        tiny.build_model(tmp_path / "qwen3", "qwen3", torch.bfloat16, **layers, **window),
        tiny.build_model(tmp_path / "gpt2", "gpt2", num_hidden_layers=2),
    ]
    environment = {"CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    process = subprocess.run(
        [sys.executable, "-m", "tests.scripts.triton_step", *directories],
        env=os.environ | environment | ({"TRITON_INTERPRET": "1"} if is_interpreted else {}),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == (["None", "None"] if is_interpreted else ["18", "12"])
