"""The prepared step of a whole model: it binds tensors to the blocks' contexts, and runs their programs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from explorer.core.units import Kind
from explorer.model.execution import kv_cache
from explorer.model.execution.prefill import BlockCall
from explorer.model.interventions.batch import Batch
from explorer.model.prepared import instructions as isa
from explorer.model.prepared.program import Program
from explorer.model.prepared.tracer import UnsupportedBlockError, iter_leaves


class Interpreter(Protocol):
    def run_programs(self, contexts: np.ndarray, first_layer: int, token_count: int) -> None:
        """Run the programs from `first_layer` on. `contexts` has an entry for every block."""


class Contexts(NamedTuple):
    """The blocks' contexts, and the tensors whose addresses they hold."""

    table: np.ndarray
    tensors: list[Tensor]

    def copy_contexts(self) -> "Contexts":
        return Contexts(self.table.copy(), list(self.tensors))

    def bind_layers(self, space: int, tensor: Tensor, layers: slice | Sequence[int]) -> None:
        """Bind `tensor`, which is `layers` × tokens × …, to `space`."""
        offsets = np.arange(len(tensor)) * (tensor.stride(0) * tensor.itemsize)
        self.table[layers, isa.ADDRESSES, space] = tensor.data_ptr() + offsets
        self.table[layers, isa.TOKEN_STRIDES, space] = tensor.stride(1)
        self.tensors.append(tensor)


class StepOutputs(NamedTuple):
    activations: Tensor  # layers × tokens × (unedited, edited) × the columns of all hook points
    weights: Tensor  # layers × tokens × heads × all tokens


class PreparedStep:
    def __init__(self, programs: list[Program], interpreter: Interpreter) -> None:
        self.shape, self._programs, self._interpreter = programs[0].shape, programs, interpreter
        self.extra_outputs = {site: extra for program in programs for site, extra in program.extra_outputs.items()}
        self._scratch_size = max(program.scratch_size for program in programs)
        self._no_edits = np.repeat(np.array([[1], [0]], np.float32), self.shape.width, axis=1)
        no_edits = torch.from_numpy(self._no_edits).to(programs[0].constants.device)
        self._contexts = Contexts(np.zeros((len(programs), isa.CONTEXT_ROWS, isa.SPACE_COUNT), np.int64), [])
        self._contexts.table[:, isa.ADDRESSES, isa.CONSTANTS] = [program.constants.data_ptr() for program in programs]
        self._contexts.bind_layers(isa.EDITS, no_edits.expand(1, isa.MAX_TOKENS, -1, -1), slice(None))

    @staticmethod
    def can_run(batch: Batch) -> bool:
        return batch.size == 1 and 0 < len(batch.tokens) <= isa.MAX_TOKENS and batch.get_knockout_query() is None

    def bind_prefix(self, cache: kv_cache.Cache, length: int) -> Contexts:
        """Return contexts that read the first `length` tokens of the one-row `cache`."""
        contexts = self._contexts.copy_contexts()
        contexts.table[:, isa.SCALARS, isa.PREFIX_LENGTH] = length
        for space, name in ((isa.PREFIX_KEYS, "keys"), (isa.PREFIX_VALUES, "values")) if length else ():
            tensors = [x if x.stride(3) == 1 else x.contiguous() for x in (getattr(y, name) for y in cache.layers)]
            contexts.table[:, : isa.SCALARS, space] = [(x.data_ptr(), x.stride(2), x.stride(1)) for x in tensors]
            contexts.tensors.extend(tensors)
        return contexts

    def bind_arguments(self, contexts: Contexts, calls: Sequence[BlockCall], token_count: int) -> Contexts:
        """Return a copy of `contexts` with the blocks' arguments for a step's tokens."""
        contexts, layers_by_tensor = contexts.copy_contexts(), dict[tuple[int, Tensor], list[int]]()
        for layer, (program, call) in enumerate(zip(self._programs, calls, strict=True)):
            leaves = list(iter_leaves(*call))
            for space, index in program.argument_indices.items():
                if leaves[index] is not None:
                    layers_by_tensor.setdefault((space, leaves[index]), []).append(layer)
        for (space, tensor), layers in layers_by_tensor.items():
            rows, dtype = (tensor[0], torch.bool) if space == isa.MASK else (tensor, torch.float32)
            if (rows.shape[:2], rows.dtype) != ((1, token_count), dtype):  # the interpreters check no bounds
                raise UnsupportedBlockError(f"a {rows.dtype} argument of shape {rows.shape} has no row for each token")
            contexts.bind_layers(space, rows.contiguous(), layers)
        return contexts

    def create_key_buffer(self, capacity: int) -> Tensor:
        """Return uninitialized (keys, values) × layers × `capacity` tokens × heads × features."""
        return self._programs[0].constants.new_empty(2, len(self._programs), capacity, *self.shape.key_shape)

    def get_residuals(self, outputs: StepOutputs) -> Tensor:
        """Return each block's output, layers × tokens × width."""
        return outputs.activations[:, :, 1, self.shape.columns[Kind.RESID]]

    def run_blocks(
        self, contexts: Contexts, batch: Batch, hidden: Tensor, first_layer: int, keys: Tensor | None = None
    ) -> StepOutputs:
        """Run the blocks from `first_layer` on, on the input `hidden`, for the tokens of `batch`.

        `keys` is a view of a key buffer, from the step's first token on. If it is given, the tokens between the
        prefix and the step must be in that buffer, and only the last layer's attention weights are returned.
        """
        contexts, shape, token_count = contexts.copy_contexts(), self.shape, len(batch.tokens)
        layers, layer_count = slice(first_layer, None), len(self._programs) - first_layer
        outputs = StepOutputs(
            hidden.new_empty(layer_count, token_count, 2, shape.width),
            hidden.new_empty(layer_count if keys is None else 1, token_count, shape.heads, batch.tokens.stop),
        )
        keys = self.create_key_buffer(token_count) if keys is None else keys
        contexts.table[:, isa.SCALARS, isa.POSITION] = batch.tokens.start
        contexts.bind_layers(isa.SCRATCH, hidden.new_empty(1, token_count, self._scratch_size), layers)
        contexts.bind_layers(isa.INPUT, hidden.contiguous(), [first_layer])
        contexts.bind_layers(isa.INPUT, self.get_residuals(outputs)[:-1], slice(first_layer + 1, None))
        contexts.bind_layers(isa.ACTIVATIONS, outputs.activations, layers)
        contexts.bind_layers(isa.WEIGHTS, outputs.weights, layers)
        contexts.bind_layers(isa.KEYS, keys[0], slice(None))
        contexts.bind_layers(isa.VALUES, keys[1], slice(None))
        if edited_layers := sorted({layer for layer, _ in batch.sites if layer >= first_layer}):
            edits = torch.from_numpy(self._build_edits(batch, edited_layers))
            contexts.bind_layers(isa.EDITS, edits.to(hidden.device, non_blocking=True), edited_layers)
        self._interpreter.run_programs(contexts.table, first_layer, token_count)
        return outputs

    def _build_edits(self, batch: Batch, layers: list[int]) -> np.ndarray:
        """Return `layers` × tokens × (factors, offsets) × the columns of all hook points."""
        edits = np.tile(self._no_edits, (len(layers), len(batch.tokens), 1, 1))
        for layer, kind in (site for site in batch.sites if site[0] in layers):
            factors, offsets = batch.build_affine((layer, kind))
            target = edits[layers.index(layer), :, :, self.shape.columns[kind]]
            target[:, 0] = factors[0, ..., 0].repeat(batch.structure.points[layer, kind].width, axis=1)
            target[:, 1] = offsets[0].reshape(len(target), -1) if offsets.size else 0
        return edits
