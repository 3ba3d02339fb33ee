"""The interface to all forward passes. The self-check selects one implementation per model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache

import torch
from cachetools import LRUCache
from torch import Tensor

from explorer.core.runs import TokenIds
from explorer.core.units import Site
from explorer.model.execution.activation_cache import ActivationCache, RecentActivations
from explorer.model.execution.grouping import EditVariant
from explorer.model.execution.output import OutputHead
from explorer.model.execution.runner import Runner
from explorer.model.interventions.edits import Plan, get_edits_before

# Maps plans to the last block's output at their last tokens, or to None for those it cannot run.
TreeRunner = Callable[[Sequence[Plan]], list[Tensor | None]]

_RUNNER_CACHE_SIZE = 2
_PINNED_CACHE_SIZE = 2


class _PromptCache:
    """One sequence's activation caches, and its runners from the decision on."""

    def __init__(self, executor: "Executor", ids: TokenIds, output_count: int) -> None:
        self.recent = recent = RecentActivations()
        self.get_runner = lru_cache(_RUNNER_CACHE_SIZE)(
            lambda earlier_edits: executor._create_runner(
                Plan(ids, earlier_edits, output_count), len(ids) - output_count, recent
            )
        )


class Executor(ABC):
    """Runs plans. All implementations give the same figures, and differ only in cost.

    The abstract methods are required. The others default to sharing no computation between
    sequences. A constructor selects the model's attention implementation, so only the most recently
    created executor of a model is usable.
    """

    is_incremental = False  # for display; the backend uses the methods below instead
    can_verify_drafts = True  # whether rejected draft tokens cost no recomputation

    def __init__(self, output: OutputHead, attention_implementation: str) -> None:
        self.structure, self.output = output.structure, output
        self.structure.model.set_attn_implementation(attention_implementation)
        # A study runs many prompts, and must not evict those on screen.
        self._pinned: LRUCache[tuple[TokenIds, int], _PromptCache] = LRUCache(_PINNED_CACHE_SIZE)
        self._get_transient = lru_cache(1)(lambda key: _PromptCache(self, *key))

    def clear_caches(self) -> None:
        self._pinned.clear()
        self._get_transient.cache_clear()

    def get_activations(self, plan: Plan, pin: bool = False) -> ActivationCache:
        """Return the activations at the decision. With `pin`, other prompts do not evict them."""
        prompt = self._get_prompt_cache(plan)
        if pin:
            self._pinned[plan.ids, plan.output_count] = prompt
        return prompt.recent.get_entry(plan.edits) or self.get_runner(plan).get_activations(plan.edits)

    def get_runner(self, plan: Plan, first: int | None = None, checkpoint_plan: Plan | None = None) -> Runner:
        """Return a runner for at least the tokens from `first` on, by default the decision.

        `checkpoint_plan` is passed to `create_full_runner` if there are too many such tokens.
        """
        if first is None or first == plan.decision:
            earlier_edits = get_edits_before(plan.edits, plan.decision)
            return self._get_prompt_cache(plan).get_runner(earlier_edits)
        if self.can_batch_from(plan, first):
            return self._create_runner(plan, first, RecentActivations())
        return self.create_full_runner(plan, checkpoint_plan)

    @abstractmethod
    def create_full_runner(self, plan: Plan, checkpoint_plan: Plan | None = None) -> Runner:
        """Return a runner for all tokens, which also calls the embedding module.

        Its backward pass may resume from the cached residuals of `checkpoint_plan`. That plan must
        have the same activations as `plan`, and the batch must have a single row.
        """

    @abstractmethod
    def compute_residuals(self, plan: Plan, first: int, retain: bool = True) -> Iterator[Tensor]:
        """Yield the last block's output from position `first` on, in chunks of tokens × width.

        If `retain` is false, the pass is not cached for later ones.
        """

    @abstractmethod
    def compute_site_values(self, plan: Plan, sites: Collection[Site], first: int) -> Iterator[dict[Site, Tensor]]:
        """Yield the tensors of `sites` before their own edits, from `first` on, in chunks."""

    def batch_prompts(self, sequences: Sequence[TokenIds]) -> Iterator[tuple[Runner, int]]:
        """Yield runners for the last tokens of `sequences`, in order, each with its row count."""
        return ((self.create_full_runner(Plan(ids)), 1) for ids in sequences)

    def can_batch_from(self, plan: Plan, first: int) -> bool:
        """Return whether variants of `plan` that are edited from `first` on can share a runner."""
        return True

    def group_variants(self, variants: list[EditVariant]) -> Iterable[list[EditVariant]]:
        """Return the groups of `variants` that share a runner, which starts at a group's last."""
        return filter(None, [variants])

    def can_stack_plans(self, base: Plan, plan: Plan) -> bool:
        """Return whether `compute_plan_outputs` can run `plan` in one batch with others."""
        return False

    def compute_plan_outputs(self, base: Plan, plans: Sequence[Plan], first: int) -> Tensor:
        """Return the outputs of `plans`, which equal `base` before token `first`."""
        chunks = (self.compute_residuals(plan, plan.decision, retain=False) for plan in plans)
        return torch.stack([torch.cat(list(plan_chunks)) for plan_chunks in chunks])

    def create_tree_runner(self) -> TreeRunner:
        """Return a function that extends many continuations of one prefix in a single pass."""
        return lambda plans: [None] * len(plans)

    @abstractmethod
    def _create_runner(self, plan: Plan, first: int, recent: RecentActivations) -> Runner:
        """Return a new runner for the tokens from `first` on, which caches in `recent`."""

    def _get_prompt_cache(self, plan: Plan) -> _PromptCache:
        key = plan.ids, plan.output_count
        return self._pinned.get(key) or self._get_transient(key)
