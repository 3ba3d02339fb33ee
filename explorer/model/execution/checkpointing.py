"""Two forms of gradient checkpointing, for gradients over many tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from explorer.model import memory
from explorer.model.interventions import hook_dispatch
from explorer.model.interventions.hook_dispatch import Handlers
from explorer.model.structure.discovery import ModelStructure

_Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]  # a block, and its further arguments

_BLOCK_BYTES = 160  # that a block saves for its backward pass, per residual element
_ACTIVATION_BUDGET_BYTES = 2**30
_ACTIVATION_BUDGET_FRACTION = 1 / 16  # of the free memory, if that is more


def estimate_block_bytes(structure: ModelStructure, tokens: int) -> int:
    return tokens * structure.width * _BLOCK_BYTES


def count_recomputed_blocks(structure: ModelStructure, tokens: int) -> int:
    """Return how many of the lowest blocks must recompute their activations.

    `tokens` is the total over all batch rows.
    """
    blocks, per_block = len(structure.blocks), estimate_block_bytes(structure, tokens)
    if blocks * per_block <= _ACTIVATION_BUDGET_BYTES:
        return 0
    budget = max(_ACTIVATION_BUDGET_BYTES, _ACTIVATION_BUDGET_FRACTION * memory.get_free_bytes(structure.device))
    return max(0, blocks - int(budget // per_block))


def run_checkpointed(function: Callable[..., Any], handlers: Handlers, *args: Any, **kwargs: Any) -> Any:
    """Run `function` in the forward pass, and again just before its backward pass."""

    def run_with_hooks(*inputs: Any) -> Any:
        memory.release_freed_memory()
        pause = partial(_pause_outside_checkpoint, hook_dispatch.pause.get())
        # These are also in force when the backward pass recomputes the block.
        with hook_dispatch.use_hooks(handlers), hook_dispatch.use_pause_callback(pause):
            return function(*inputs, **kwargs)

    return checkpoint(run_with_hooks, *args, use_reentrant=False)


def build_checkpoint_hooks(blocks: list[nn.Module], handlers: Handlers) -> Handlers:
    return {block: partial(_run_checkpointed_block, block, handlers) for block in blocks}


def build_deferred_hooks(
    blocks: list[nn.Module], handlers: Handlers, block_inputs: dict[int, Tensor], gates: Mapping[int, Sequence[Tensor]]
) -> Handlers:
    """Return hooks that use the cached `block_inputs` to run each block at most once.

    The blocks between two cached layers are deferred to the backward pass, which may end above
    them. Only their inputs and each layer's `gates` receive gradients.
    """
    pending: list[_Call] = []

    def defer_block(layer: int, _: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        pending.append((blocks[layer], args, kwargs))
        if layer + 1 not in block_inputs:
            return hidden
        calls, pending[:] = list(pending), []
        values = (value for _, args, kwargs in calls for value in (*args, *kwargs.values()))
        grad_inputs = {value for value in values if isinstance(value, Tensor) and value.requires_grad}
        grad_inputs.update(*(gates.get(layer - offset, ()) for offset in range(len(calls))))
        return _DeferredBlocks.apply(
            partial(_run_blocks, calls, handlers), block_inputs[layer + 1], hidden, *grad_inputs
        )

    return {blocks[layer]: partial(defer_block, layer) for layer in range(max(block_inputs))}


class _DeferredBlocks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[..., Tensor], output: Tensor, *inputs: Tensor) -> Tensor:
        context.run, context.inputs = run, inputs
        return output[None].clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *others = context.inputs
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            output = context.run(hidden)
        gradients = torch.autograd.grad(output, [hidden, *others], gradient.to(output), allow_unused=True)
        return None, None, *gradients


def _run_blocks(calls: list[_Call], handlers: Handlers, hidden: Tensor) -> Tensor:
    memory.release_freed_memory()
    with hook_dispatch.use_hooks(handlers):
        for block, args, kwargs in calls:
            hidden = block.forward(hidden, *args, **kwargs)
    return hidden


def _run_checkpointed_block(block: nn.Module, handlers: Handlers, _: Any, *args: Any, **kwargs: Any) -> Any:
    return run_checkpointed(block.forward, handlers, *args, **kwargs)


def _pause_outside_checkpoint(pause: Callable[[], None]) -> None:
    """Call `pause` so that a preempting task's saved tensors bypass this checkpoint."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        pause()
