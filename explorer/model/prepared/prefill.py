"""Prefill that appends a few tokens at a time with the prepared step, without copying the key-value cache."""

from dataclasses import dataclass, replace

from torch import Tensor

from explorer.model.execution import kv_cache
from explorer.model.execution.prefill import PrefillRunner
from explorer.model.execution.prefix_cache import MAX_DRAFT_TOKENS, Prefix, ResidualChunk
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import Plan
from explorer.model.prepared.step import Contexts, PreparedStep
from explorer.model.structure.discovery import ModelStructure

_TAIL_CAPACITY = 128  # tokens


@dataclass
class _Tail:
    """The tokens computed since `base`. They join the prefix cache only when another pass needs it."""

    base: Prefix
    contexts: Contexts
    keys: Tensor  # a key buffer
    residuals: Tensor  # layers × capacity × width
    sequence: Prefix  # the ids and edits of all computed tokens, with no cache
    is_running: bool = False  # a preempting task may publish the tail meanwhile, and must not extend it

    def can_extend(self, target: Prefix, first: int) -> bool:
        base_length, length = len(self.base.ids), len(self.sequence.ids)
        return (
            not self.is_running
            and max(base_length, length - MAX_DRAFT_TOKENS) <= first <= self.sequence.count_reusable_tokens(target)
            and len(target.ids) - base_length <= _TAIL_CAPACITY
        )


class PreparedPrefill(PrefillRunner):
    def __init__(self, structure: ModelStructure) -> None:
        super().__init__(structure)
        self._tail: _Tail | None = None

    def clear_caches(self) -> None:
        super().clear_caches()
        self._tail = None

    def append_tokens(self, step: PreparedStep, plan: Plan, first: int) -> Tensor | None:
        """Return the last block's output from `first` on, or None if `compute_residuals` is needed or faster."""
        length = len(plan.ids)
        batch = Batch(self.structure, range(first, length), plan.edits)
        if not step.can_run(batch):
            return None
        target, tail = self._create_target(plan, length), self._tail
        if not (tail and tail.can_extend(target, first)):
            tail = self._start_tail(step, plan, first)
        if tail is None:
            return None
        start = first - len(tail.base.ids)
        tail.sequence, tail.is_running = replace(target, ids=target.ids[:first]), True
        try:
            cache = kv_cache.create_placeholder(tail.base.cache, first)
            embedded, calls = self.record_block_calls([plan.ids[first:]], cache, length)
            contexts = step.bind_arguments(tail.contexts, calls, length - first)
            residuals = step.get_residuals(step.run_blocks(contexts, batch, embedded, 0, tail.keys[:, :, start:]))
        finally:
            tail.is_running = False
        tail.residuals[:, start : start + length - first] = residuals
        tail.sequence = target
        return residuals[-1]

    def _start_tail(self, step: PreparedStep, plan: Plan, first: int) -> _Tail | None:
        base, target = self._match_prefix(plan, len(plan.ids), first)
        last_layer = len(self.structure.blocks) - 1
        cached = self.prefixes.find_cached_layers(target, first, len(plan.ids), last_layer)
        if len(base.ids) < first or (cached and 2 * cached.layer > last_layer):
            return None
        keys = step.create_key_buffer(_TAIL_CAPACITY)
        residuals = keys.new_empty(last_layer + 1, _TAIL_CAPACITY, self.structure.width)
        self._tail = _Tail(base, step.bind_prefix(base.cache, first), keys, residuals, base)
        return self._tail

    def _match_prefix(self, plan: Plan, count: int, max_reused: int) -> tuple[Prefix, Prefix]:
        if (tail := self._tail) and len(tail.sequence.ids) > len(tail.base.ids):
            self.prefixes.add_recent(self._build_prefix(tail))
        self._tail = None
        return super()._match_prefix(plan, count, max_reused)

    def _build_prefix(self, tail: _Tail) -> Prefix:
        start, stop = len(tail.base.ids), len(tail.sequence.ids)
        cache, residuals = kv_cache.crop_cache(tail.base.cache, start), tail.residuals[:, : stop - start]
        keys, values = tail.keys[:, :, None, : stop - start].transpose(3, 4)
        for layer, *new_states in zip(cache.layers, keys, values, strict=True):
            layer.update(*new_states)
        inputs = {layer: residuals[layer - 1].clone() for layer in self._list_retained_layers(stop)}
        return replace(tail.sequence, cache=cache, chunks=(*tail.base.chunks, ResidualChunk(start, stop, inputs)))
