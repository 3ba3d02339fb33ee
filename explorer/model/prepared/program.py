"""A block's program, derived by running the block itself on one token under the tracer."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from explorer.core.units import Kind, Site
from explorer.model.execution import kv_cache
from explorer.model.execution.prefill import BlockCall, PrefillRunner
from explorer.model.interventions import hooks
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.hook_dispatch import Handlers, use_hooks
from explorer.model.interventions.hooks import ActivationObserver
from explorer.model.kernels import attention, key_centering
from explorer.model.kernels.linear import get_weight, is_linear
from explorer.model.prepared import instructions as isa
from explorer.model.prepared.instructions import Instruction
from explorer.model.prepared.tracer import Tracer, UnsupportedBlockError, iter_leaves
from explorer.model.structure.discovery import ModelStructure


@dataclass(frozen=True)
class BlockShape:
    """What all blocks must have in common."""

    columns: dict[Kind, slice]  # of each hook point, in either half of ACTIVATIONS and EDITS
    heads: int
    key_shape: tuple[int, int]  # key-value heads, and the width of each

    @property
    def width(self) -> int:
        return max(columns.stop for columns in self.columns.values())


@dataclass(frozen=True)
class Program:
    instructions: list[Instruction]
    weights: list[Tensor]  # outputs × inputs
    constants: Tensor
    scratch_size: int
    argument_indices: dict[int, int]  # by space, the index among the leaves of the block's arguments
    shape: BlockShape
    extra_outputs: dict[Site, tuple[Any, ...] | None]


def trace_blocks(prefill: PrefillRunner) -> list[Program]:
    """Return each block's program, or raise `UnsupportedBlockError`."""
    structure = prefill.structure
    if not (prefill.can_skip_blocks and structure.dataflow.stream.is_canonical):
        raise UnsupportedBlockError("a block has state other than its own keys and values, or several streams")
    if any(parameter.device != structure.device for parameter in structure.decoder.parameters()):
        raise UnsupportedBlockError("the blocks are on several devices")
    cache = kv_cache.create_cache(structure.config)
    # An explicit mask shows which argument reaches the attention function.
    mask = np.ones((1, 1, 1, 1), bool)
    embedded, calls = prefill.record_block_calls([structure.sample_ids[:1]], cache, 1, attention_mask=mask)
    programs = [_BlockTrace(structure, layer).trace_block(embedded, call, cache) for layer, call in enumerate(calls)]
    if any(program.shape != programs[0].shape for program in programs):
        raise UnsupportedBlockError("the blocks differ in their hook points or heads")
    return programs


class _BlockTrace(ActivationObserver):
    """Emits the instructions for hook points, linear layers and attention."""

    def __init__(self, structure: ModelStructure, layer: int) -> None:
        points = {site: point for site, point in structure.points.items() if site[0] == layer}
        super().__init__(points)
        stops = list(accumulate(point.count * point.width for point in points.values()))
        self._columns = dict(zip((kind for _, kind in points), map(slice, [0, *stops], stops), strict=False))
        self._structure, self._layer, self._width, self._tracer = structure, layer, stops[-1], Tracer()
        self._weights: list[Tensor] = []
        self._argument_indices: dict[int, int] = {}
        self._leaves: list[Any] = []
        self._cached: list[Tensor] = []
        self._shape: BlockShape | None = None

    def trace_block(self, embedded: Tensor, call: BlockCall, cache: kv_cache.Cache) -> Program:
        structure, tracer, block = self._structure, self._tracer, self._structure.blocks[self._layer]

        def copy_argument(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(copy_argument, value))
            return _TraceCache(self) if value is cache else value.clone() if isinstance(value, Tensor) else value

        args, kwargs = copy_argument(call[0]), {name: copy_argument(value) for name, value in call[1].items()}
        self._leaves = list(iter_leaves(args, kwargs))
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor):
                tracer.bind_tensor(leaf, partial(self._get_argument_space, index))
        overrides: Handlers = {
            **{module: partial(self._emit_linear, module) for module in block.modules() if is_linear(module)},
            attention.KERNEL: self._emit_attention,
        }
        hidden = tracer.bind_tensor(embedded.clone(), isa.INPUT)
        with torch.no_grad(), use_hooks(hooks.build_handlers(Batch(structure, range(1), ()), self, overrides)), tracer:
            block.forward(hidden, *args, **kwargs)
        if self._shape is None or (self._layer, Kind.HEAD) not in self.sites:
            raise UnsupportedBlockError(f"block {self._layer} has no attention heads")
        constants = torch.cat([constant.cpu() for constant in tracer.constants]).to(structure.device)
        return Program(
            tracer.instructions,
            self._weights,
            constants,
            tracer.scratch_size,
            self._argument_indices,
            self._shape,
            self.extra_outputs,
        )

    def on_activation(self, batch: Batch, site: Site, unedited: Tensor) -> Tensor:
        starts = self._columns[site[1]].start, self._columns[site[1]].start + self._width
        before, after = (self._create_tensor(unedited, isa.ACTIVATIONS, start) for start in starts)
        factors, offsets = (self._create_tensor(unedited, isa.EDITS, start) for start in starts)
        self._tracer.emit_map(before, unedited)
        return self._tracer.emit_map(after, unedited, factors, offsets)

    def store_keys(self, key: Tensor, value: Tensor, layer: int) -> None:
        if layer != self._layer or self._cached or key.shape != value.shape:
            raise UnsupportedBlockError(f"block {self._layer} does not cache one key and one value of the same shape")
        self._cached = [key, value]
        for source, space in ((key, isa.KEYS), (value, isa.VALUES)):
            self._tracer.emit_map(self._create_tensor(source, space, 0), source)

    def _create_tensor(self, like: Tensor, space: int, offset: int) -> Tensor:
        return self._tracer.bind_tensor(torch.zeros(like.shape, device=like.device), space, offset)

    def _get_argument_space(self, index: int) -> int:
        spaces = {known: space for space, known in self._argument_indices.items() if space != isa.MASK}
        space = spaces.get(index, isa.ARGUMENTS + len(spaces))
        if space >= isa.SPACE_COUNT or self._leaves[index].shape[:2] != (1, 1):
            raise UnsupportedBlockError(f"argument {index} of block {self._layer} cannot be bound")
        self._argument_indices[space] = index
        return space

    def _emit_linear(self, module: nn.Module, _: Any, x: Tensor) -> Tensor:
        self._weights.append(weight := get_weight(module).detach())
        if x.numel() != weight.shape[1]:
            raise UnsupportedBlockError(f"a linear layer of block {self._layer} takes several rows for one token")
        output, bias = torch.zeros(*x.shape[:-1], len(weight), device=x.device), module._parameters.get("bias")
        shape = 1, *weight.shape
        return self._tracer.emit_vector_instruction(isa.LINEAR, shape, output, x, bias, len(self._weights) - 1)

    def _emit_attention(
        self, _: Any, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        scoring = attention.get_score_config(query, **options)
        is_plain = scoring.is_ordinary and key_centering.get_key_offset(module, query, key, scoring.scaling) is None
        masks = [index for index, leaf in enumerate(self._leaves) if leaf is attention_mask and leaf is not None]
        if self._shape or not (is_plain and masks) or list(map(id, self._cached)) != [id(key), id(value)]:
            raise UnsupportedBlockError(f"the attention of block {self._layer} is not one softmax over its cache")
        (_, heads, _, width), key_heads = query.shape, key.shape[1]
        self._argument_indices[isa.MASK] = masks[0]
        self._shape = BlockShape(self._columns, heads, (key_heads, width))
        output, shape = torch.zeros(1, 1, heads, width, device=query.device), (heads, key_heads, width)
        return self._tracer.emit_vector_instruction(isa.ATTEND, shape, output, query * scoring.scaling, None, -1), None


class _TraceCache:
    """It has no other attribute, so a block that reads its cache's length cannot be traced."""

    def __init__(self, trace: _BlockTrace) -> None:
        self._trace = trace

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._trace.store_keys(key, value, layer_idx)
        return key, value
