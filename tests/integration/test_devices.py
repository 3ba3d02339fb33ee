"""Choosing devices and running on them. GPUs are mocked: no kernel runs on one here."""

import sys
from types import ModuleType, SimpleNamespace

import pynvml
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

from explorer.analysis.units import measurements
from explorer.core.model import ModelSpec
from explorer.core.units import KINDS
from explorer.errors import UserError
from explorer.model import memory
from explorer.model.execution import incremental
from explorer.model.interventions import hook_dispatch
from explorer.model.kernels import linear, precision, streaming
from explorer.model.loading.placement import DeviceSelector, ModelSize
from explorer.model.structure.module_patching import patch_modules
from tests.support import tiny
from tests.support.drivers import NAMES, TEXT, create_engine, run_json_command, start_exploration
from tests.support.model_loading import IDS, compute_logits, load_model

GB = 10**9
FOUR_BILLION = ModelSize(4 * GB)  # 18.4 GB in float32 and 9.2 GB in 16 bits, with their headroom


def make_gpu(free, mode=pynvml.NVML_COMPUTEMODE_DEFAULT, holders=(), fault=None):
    return SimpleNamespace(free=free * GB, mode=mode, holders=holders, fault=fault)


def raise_error(error):
    raise error


@pytest.fixture
def install_devices(monkeypatch):
    """Installs GPUs and 64 GB for the CPU. Returns the GPUs that get a context."""

    def install_gpus(*gpus):
        opened = set()

        def open_context(device):
            if gpus[device.index].fault:
                raise RuntimeError(gpus[device.index].fault)
            opened.add(device.index)
            return gpus[device.index].free, 80 * GB

        for name, stand_in in {
            "init": lambda: None,
            "device_count": lambda: len(gpus),
            "get_device_properties": lambda d: SimpleNamespace(uuid=d.index, total_memory=80 * GB),
            "memory_reserved": lambda _: 0,
            "memory_allocated": lambda _: 0,
            "mem_get_info": open_context,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        for name, stand_in in {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "DeviceGetHandleByUUID": lambda uuid: gpus[int(uuid.removeprefix("GPU-"))],
            "DeviceGetComputeMode": lambda handle: handle.mode,
            "DeviceGetComputeRunningProcesses": lambda h: [SimpleNamespace(pid=pid) for pid in h.holders],
            "DeviceGetMemoryInfo": lambda handle: handle,
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", stand_in)
        monkeypatch.setattr(torch, "ones", lambda _, device: torch.tensor(open_context(device)[0]))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(streaming, "is_supported", lambda: False)
        free = memory.get_free_bytes
        monkeypatch.setattr(memory, "get_free_bytes", lambda d: 64 * GB if d.type == "cpu" else free(d))
        return opened

    return install_gpus


def claim_devices(half_dtype=torch.bfloat16, size=FOUR_BILLION, **settings):
    placement = DeviceSelector(ModelSpec("m", **settings), size).acquire_devices(half_dtype)
    return ",".join(map(str, placement.free_memory)), placement.dtype.itemsize * 8


EXCLUSIVE = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS


@pytest.mark.parametrize(
    ("gpus", "chosen"),
    [
        ([make_gpu(30), make_gpu(0.1, fault="out of memory"), make_gpu(40)], ("cuda:2", 16)),
        ([make_gpu(70, EXCLUSIVE, holders=[1]), make_gpu(30, EXCLUSIVE)], ("cuda:1", 16)),
        ([make_gpu(70, pynvml.NVML_COMPUTEMODE_PROHIBITED), make_gpu(30)], ("cuda:1", 16)),
        ([make_gpu(70, fault="CUDA error: device busy"), make_gpu(30), make_gpu(20)], ("cuda:1", 16)),
        ([make_gpu(15), make_gpu(16), make_gpu(15)], ("cuda:1", 16)),
        ([make_gpu(7), make_gpu(2), make_gpu(8)], ("cuda:2,cuda:0", 16)),
        ([make_gpu(1), make_gpu(2)], ("cpu", 32)),
    ],
)
def test_only_the_chosen_gpus_are_opened(gpus, chosen, install_devices):
    opened = install_devices(*gpus)
    assert claim_devices() == chosen
    assert {f"cuda:{index}" for index in opened} == set(chosen[0].split(",")) - {"cpu"}


def test_an_old_driver_means_the_cpu_unless_a_gpu_was_asked_for(install_devices, monkeypatch):
    install_devices(make_gpu(80))
    old = RuntimeError("The NVIDIA driver on your system is too old. Please update it.")
    monkeypatch.setattr(torch.cuda, "init", lambda: raise_error(old))
    assert claim_devices() == ("cpu", 32)
    with pytest.raises(UserError, match=r"cuda:0 cannot be used \(.* too old\). Choose another"):
        claim_devices(device="cuda")


def test_with_no_management_library_gpus_are_tried_in_turn(install_devices, monkeypatch):
    opened = install_devices(make_gpu(0, fault="out of memory"), make_gpu(30), make_gpu(40))
    absent = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: raise_error(absent))
    assert (claim_devices(), opened) == (("cuda:1", 16), {1})


def test_weights_are_rounded_only_when_asked(install_devices):
    install_devices(make_gpu(15), make_gpu(14))
    assert claim_devices(half_dtype=None) == ("cuda:0,cuda:1", 32)
    assert claim_devices(half_dtype=torch.float16, size=ModelSize(GB)) == ("cuda:0", 32)
    assert claim_devices(half_dtype=None, weights="16") == ("cuda:0", 16)
    assert claim_devices(size=ModelSize(4 * GB, float32_parameters=3 * GB))[0] == "cuda:0,cuda:1"
    with pytest.raises(UserError, match=r"needs 18.4 GB in float32 .* cuda:1 has 13.5 GB free"):
        claim_devices(half_dtype=None, device="cuda:1")


def test_a_cpu_that_can_stream_them_keeps_sixteen_bit_weights(install_devices, monkeypatch):
    install_devices()
    monkeypatch.setattr(streaming, "is_supported", lambda: True)
    assert claim_devices() == ("cpu", 16)
    assert claim_devices(half_dtype=None) == claim_devices(weights="32") == ("cpu", 32)


class OnGpu(torch.Tensor):
    is_cpu = False


def test_a_gpu_is_waited_for_before_much_is_queued(monkeypatch):
    monkeypatch.setattr(linear, "_MAX_QUEUED_WORK", 2**16)
    queued, kernel = [0], linear._run_kernel

    def launch_kernel(x, weight, bias=None):
        queued[-1] += len(x) * weight.numel()
        return kernel(x, weight, bias)

    monkeypatch.setattr(linear, "_run_kernel", launch_kernel)
    monkeypatch.setattr(OnGpu, "item", lambda _: queued.append(0), raising=False)
    weight = torch.randn(8, 8).as_subclass(OnGpu)
    for _ in range(100):
        linear.compute_product(weight[:1], weight)
    assert max(queued) == 8 * weight.numel()

    x, weight = (torch.randn(n, 64).as_subclass(OnGpu) for n in (200, 64))
    for tensor in (weight, weight.t()):
        torch.testing.assert_close(linear.compute_product(x, tensor), x @ tensor.t(), atol=1e-4, rtol=0)
    assert max(queued) <= 2**16


def test_a_backward_pass_pauses_on_the_callers_thread():
    x, threaded = torch.ones(1, 4, requires_grad=True), []
    y = linear.apply_linear(torch.eye(4), None, x).sum()
    with hook_dispatch.use_pause_callback(lambda: threaded.append(torch.autograd.is_multithreading_enabled())):
        y.backward()
    assert threaded == [False]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_backward_pass_keeps_no_widened_expert(family, tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "_CPU_BLOCK_SIZE", 500)
    tiny.build_model(tmp_path, family, torch.bfloat16, moe_intermediate_size=48)

    def compute_gradient(weights):
        model, kept = load_model(tmp_path, weights=weights).structure.model, []
        embedded = model.get_input_embeddings()(torch.tensor([IDS[:3]])).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            logit = model(inputs_embeds=embedded).logits[0, -1, 0]
        return torch.autograd.grad(logit, embedded)[0], max(tensor.numel() for tensor in kept)

    (wide, _), (narrow, largest) = compute_gradient("32"), compute_gradient("16")
    assert largest < 32 * 48
    torch.testing.assert_close(narrow, wide, atol=1e-4, rtol=1e-4)


def test_a_family_that_reads_its_sixteen_bit_weights_directly_sees_float32(tmp_path):
    tiny.build_model(tmp_path, "mamba", torch.bfloat16)
    reference, model = (
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    patch_modules(model)
    torch.testing.assert_close(compute_logits(model), compute_logits(reference), atol=5e-5, rtol=0)


def test_installed_kernels_serve_the_caller_and_not_us(tmp_path, monkeypatch, capsys):
    argv = ["report", "--model", tiny.build_model(tmp_path, "qwen3_5_text"), "--text", TEXT]
    expected = run_json_command(capsys, *argv)["units"]
    package = ModuleType("fast_kernels")
    package.rule = lambda *_: "the package's"
    monkeypatch.setitem(sys.modules, "fast_kernels", package)
    for name in ("torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"):
        own = getattr(modeling_qwen3_5, name)
        replaced = use_kernel_func_from_hub_with_fallback("rule", "fast_kernels")(
            lambda *args, own=own, **kwargs: own(*args, **kwargs)
        )
        monkeypatch.setattr(modeling_qwen3_5, name, replaced)
    with precision.use_exact_arithmetic():
        assert run_json_command(capsys, *argv)["units"] == expected
    assert modeling_qwen3_5.torch_recurrent_gated_delta_rule() == "the package's"


def test_running_out_of_memory_shrinks_batches_and_then_is_a_message(tiny_model, monkeypatch):
    run, outputs = (
        start_exploration(create_engine(tiny_model), text=TEXT, options=NAMES),
        incremental.IncrementalRunner.compute_outputs,
    )
    sweep = measurements.build_sweep_query(run.live.snapshot, KINDS, 2, False)
    expected = run.worker.core.run_query(sweep)

    def set_row_limit(rows):
        def compute_limited_outputs(self, base, batch):
            if len(batch) > rows:
                raise torch.OutOfMemoryError
            return outputs(self, base, batch)

        monkeypatch.setattr(incremental.IncrementalRunner, "compute_outputs", compute_limited_outputs)

    set_row_limit(0)
    with pytest.raises(UserError, match="Memory ran out"):
        run.worker.core.run_query(sweep)
    set_row_limit(5)
    assert run.worker.core.run_query(sweep) == pytest.approx(expected, abs=1e-5, nan_ok=True)
