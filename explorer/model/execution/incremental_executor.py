"""The executor that reuses cached prefixes: chunked prefill, incremental runners and token trees.

It falls back to full forward passes for gradients over many tokens.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from explorer.core.runs import TokenIds
from explorer.core.units import Site
from explorer.model import memory
from explorer.model.execution import checkpointing, grouping, kv_cache
from explorer.model.execution.activation_cache import RecentActivations
from explorer.model.execution.executor import Executor, TreeRunner
from explorer.model.execution.full_forward import FullForwardRunner
from explorer.model.execution.grouping import EditVariant
from explorer.model.execution.incremental import IncrementalRunner
from explorer.model.execution.output import OutputHead
from explorer.model.execution.prefill import PrefillRunner
from explorer.model.execution.prefix_cache import Prefix
from explorer.model.execution.runner import Runner
from explorer.model.execution.token_tree import TokenTree, supports_tree_attention
from explorer.model.interventions import hooks
from explorer.model.interventions.edits import Plan, get_sender_edits
from explorer.model.interventions.hooks import ActivationObserver
from explorer.model.kernels import attention

MAX_INCREMENTAL_TOKENS = 512  # per runner; a variant that edits more is prefilled in chunks

_MAX_STACKED_PROMPTS = 8
_MAX_STACKED_BYTES = 2**26  # a prompt with a larger key-value cache runs alone


class IncrementalExecutor(Executor):
    is_incremental = True

    def __init__(self, output: OutputHead, can_broadcast: bool = True, prefill: PrefillRunner | None = None) -> None:
        """With `can_broadcast`, a batch can gain rows inside a block."""
        attention.register_attention()
        super().__init__(output, attention.IMPLEMENTATION_NAME)
        self.prefill, self._can_broadcast = prefill or PrefillRunner(self.structure), can_broadcast
        self._can_pad = self.prefill.is_croppable and self.structure.rope_switch is None
        self.can_verify_drafts = self._can_pad
        # Whether prompts can be left-padded to one length. The self-check may clear it.
        self.can_stack_prompts = self._can_pad and can_broadcast

    def clear_caches(self) -> None:
        super().clear_caches()
        self.prefill.clear_caches()

    def create_suffix_runner(
        self,
        prefixes: Sequence[Prefix],
        suffixes: Sequence[TokenIds],
        output_count: int = 1,
        recent: RecentActivations | None = None,
    ) -> Runner:
        """Return a runner with a row for each of `suffixes`, after one prefix or one each.

        All incremental runners, including the self-check's, are created here.
        """
        return IncrementalRunner(self.prefill, prefixes, suffixes, output_count, recent, self._can_broadcast)

    def create_full_runner(self, plan: Plan, checkpoint_plan: Plan | None = None) -> Runner:
        runner = FullForwardRunner(self.structure, plan, hooks.add_registered_focus)
        runner.checkpoints = self._get_checkpoints(checkpoint_plan) if checkpoint_plan else {}
        return runner

    def compute_residuals(self, plan: Plan, first: int, retain: bool = True) -> Iterator[Tensor]:
        return self.prefill.compute_residuals(plan, first, retain)

    def compute_site_values(self, plan: Plan, sites: Collection[Site], first: int) -> Iterator[dict[Site, Tensor]]:
        return self.prefill.compute_site_values(plan, sites, first)

    def batch_prompts(self, sequences: Sequence[TokenIds]) -> Iterator[tuple[Runner, int]]:
        """A single token is bound by memory bandwidth, so batching several costs little more."""
        pending: list[tuple[Prefix, TokenIds]] = []

        def flush_batch() -> Iterator[tuple[Runner, int]]:
            if pending:
                prefixes, suffixes = zip(*pending, strict=True)
                pending.clear()
                yield self.create_suffix_runner(prefixes, suffixes), len(suffixes)

        for ids in sequences:
            prefix = self.prefill.compute_prefix(Plan(ids), len(ids) - 1)
            size = kv_cache.get_cache_bytes(prefix.cache)
            runs_alone = not (self.can_stack_prompts and 0 < size < _MAX_STACKED_BYTES)
            if runs_alone:
                yield from flush_batch()
            pending.append((prefix, ids[-1:]))
            if runs_alone or len(pending) == _MAX_STACKED_PROMPTS:
                yield from flush_batch()
        yield from flush_batch()

    def can_batch_from(self, plan: Plan, first: int) -> bool:
        return len(plan.ids) - first <= MAX_INCREMENTAL_TOKENS

    def group_variants(self, variants: list[EditVariant]) -> Iterable[list[EditVariant]]:
        return grouping.group_by_token(variants)

    def can_stack_plans(self, base: Plan, plan: Plan) -> bool:
        edits = plan.edits + base.edits
        return self._can_pad and not any(edit.receiver or edit.blocked_tokens for edit in edits)

    def compute_plan_outputs(self, base: Plan, plans: Sequence[Plan], first: int) -> Tensor:
        if len(plans) == 1:
            return super().compute_plan_outputs(base, plans, first)
        suffixes = [plan.ids[first:] for plan in plans]
        runner = self.create_suffix_runner(
            [self.prefill.compute_prefix(base, first)], suffixes, max(map(len, suffixes))
        )
        batch = runner.create_batch((), [plan.edits for plan in plans])
        rows = zip(runner.run_batch(batch, ActivationObserver()), plans, strict=True)
        return torch.stack([row[plan.decision - first : len(plan.ids) - first] for row, plan in rows])

    def create_tree_runner(self) -> TreeRunner:
        if self._supports_trees:
            return TokenTree(self.prefill).compute_outputs
        return super().create_tree_runner()

    @cached_property
    def _supports_trees(self) -> bool:
        return self.can_stack_prompts and supports_tree_attention(self.prefill)

    def _create_runner(self, plan: Plan, first: int, recent: RecentActivations) -> Runner:
        prefix = self.prefill.compute_prefix(plan, first)
        return self.create_suffix_runner([prefix], [plan.ids[first:]], plan.output_count, recent)

    def _get_checkpoints(self, plan: Plan) -> dict[int, Tensor]:
        """Return all tokens' input residuals for each layer that has them cached, or none.

        They are used only if all blocks' activations exceed the memory budget, and those of the
        longest segment between two checkpoints fit.
        """
        structure, token_count = self.structure, len(plan.ids)
        exceeds_budget = checkpointing.count_recomputed_blocks(structure, token_count)
        if not (exceeds_budget and self._can_pad) or get_sender_edits(plan.edits):
            return {}
        last_residuals = self.get_activations(Plan(plan.ids, plan.edits)).residuals
        prefix = self.prefill.compute_prefix(plan, token_count - 1)
        parts = [chunk.block_inputs for chunk in prefix.chunks]
        inputs = {
            layer: torch.cat([*(part[layer] for part in parts), last_residuals[layer][0]])
            for layer in set(range(1, len(structure.blocks))).intersection(*parts)
        }
        max_segment = int(np.diff([0, *sorted(inputs), len(structure.blocks)]).max())
        segment_bytes = max_segment * checkpointing.estimate_block_bytes(structure, token_count)
        return inputs if 2 * segment_bytes < memory.get_free_bytes(structure.device) else {}
