"""Identification of a block's attention and MLP from its data flow, not from names.

The residual stream is the path through a block that contains no matrix product. A *branch* is the
outermost module that is off that path and writes to it. So if a module adds the residual itself, or
an MLP has no enclosing module, the branch is the last projection. Attention is the branch that
contains a causal softmax. Anything ambiguous is omitted.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node
from transformers.pytorch_utils import Conv1D

from explorer.model.structure.forward_trace import ModuleCall, find_ancestors

_PRODUCT_PATTERN = re.compile(r"mm|Mm|Linear|Matmul|Convolution")


@dataclass(frozen=True, eq=False)
class Branch:
    call: ModuleCall
    softmaxes: list[Node]  # the causal ones, in it or between it and the linear layers before
    convolves: bool
    upstream_nodes: set[Node]  # the outputs of the branches that it reads
    projection: ModuleCall | None  # the one linear layer from which its output comes


@dataclass(frozen=True)
class Sublayers:
    stream: set[Node]
    branches: list[Branch]
    mixer: Branch | None  # attention, or the recurrence that replaces it
    mlp: Branch | None
    heads: int = 0  # 0 unless each has its own slice of the mixer's projection
    attention: ModuleCall | None = None  # the innermost module around the heads' softmax
    # Added together, they are an MLP that has no module.
    addends: tuple[ModuleCall, ModuleCall] | None = None

    @property
    def has_extra_mixer(self) -> bool:
        """Whether a branch other than the mixer and the MLP also mixes tokens."""
        return any(
            branch.softmaxes or branch.convolves for branch in self.branches if branch not in (self.mixer, self.mlp)
        )

    def adds_constants(self, norms: list[ModuleCall]) -> bool:
        """Whether the block adds anything to the stream that is neither a branch nor in a norm."""
        sums = filter(_is_sum, self.stream.difference(*map(_get_internal_nodes, norms)))
        ends = {branch.call.outputs[0].node for branch in self.branches}
        return any(source is None for node in sums if node not in ends for source, _ in node.next_functions)


def find_sublayers(block: ModuleCall, earlier: set[Node], tokens: int, width: int) -> Sublayers | None:
    """Return the sublayers of `block`, or None if no residual stream runs through it.

    `earlier` contains all autograd nodes that were computed before the block.
    """
    candidates = {call.outputs[0].node: call for call in _find_branch_calls(block)}
    stream = find_ancestors([block.outputs[0].node], lambda node: node in candidates or node in earlier)
    if not stream & _get_input_nodes(block):
        return None
    writers = {
        node: call
        for node, call in candidates.items()
        if node in stream and call.outputs[0].value.numel() == tokens * width
    }
    linears = [call for call in block.walk_calls() if _is_linear(call)]
    branches = [
        _analyze_branch(call, set(writers) - {node}, earlier, linears, tokens) for node, call in writers.items()
    ]
    mixers = [branch for branch in branches if branch.softmaxes]
    if not mixers and branches and (len(branches) > 1 or branches[0].convolves):
        mixers = branches[:1]
    if len(mixers) > 1:
        return Sublayers(stream, branches, None, None)
    mixer = mixers[0] if mixers else None
    later = branches[branches.index(mixer) + 1 :] if mixer else branches
    # A branch parallel to the MLP is a part of it. A branch downstream of it is not.
    parts = [branch for branch in later if later[0].call.outputs[0].node not in branch.upstream_nodes]
    mlp = parts[0] if len(parts) == 1 else None
    addends = _find_summed_calls(block, parts, stream) if len(parts) == 2 else None
    if not (mixer and len(mixer.softmaxes) == 1 and (heads := _count_heads(mixer, tokens))):
        return Sublayers(stream, branches, mixer, mlp, addends=addends)
    enclosing = [
        call for call in block.walk_calls() if mixer.softmaxes[0] in _get_internal_nodes(call) - _get_input_nodes(call)
    ]
    return Sublayers(stream, branches, mixer, mlp, heads, enclosing[-1], addends)


def _find_branch_calls(parent: ModuleCall) -> Iterator[ModuleCall]:
    """Yield the outermost calls whose input reaches their output only via matrix products."""
    for call in parent.children:
        if call.inputs and call.outputs:
            size = call.outputs[0].value.numel()  # a smaller input, such as routing weights, is no stream
            streams = {tensor.node for tensor in call.inputs if tensor.value.numel() >= size}
            if _get_internal_nodes(call, up_to_products=True) & streams:
                yield from _find_branch_calls(call)
            else:
                yield call


def _get_internal_nodes(call: ModuleCall, up_to_products: bool = False) -> set[Node]:
    input_nodes = _get_input_nodes(call)
    return find_ancestors(
        [tensor.node for tensor in call.outputs[:1]],
        lambda node: node in input_nodes or (up_to_products and _is_product(node)),
    )


def _is_product(node: Node) -> bool:
    """Return whether `node` is a matrix product or a kernel with a custom backward pass."""
    return isinstance(node, BackwardCFunction) or bool(_PRODUCT_PATTERN.search(node.name()))


def _is_linear(call: ModuleCall) -> bool:
    return isinstance(call.module, nn.Linear | Conv1D) and bool(call.inputs and call.outputs)


def _analyze_branch(
    call: ModuleCall, others: set[Node], earlier: set[Node], linears: list[ModuleCall], tokens: int
) -> Branch:
    output, subcalls = call.outputs[0].node, set(call.walk_calls())
    sources = find_ancestors([output], lambda node: node in others or node in earlier)
    bounds = others | {linear.outputs[0].node for linear in linears if linear not in subcalls}
    nodes = find_ancestors([output], lambda node: node in bounds or node in earlier) - bounds - earlier
    last = set(filter(_is_product, find_ancestors([output], _is_product)))
    sole = (
        linear
        for linear in linears
        if linear in subcalls and last <= _get_internal_nodes(linear) - _get_input_nodes(linear)
    )
    softmaxes = [node for node in nodes if _is_causal_softmax(node, tokens)]
    convolves = any("Convolution" in node.name() for node in nodes)
    return Branch(call, softmaxes, convolves, sources & others, next(sole, None))


def _get_input_nodes(call: ModuleCall) -> set[Node]:
    return {tensor.node for tensor in call.inputs}


def _find_summed_calls(
    block: ModuleCall, parts: list[Branch], stream: set[Node]
) -> tuple[ModuleCall, ModuleCall] | None:
    """Return the two calls whose outputs are added to join the branches `parts`, or None.

    Each is the branch itself or a norm after it.
    """
    ends = [part.call for part in parts]
    for call in block.walk_calls():
        for index, end in enumerate(ends):
            if call.outputs and end.outputs[0].node in find_ancestors(_get_input_nodes(call), _is_not_view):
                ends[index] = call
    expected = {end.outputs[0].node for end in ends}
    sums = filter(_is_sum, stream)
    joined = any({source for source, _ in node.next_functions} == expected for node in sums)
    return (ends[0], ends[1]) if joined else None


def _is_sum(node: Node) -> bool:
    return node.name().startswith("AddBackward")


def _is_not_view(node: Node) -> bool:
    return "View" not in node.name()


def _get_softmax_weights(softmax: Node) -> Tensor:
    return softmax._saved_result  # type: ignore[attr-defined]


def _is_causal_softmax(node: Node, tokens: int) -> bool:
    """Return whether `node` is a softmax with a causal mask, which a router's lacks."""
    if not node.name().startswith("Softmax"):
        return False
    weights = _get_softmax_weights(node)
    square = weights.ndim > 2 and weights.shape[-2] == tokens <= weights.shape[-1]
    return square and not weights[..., :tokens].triu(1).any()


def _count_heads(branch: Branch, tokens: int) -> int:
    """Return the head count if the projection's input is the concatenated heads, else 0."""
    (softmax,) = branch.softmaxes
    weights = _get_softmax_weights(softmax)
    heads = weights.shape[:-2].numel()
    if branch.projection is None or weights.shape[-1] > tokens + 1:  # one more may be a sink
        return 0
    mixed = branch.projection.inputs[0]
    if mixed.value.shape[-1] % heads or mixed.value.shape[:-1].numel() != tokens:
        return 0
    head = min(1, heads - 1)
    head_mask = torch.zeros_like(mixed.value, memory_format=torch.contiguous_format)
    head_mask.unflatten(-1, (heads, -1))[..., head, :] = 1
    (gradient,) = torch.autograd.grad(mixed.original, GradientEdge(softmax, 0), head_mask, retain_graph=True)
    gradient_norms = gradient.reshape(heads, -1).norm(dim=1)
    return heads if gradient_norms[head] == gradient_norms.max() else 0
