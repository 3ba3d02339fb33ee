"""The part of the backend that plans runs, and predicts and generates tokens under them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, starmap

import numpy as np
import torch
from torch import Tensor

from explorer.core.alignment import count_common_prefix
from explorer.core.runs import Contrast, Run, TokenIds
from explorer.core.units import KINDS, Kind
from explorer.errors import UserError
from explorer.model.execution import generation
from explorer.model.execution.output import require_finite
from explorer.model.execution.sampling import Sampler, SamplerFactory
from explorer.model.interventions.contrasts import ContrastActivations
from explorer.model.interventions.edits import Plan
from explorer.model.interventions.plans import ALL_TOKENS_REMOVED, Planner, TokenRepair
from explorer.model.loading.loader import LoadedModel
from explorer.model.structure.features import FeatureLayout

_PLANNER_CACHE_SIZE = 16
_LOGIT_CHUNK_SIZE = 64  # positions, each with a logit per vocabulary entry


class Predictor:
    def __init__(
        self,
        model: LoadedModel,
        get_contrast_ids: Callable[[Contrast], tuple[TokenIds, ...]],
        repair: TokenRepair | None = None,
    ) -> None:
        """`get_contrast_ids` gives the token ids of a contrast's prompts, up to their decisions."""
        self._structure, self._executor = model.structure, model.executor
        self._output = model.executor.output
        self._get_features = cache(partial(FeatureLayout, model.structure))
        self._features = self.get_features(KINDS)
        self._contrasts = ContrastActivations(self._executor, self._features, get_contrast_ids)
        planner = partial(Planner, model.structure, self._features, self._contrasts, repair)
        self._planners = lru_cache(_PLANNER_CACHE_SIZE)(planner)
        self._samplers = SamplerFactory(model.structure.model)

    def clear_caches(self) -> None:
        """Free all cached data that can be recomputed."""
        self._planners.cache_clear()
        self._contrasts.clear_caches()
        self._executor.clear_caches()

    def get_features(self, kinds: Sequence[Kind]) -> FeatureLayout:
        return self._get_features(tuple(kind for kind in KINDS if kind in kinds))

    def compute_logprobs(self, run: Run, ids: Sequence[int], first: int) -> Iterator[np.ndarray]:
        """Yield next-token log-probabilities from position `first` on, in chunks.

        Each chunk is positions × vocabulary. Interventions at all tokens always apply, those at the
        decision apply if `ids` starts with the run's ids, and the others apply to the common
        prefix. The prediction after a removed token is the one after the last kept token.
        """
        for logits in self._compute_logits(run, ids, first):
            yield logits.cpu().double().log_softmax(1).numpy()

    def create_sampler(self, run: Run, prompt: Sequence[int], temperature: float, seed: int) -> Sampler:
        """Return the function that selects each token of a reply to `prompt`."""
        retained_ids = self._plan_continuation(run, prompt)[0].ids
        return self._samplers.create_sampler(len(prompt), retained_ids, temperature, seed)

    def generate_tokens(
        self,
        run: Run,
        context: Sequence[int],
        limit: int,
        hint: Sequence[int] = (),
        temperature: float = 0.0,
        seed: int = 0,
        prompt_length: int | None = None,
    ) -> Iterator[list[int]]:
        """Yield lists of new tokens, up to `limit` tokens in all.

        `hint` is a draft of the reply's beginning. Interventions apply as in `compute_logprobs`.
        `prompt_length` is for a `context` that ends with tokens of the same reply.
        """

        def compute_logits(ids: list[int], first: int) -> np.ndarray:
            return torch.cat(list(self._compute_logits(run, ids, first))).cpu().numpy()

        select_token = self.create_sampler(run, context[:prompt_length], temperature, seed)
        return generation.generate_tokens(
            compute_logits, context, limit, hint, self._executor.can_verify_drafts, select_token
        )

    def make_batch_predictor(self) -> Callable[[Sequence[tuple[Run, TokenIds]]], list[np.ndarray | None]]:
        """Return a function that maps sequences to their next-token logits, caching tokens.

        Interventions apply as in `compute_logprobs`. The function returns None for a sequence that
        must be run separately.
        """
        run_tree = self._executor.create_tree_runner()

        def predict_batch(sequences: Sequence[tuple[Run, TokenIds]]) -> list[np.ndarray | None]:
            outputs = run_tree([self._plan_continuation(*sequence)[0] for sequence in sequences])
            residuals = [output for output in outputs if output is not None]
            rows = iter(require_finite(self._output.compute_logits(torch.stack(residuals))).cpu() if residuals else ())
            return [None if output is None else next(rows).numpy() for output in outputs]

        return predict_batch

    def _plan_continuation(self, run: Run, ids: Sequence[int]) -> tuple[Plan, np.ndarray]:
        """Return the plan for `ids`, and the indices of the tokens that it keeps."""
        shared = count_common_prefix(run.ids, ids)
        planner = self._planners(run, shared, ())
        plan = Plan((*planner.plan.ids, *ids[shared:]), planner.plan.edits)
        return plan, np.concatenate([planner.kept, np.arange(shared, len(ids))])

    def _compute_logits(self, run: Run, ids: Sequence[int], first: int) -> Iterator[Tensor]:
        plan, kept = self._plan_continuation(run, ids)
        # If every token up to a position is removed, the first kept token is used.
        positions = np.maximum(0, np.searchsorted(kept, np.arange(first, len(ids)), side="right") - 1)
        if not len(positions):
            return
        if not plan.ids:
            raise UserError(ALL_TOKENS_REMOVED)
        start, switch = int(positions[0]), self._structure.rope_switch or 0
        passes = [(plan, start)]
        if start < switch < len(plan.ids):  # as in generation, LongRoPE must not see later tokens
            passes = [(Plan(plan.ids[:switch], plan.edits), start), (plan, switch)]
        for chunk in chain.from_iterable(starmap(self._executor.compute_residuals, passes)):
            offsets = positions[(start <= positions) & (positions < start + len(chunk))] - start
            start += len(chunk)
            for residuals in chunk[offsets.tolist()].split(_LOGIT_CHUNK_SIZE):
                yield require_finite(self._output.compute_logits(residuals))
