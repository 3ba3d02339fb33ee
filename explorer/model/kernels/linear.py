"""Matrix products of activations and weights, for every linear layer.

Arithmetic is float32 for any weight dtype. 16-bit weights are upcast as they are read, or one block
at a time, or multiplied on a GPU by activations that are split into 16-bit terms. These are
exact, so the weights take half the memory and change no result. Weights are
frozen: the backward pass needs only the input's gradient and saves nothing.
"""

import platform
import threading
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from explorer.model.interventions import hook_dispatch
from explorer.model.kernels import streaming

# On x86, oneDNN's float32 product is up to three times as fast as torch's default.
_IS_X86 = platform.machine() in ("x86_64", "AMD64")
HAS_ONEDNN = _IS_X86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_onednn_linear = torch.ops.mkldnn._linear_pointwise.default if HAS_ONEDNN else None

# Elements upcast at once: on a CPU, few enough to stay in its cache.
_CPU_BLOCK_SIZE = 2**22
_GPU_BLOCK_SIZE = 2**26

# GPU kernels run asynchronously, and a preempting task would wait for all queued ones.
# So synchronize after this many multiplications (a few milliseconds) or this many products.
_MAX_QUEUED_WORK = 2**35
_MAX_QUEUED_PRODUCTS = 8
_SPLIT_TERM_COUNT = 3
_MIN_COST_ROWS = 32  # fewer take as long, since reading the weights is then the cost


def get_weight(module: Any) -> Tensor:
    """Return the weight of the linear `module` as outputs × inputs, in its stored dtype."""
    weight = module._parameters["weight"]  # the attribute may be a float32 proxy
    return weight.t() if isinstance(module, Conv1D) else weight


def is_linear(module: nn.Module | None) -> bool:
    return type(module) in (nn.Linear, Conv1D)


def is_large(weight: Tensor) -> bool:
    """Return whether `weight` is too large to keep a float32 copy of."""
    return weight.numel() > _CPU_BLOCK_SIZE // 4


def split_weight(weight: Tensor, rows: int = 1) -> tuple[Tensor, ...]:
    """Split `weight` into row blocks that are small enough to upcast.

    On a GPU they are also small enough to multiply quickly by `rows` input rows.
    """
    size = _CPU_BLOCK_SIZE if weight.is_cpu else min(_GPU_BLOCK_SIZE, _MAX_QUEUED_WORK // max(1, rows))
    return weight.split(max(1, size // weight.shape[1]))


def compute_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, outside autograd."""
    rows = x.numel() // weight.shape[1]
    if weight.dtype == torch.float32 and (weight.is_cpu or rows * weight.numel() <= _MAX_QUEUED_WORK):
        _allow_preemption(x, weight)
        return _run_kernel(x, weight, bias)
    if streaming.is_applicable(x, weight):
        _allow_preemption(x, weight)
        result = streaming.compute_product(x, weight)
    elif weight.is_contiguous():
        pieces = [_multiply_block(x, block) for block in split_weight(weight, rows)]
        result = torch.cat(pieces, dim=-1) if len(pieces) > 1 else pieces[0]
    else:  # a transposed view: follow its memory, and add up the parts
        blocks = split_weight(weight.t(), rows)
        parts = zip(x.split(len(blocks[0]), dim=-1), blocks, strict=True)
        result = reduce(Tensor.add_, (_multiply_block(part, block.t()) for part, block in parts))
    return result if bias is None else result.add_(bias)


def _multiply_block(x: Tensor, block: Tensor) -> Tensor:
    _allow_preemption(x, block)
    if block.dtype == torch.bfloat16 and _has_tensor_cores(block.device):
        return multiply_split_terms(x, block)
    return _run_kernel(x, _upcast_block(block) if block.is_contiguous() else _upcast_block(block.t()).t())


@cache
def _has_tensor_cores(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 matrices, with float32 sums."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def multiply_split_terms(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` for a bfloat16 `weight`. Three bfloat16 terms hold all 24 bits of a float32 `x`."""
    remainder = x.reshape(-1, x.shape[-1])
    terms = remainder.new_empty(_SPLIT_TERM_COUNT, *remainder.shape, dtype=torch.bfloat16)
    for term in terms[:-1]:
        remainder = remainder - term.copy_(remainder)
    terms[-1] = remainder
    products = torch.mm(terms.flatten(0, 1), weight.t(), out_dtype=torch.float32)
    return products.view(_SPLIT_TERM_COUNT, *x.shape[:-1], len(weight)).sum(0)


class _ThreadState(threading.local):
    queued = 0  # multiplications sent to a GPU since the last synchronization
    scratch = torch.empty(0, dtype=torch.float32, device="cpu")


_thread = _ThreadState()


def _allow_preemption(x: Tensor, weight: Tensor) -> None:
    if not weight.is_cpu and x.numel():
        work = max(_MIN_COST_ROWS, x.numel() // x.shape[-1]) * weight.numel()
        work = max(work, _MAX_QUEUED_WORK // _MAX_QUEUED_PRODUCTS)
        if _thread.queued + work > _MAX_QUEUED_WORK:
            x[(0,) * x.ndim].item()  # synchronizes, on any device type
            _thread.queued = 0
        _thread.queued += work
    hook_dispatch.pause.get()()


def apply_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if not weight.is_cpu:
        x = x.to(weight.device)
    if x.requires_grad and torch.is_grad_enabled():
        return _FrozenLinear.apply(x, weight, bias)
    return compute_product(x, weight, bias)


def _upcast_block(block: Tensor) -> Tensor:
    """Return `block` as float32. The result is valid only until the next call.

    On a CPU it reuses a scratch buffer, since allocation would cost more than the copy.
    """
    if not block.is_cpu or block.numel() > _CPU_BLOCK_SIZE:
        return block.float()
    if len(_thread.scratch) < block.numel():
        _thread.scratch = _thread.scratch.new_empty(_CPU_BLOCK_SIZE)
    return _thread.scratch[: block.numel()].view(block.shape).copy_(block)


def _run_kernel(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _onednn_linear is None or not x.is_cpu:
        return nn.functional.linear(x, weight, bias)
    inputs = weight.shape[1]
    if x.numel() == inputs and weight.stride() == (1, len(weight)):
        # One row is bound by memory bandwidth, and a weighted sum of rows streams fastest.
        rows, bags = _get_bag_indices(inputs)
        sums = torch.embedding_bag(weight.t(), rows, bags, False, 0, False, x.reshape(-1))[0]
        result = sums.sum(0).view(*x.shape[:-1], -1)
        return result if bias is None else result.add_(bias)
    return _onednn_linear(x, weight, bias, "none", [], "")


@cache
def _get_bag_indices(rows: int) -> tuple[Tensor, Tensor]:
    """Return all row indices, and the offset at which each thread's rows start."""
    threads = torch.get_num_threads()
    return torch.arange(rows), torch.arange(threads) * rows // threads


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return compute_product(x, weight, bias).data  # not a view, which a model could not write to

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return compute_product(gradient, context.weight.t()), None, None


def store_column_major(weight: Tensor) -> None:
    """Convert `weight` to column-major order in place, which is faster for few input rows."""
    if HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous():
        weight.data = weight.data.view(weight.shape[::-1]).copy_(weight.data.clone().t()).t()
