"""Tree attention: many continuations of one prefix, extended in one forward pass.

The tokens form one sequence without padding, and a mask lets each attend only to its ancestors.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from explorer.core.alignment import count_common_prefix
from explorer.core.units import Kind
from explorer.model import memory
from explorer.model.execution import kv_cache as caches
from explorer.model.execution.prefill import CHUNK_SIZE, PrefillRunner
from explorer.model.interventions import hooks
from explorer.model.interventions.batch import Batch
from explorer.model.interventions.edits import UNBOUNDED, Edits, Plan, diff_edits, get_edits_before
from explorer.model.interventions.hooks import ActivationCapture

_MAX_BRANCH_LENGTH = 128  # a longer branch is as fast in its own pass
_MAX_NODES = 1536  # attention scores every pair of nodes, including masked ones
# From this position on, some families scale attention by a token's slot in the cache.
_MAX_CACHE_POSITION = 8192
# The tree's mask would override the masks of these settings.
_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "index_topk")

_Node = tuple[int, int, Edits]  # its parent (-1 is the prefix), its token, and its edits


class TokenTree:
    def __init__(self, prefill: PrefillRunner) -> None:
        self._prefill, self._structure = prefill, prefill.structure
        windows = (getattr(self._structure.config, name, None) for name in _WINDOW_SETTINGS)
        self._window: int = min(filter(None, windows), default=UNBOUNDED)
        self._root: Plan | None = None
        self._cache: Any = None
        self._nodes: dict[_Node, int] = {}
        self._ancestry = np.zeros((_MAX_NODES, _MAX_NODES), bool)  # includes the node itself
        self._outputs: list[Tensor] = []

    def compute_outputs(self, plans: Sequence[Plan]) -> list[Tensor | None]:
        """Return the last block's output at each plan's last token, or None if it does not fit."""
        root = self._root = self._root or _find_common_prefix(plans)
        leaves = [self._insert_plan(root, plan) for plan in plans]
        while (computed := len(self._outputs)) < len(self._nodes):
            self._compute_nodes(root, list(self._nodes)[computed : computed + CHUNK_SIZE])
        return [None if leaf is None else self._outputs[leaf] for leaf in leaves]

    def _insert_plan(self, root: Plan, plan: Plan) -> int | None:
        start, stop = len(root.ids), len(plan.ids)
        later = [edit for edit in plan.edits if edit.stop > start]
        points = self._structure.points
        if (
            not 0 < stop - start <= _MAX_BRANCH_LENGTH
            or stop >= self._window
            or len(self._nodes) + stop - start > min(_MAX_NODES, _MAX_CACHE_POSITION - start)
            or plan.ids[:start] != root.ids
            or get_edits_before(plan.edits, start) != root.edits
            or any(edit.receiver or edit.blocked_tokens for edit in plan.edits)
            or any(len(edit.offset) > 4 * points[edit.unit.site].width for edit in later)
        ):
            return None
        parent = -1
        for position in range(start, stop):
            active = tuple(e.replace_fields(start=0, stop=0) for e in later if e.start <= position < e.stop)
            count = len(self._nodes)
            node = self._nodes.setdefault((parent, plan.ids[position], active), count)
            if node == count:
                self._ancestry[node] = parent >= 0 and self._ancestry[parent]
                self._ancestry[node, node] = True
            parent = node
        return parent

    def _compute_nodes(self, root: Plan, nodes: list[_Node]) -> None:
        structure, start, computed = self._structure, len(root.ids), len(self._outputs)
        if self._cache is None:
            self._cache = caches.crop_cache(self._prefill.compute_prefix(root, start).cache, start)
        visible = self._ancestry[computed : computed + len(nodes), : computed + len(nodes)]
        mask = np.pad(visible, ((0, 0), (start, 0)), constant_values=True)
        slots = range(start + computed, start + computed + len(nodes))
        edits = tuple(
            edit.replace_fields(start=slot, stop=slot + 1)
            for slot, (_, _, active) in zip(slots, nodes, strict=True)
            for edit in active
        )
        last = len(structure.blocks) - 1, Kind.RESID
        capture = ActivationCapture(edited=[last])
        self._prefill.run_decoder(
            [[token for _, token, _ in nodes]],
            self._cache,
            hooks.build_handlers(Batch(structure, slots, edits), capture),
            slots.stop,
            attention_mask=mask[None, None],
            position_ids=start + visible.sum(1)[None] - 1,
        )
        self._outputs += capture.edited[last].unbind()


def _find_common_prefix(plans: Sequence[Plan]) -> Plan:
    """Return the prefix with the same activations in all `plans`, excluding last tokens."""
    first = plans[0]
    edited = (edit.start for plan in plans for edit in diff_edits(first.edits, plan.edits))
    length = min([*(count_common_prefix(first.ids[:-1], plan.ids[:-1]) for plan in plans), *edited])
    return Plan(first.ids[:length], get_edits_before(first.edits, length))


def supports_tree_attention(prefill: PrefillRunner) -> bool:
    """Return whether the model respects a custom attention mask and position ids.

    A sibling branch must not change the output for the sample ids.
    """
    structure = prefill.structure
    sample_ids = tuple(structure.sample_ids)
    try:
        _, actual = TokenTree(prefill).compute_outputs([Plan(sample_ids[:2] + sample_ids[::-1]), Plan(sample_ids)])
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        memory.reraise_out_of_memory(error)
        return False
    expected = structure.dataflow.residuals[-1]
    return actual is not None and bool((actual - expected).norm() <= 1e-4 * expected.norm())
