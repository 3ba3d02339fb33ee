"""Tracing of one forward pass: its tree of module calls and its data flow.

Hooks give the call tree, and the autograd graph gives the data flow between calls.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks

# Activations of a few tokens are smaller than this. A larger tensor is a weight or its upcast copy.
_MAX_SAVED_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class TensorSnapshot:
    """A copy of a tensor at call time, since the model may later modify it in place."""

    value: Tensor
    node: Node
    original: Tensor

    @property
    def is_overwritten(self) -> bool:
        return self.original.grad_fn is not self.node and not torch.equal(self.original, self.value)


@dataclass(eq=False)
class ModuleCall:
    """One module call. `inputs` and `outputs` are the tensors that depend on the embeddings."""

    module: nn.Module
    inputs: list[TensorSnapshot]
    by_position: bool = True  # whether its only argument is a tensor, given without a name
    outputs: list[TensorSnapshot] = field(default_factory=list)
    result: Any = None
    children: list["ModuleCall"] = field(default_factory=list)

    def walk_calls(self) -> Iterator["ModuleCall"]:
        yield self
        for child in self.children:
            yield from child.walk_calls()


def trace_forward(model: nn.Module, embedding: nn.Module, ids: Sequence[int]) -> ModuleCall:
    stack = [ModuleCall(model, [])]

    def on_enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = ModuleCall(module, _snapshot_tensors([*args, *kwargs.values()]), len(args) == 1 and not kwargs)
        stack[-1].children.append(call)
        stack.append(call)

    def on_exit(module: nn.Module, _: Any, result: Any) -> Any:
        if module is embedding:
            result = result.detach().requires_grad_().clone()
        call = stack.pop()
        call.result = result
        call.outputs = _snapshot_tensors(result if isinstance(result, tuple | list) else [result])
        return result

    tokens = torch.tensor([ids], device=next(embedding.parameters()).device)
    with ExitStack() as hooks, torch.enable_grad(), saved_tensors_hooks(_save_if_small, lambda x: x):
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(on_enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(on_exit))
        model(input_ids=tokens, use_cache=False)
    return stack[0].children[0]


def find_ancestors(starts: Iterable[Node], is_boundary: Callable[[Node], bool]) -> set[Node]:
    """Return `starts` and their autograd ancestors, not searching past `is_boundary` nodes."""
    visited, pending = set(), list(starts)
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            if not is_boundary(node):
                pending += [source for source, _ in node.next_functions if source is not None]
    return visited


def is_affine(result: Tensor) -> bool:
    """Return whether `result` has a constant derivative: no node saved a varying tensor."""
    nodes = find_ancestors([result.grad_fn] if result.grad_fn else [], lambda _: False)
    saved = (getattr(node, name) for node in nodes for name in dir(node) if name.startswith("_saved_"))
    return not any(isinstance(value, Tensor) and value.requires_grad for value in saved)


def _snapshot_tensors(values: Iterable[Any]) -> list[TensorSnapshot]:
    tensors = (value for value in values if isinstance(value, Tensor))
    return [TensorSnapshot(tensor.detach().clone(), tensor.grad_fn, tensor) for tensor in tensors if tensor.grad_fn]


def _save_if_small(saved: Tensor) -> Tensor:
    return saved.detach() if saved.numel() <= _MAX_SAVED_ELEMENTS else saved.new_empty(0)
