"""A model's hook points, discovered by tracing a forward pass.

No model family needs its module names listed here.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from explorer.core.units import KINDS, Kind, Layout, Site, Unit
from explorer.errors import UserError
from explorer.model.kernels.linear import compute_product, get_weight
from explorer.model.structure import module_adapters, norms, sublayers
from explorer.model.structure.forward_trace import ModuleCall, TensorSnapshot, find_ancestors, trace_forward
from explorer.model.structure.module_adapters import Axes
from explorer.model.structure.sublayers import Sublayers

SUBLAYER_OF = {Kind.NEURON: Kind.MLP, Kind.HEAD: Kind.ATTN}

# Seven, so that the axis of tokens is not mistaken for one of streams or experts.
_SAMPLE_IDS = (11, 314, 159, 265, 358, 979, 323)


@dataclass(frozen=True)
class HookPoint:
    """A batch × tokens × features tensor, split into `count` units of `width` features.

    No two hook points share a `module`. It is either `source`, the model's own module, or a port
    that represents it.
    """

    module: nn.Module
    at_input: bool
    count: int
    width: int
    source: nn.Module
    partner: nn.Module | None = None  # whose output is added to the source's


@dataclass
class Dataflow:
    """The hook points and data flow found by tracing one forward pass."""

    logits: Tensor  # tokens × vocabulary, for the sample ids
    residuals: Tensor  # tokens × features, the last block's output
    final_norm: nn.Module | None
    stream: Axes  # of the last block's output
    points: dict[Site, HookPoint] = field(default_factory=dict)
    attentions: dict[int, nn.Module] = field(default_factory=dict)  # around the heads' softmax
    projections: set[Site] = field(default_factory=set)  # whose matrix gives the sublayer's output
    branches: list[nn.Module] = field(default_factory=list)  # that write to the residual stream
    norms: list[nn.Module] = field(default_factory=list)  # outside the branches
    extra_mixer_layers: set[int] = field(default_factory=set)  # with a mixer that is not a unit
    adds_constants: bool = False  # to the stream, beside the branches and the norms' biases
    has_plain_head: bool = False  # whether the logits are the unembedding of the final norm's output
    results: list[Any] = field(default_factory=list)  # the form of each block's result

    def add_block(
        self, layer: int, block: ModuleCall, block_sublayers: Sublayers, call_counts: Counter[nn.Module]
    ) -> None:
        points = {}
        for inner, branch in ((Kind.NEURON, block_sublayers.mlp), (Kind.HEAD, block_sublayers.mixer)):
            # A hook on a shared module would apply at every call.
            if branch is None or call_counts[branch.call.module] > 1:
                continue
            projection = branch.projection
            if projection and (inner is Kind.NEURON or block_sublayers.heads):
                points[inner] = _make_input_point(projection, block_sublayers.heads if inner is Kind.HEAD else None)
                if _is_output_projection(projection, branch.call):
                    self.projections.add((layer, inner))
            points[SUBLAYER_OF[inner]] = _make_output_point(branch.call, branch.call is projection)
        if block_sublayers.addends:
            first, second = (call.module for call in block_sublayers.addends)
            output = block_sublayers.addends[1].outputs[0]
            port = module_adapters.add_sum_port(first, second, _infer_axes(output))
            points[Kind.MLP] = HookPoint(port, False, 1, output.value.shape[-1], second, first)
        if block_sublayers.has_extra_mixer:
            self.extra_mixer_layers.add(layer)
        points[Kind.RESID] = _make_output_point(block, shared=False)
        if any(point.module is not point.source for point in points.values()):
            module_adapters.prepare_block(block.module, _infer_axes(block.inputs[0]))
        self.points.update({(layer, kind): points[kind] for kind in KINDS if kind in points})
        if block_sublayers.attention:
            self.attentions[layer] = block_sublayers.attention.module
        self.branches += [branch.call.module for branch in block_sublayers.branches]
        inside = {call for branch in block_sublayers.branches for call in branch.call.walk_calls()}
        outside = [call for call in block.walk_calls() if call not in inside and norms.is_norm(call)]
        self.norms += [call.module for call in outside]
        self.adds_constants |= block_sublayers.adds_constants(outside)
        self.results.append(_strip_tensors(block.result))


class ModelStructure:
    """A model's blocks, embeddings and hook points.

    The constructor only inspects modules. The model first runs when the hook points are accessed.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        self.embedding: nn.Module = model.get_input_embeddings()
        self.unembedding: nn.Module = model.get_output_embeddings()
        self.decoder, self.blocks = _find_decoder(model, self.embedding)
        self.width: int = self.config.hidden_size
        self.device = next(self.embedding.parameters()).device
        rope = getattr(self.config, "rope_parameters", None) or {}
        # LongRoPE encodes every position differently once the sequence exceeds this length.
        self.rope_switch: int | None = (
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
        )

    @cached_property
    def sample_ids(self) -> list[int]:
        return [token % self.config.vocab_size for token in _SAMPLE_IDS]

    @cached_property
    def points(self) -> dict[Site, HookPoint]:
        return self.dataflow.points

    def get_columns(self, unit: Unit) -> slice:
        """Return the slice of `unit` within the features of its hook point."""
        width = self.points[unit.site].width
        return slice(unit.index * width, (unit.index + 1) * width)

    @cached_property
    def layout(self) -> Layout:
        def count_units(layer: int) -> Any:
            points = (self.points.get((layer, kind)) for kind in KINDS)
            return tuple(point.count if point else 0 for point in points)

        return Layout(tuple(map(count_units, range(len(self.blocks)))))

    @cached_property
    def dataflow(self) -> Dataflow:
        root_call = trace_forward(self.model, self.embedding, self.sample_ids)
        calls = [call for call in root_call.walk_calls() if call.module in self.blocks]
        if [call.module for call in calls] != self.blocks:
            raise make_unsupported_error("its blocks do not run once each, in order")
        if not all(call.inputs and call.outputs for call in calls):
            raise make_unsupported_error("no residual stream runs through its blocks")
        last = calls[-1].outputs[0]
        after = (call for call in root_call.walk_calls() if call.inputs and call.inputs[0].node is last.node)
        final_norm = next((call.module for call in after if norms.is_norm(call)), None)
        stream = _infer_axes(last)
        residuals = stream.to_canonical(last.value)[0]
        dataflow = Dataflow(root_call.result.logits[0].detach(), residuals, final_norm, stream)
        dataflow.has_plain_head = _has_plain_head(root_call, final_norm, self.unembedding) and stream.is_canonical
        call_counts = Counter(call.module for call in root_call.walk_calls())
        earlier: set[Node] = set()
        for layer, call in enumerate(calls):
            earlier |= find_ancestors((tensor.node for tensor in call.inputs), earlier.__contains__)
            block_sublayers = sublayers.find_sublayers(call, earlier, len(self.sample_ids), self.width)
            if block_sublayers is None:
                raise make_unsupported_error("no residual stream runs through its blocks")
            dataflow.add_block(layer, call, block_sublayers, call_counts)
        if not dataflow.branches:
            raise make_unsupported_error("no sublayer was found in its blocks")
        return dataflow


def make_unsupported_error(reason: str) -> UserError:
    return UserError(f"This architecture is not supported: {reason}. Choose another model.")


def _find_decoder(model: nn.Module, embedding: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    """Return the smallest submodule with `embedding` and a block list, and that list.

    A vision or audio encoder is either outside that submodule or nested deeper in it.
    """
    name = next(name for name, module in model.named_modules() if module is embedding)
    while name:
        name = name.rpartition(".")[0]
        submodule = model.get_submodule(name)
        ranks = {
            candidate: (-path.count("."), len(list(candidate.parameters())))
            for path, candidate in submodule.named_modules()
            if isinstance(candidate, nn.ModuleList)
        }
        if ranks:
            return submodule, list(max(ranks, key=ranks.__getitem__))
    raise make_unsupported_error("it has no list of blocks")


def _has_plain_head(root_call: ModuleCall, final_norm: nn.Module | None, unembedding: nn.Module) -> bool:
    calls = [call for call in root_call.walk_calls() if call.module in (final_norm, unembedding) and call.by_position]
    if [call.module for call in calls] != [final_norm, unembedding] or not all(c.inputs and c.outputs for c in calls):
        return False
    normed, (logits, *_) = calls[0].outputs[0], calls[1].outputs
    is_on_one_device = len({parameter.device for parameter in root_call.module.parameters()}) == 1
    is_last = logits.node is root_call.result.logits.grad_fn
    return is_on_one_device and is_last and torch.equal(normed.value, calls[1].inputs[0].value)


def _infer_axes(tensor: TensorSnapshot) -> Axes:
    axes = Axes.from_tensor(tensor.value, len(_SAMPLE_IDS))
    if axes is None:
        raise make_unsupported_error("its blocks do not work on one vector for each token")
    return axes


def _make_input_point(call: ModuleCall, count: int | None) -> HookPoint:
    axes, size = _infer_axes(call.inputs[0]), call.inputs[0].value.numel() // len(_SAMPLE_IDS)
    module = (
        call.module if axes.is_canonical and call.by_position else module_adapters.add_input_port(call.module, axes)
    )
    return HookPoint(module, True, count or size, size // (count or size), call.module)


def _make_output_point(call: ModuleCall, shared: bool) -> HookPoint:
    output = call.outputs[0]
    axes = _infer_axes(output)
    is_hookable = axes.is_canonical and isinstance(call.result, Tensor | tuple) and not output.is_overwritten
    module = call.module if is_hookable and not shared else module_adapters.add_output_port(call.module, axes)
    return HookPoint(module, False, 1, output.value.numel() // len(_SAMPLE_IDS), call.module)


def _is_output_projection(projection: ModuleCall, sublayer: ModuleCall) -> bool:
    """Return whether the output of `sublayer` equals the affine map of `projection`."""
    module: Any = projection.module
    projection_input, expected = (
        tensor.value.flatten(0, -2)[-1:] for tensor in (projection.inputs[0], sublayer.outputs[0])
    )
    actual = compute_product(projection_input, get_weight(module), module.bias)
    return actual.shape == expected.shape and bool((actual - expected).norm() <= 1e-4 * expected.norm())


def _strip_tensors(result: Any) -> Any:
    """Return the structure of `result` without its tensors, which would retain the graph."""
    return torch.empty(0) if isinstance(result, Tensor) else type(result)(None for _ in result)
