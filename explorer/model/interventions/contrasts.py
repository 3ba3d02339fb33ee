"""Patch values, computed from complete contrast prompts without interventions."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from torch import Tensor

from explorer.core.alignment import count_common_prefix
from explorer.core.runs import Contrast, TokenIds
from explorer.core.units import Site
from explorer.model.execution.activation_cache import ActivationCache
from explorer.model.execution.executor import Executor
from explorer.model.interventions.edits import INPUT_SITE, Plan
from explorer.model.structure.features import FeatureLayout

_MAX_CACHE_BYTES = 2**28  # per cache
_MAX_READ_BYTES = 2**25  # sites are read together, as far as they fit in this


class LastTokenState(NamedTuple):
    """The features and final residual at a prompt's last token."""

    features: np.ndarray
    outputs: Tensor  # 1 × 1 × width


class ContrastActivations:
    def __init__(
        self, executor: Executor, features: FeatureLayout, get_prompts: Callable[[Contrast], tuple[TokenIds, ...]]
    ) -> None:
        self._executor, self._features, self._get_prompts = (executor, features, lru_cache(32)(get_prompts))
        self._last_token_states = _create_cache(lambda state: state.features.nbytes)
        self._site_values = _create_cache(lambda values: sum(array.nbytes for array in values.values()))
        self._means = _create_cache(lambda values: values.nbytes)
        self._get_cached_values = cached(self._site_values)(self._compute_site_values)
        self._get_aligned_mean = cached(self._means)(self._compute_aligned_mean)
        self.get_decision_mean = lru_cache(8)(self._compute_decision_mean)
        self.count_shared_tokens = lru_cache(32)(self._count_shared_tokens)

    def clear_caches(self) -> None:
        for cache in (self._last_token_states, self._site_values, self._means):
            cache.clear()
        self.get_decision_mean.cache_clear()

    def get_last_token_states(self, sequences: Sequence[TokenIds]) -> list[LastTokenState]:
        """Return the state at the last token of each of `sequences`.

        Each is cached as soon as it is computed, so an interruption loses little work.
        """
        states = {ids: self._last_token_states.get(ids) for ids in sequences}
        missing = [ids for ids, state in states.items() if state is None]
        pending = iter(missing)
        for runner, count in self._executor.batch_prompts(missing):
            activations = ActivationCache(runner.structure)
            outputs = runner.run_batch(runner.create_batch((), [()] * count), activations)
            for row, features in enumerate(self._features.flatten_sites(activations.unedited)):
                ids = next(pending)
                states[ids] = self._last_token_states[ids] = LastTokenState(features, outputs[row : row + 1])
        return [state for ids in sequences if (state := states[ids])]

    def get_aligned_values(self, contrast: Contrast, ids: TokenIds, site: Site, tokens: np.ndarray) -> np.ndarray:
        """Return the mean of the contrast prompts' aligned values, tokens × features.

        `tokens` must be in ascending order.
        """
        shared_count = self.count_shared_tokens(contrast, ids)
        early, late = np.split(tokens, [np.searchsorted(tokens, shared_count)])
        parts = [self._get_site_values(ids[:shared_count], 0, site)[early]] if len(early) else []
        parts += [self._get_aligned_mean(contrast, ids, site)[late - shared_count]] if len(late) else []
        return np.concatenate(parts)

    def _compute_decision_mean(self, contrast: Contrast) -> np.ndarray:
        """Return each feature's mean over the last tokens of the prompts of `contrast`."""
        rows = [state.features for state in self.get_last_token_states(self._get_prompts(contrast))]
        return np.asarray(np.mean(rows, axis=0, dtype=np.float64), np.float32)

    def _count_shared_tokens(self, contrast: Contrast, ids: TokenIds) -> int:
        """Return how many leading tokens have the same activations in `ids` and every prompt.

        Last tokens are not counted.
        """
        if self._executor.structure.rope_switch is not None:  # activations depend on the length
            return 0
        return min(count_common_prefix(ids[:-1], prompt[:-1]) for prompt in self._get_prompts(contrast))

    def _compute_aligned_mean(self, contrast: Contrast, ids: TokenIds, site: Site) -> np.ndarray:
        """Return the mean aligned values at `site`, from the first differing token on."""
        start, prompts, total = (self.count_shared_tokens(contrast, ids), self._get_prompts(contrast), 0.0)
        for prompt in prompts:
            values, pairing = (self._get_site_values(prompt, start, site), contrast.align_tokens(ids, prompt)[start:])
            means = {span: values[span.start - start : span.stop - start].mean(0) for span in set(pairing)}
            total = total + np.stack([means[span] for span in pairing])
        return np.asarray(total / len(prompts))

    def _get_site_values(self, ids: TokenIds, first: int, site: Site) -> np.ndarray:
        points, max_features = (self._executor.structure.points, _MAX_READ_BYTES // 4 // (len(ids) - first))
        if self._features.size <= max_features:
            sites = [INPUT_SITE, *points]
        elif site == INPUT_SITE:
            sites = [INPUT_SITE]
        else:
            layers = max(1, max_features // (points[site].count * points[site].width))
            same_kind = (other for other in points if other[1] is site[1])
            sites = [other for other in same_kind if other[0] // layers == site[0] // layers]
        return self._get_cached_values(ids, first, tuple(sites))[site]

    def _compute_site_values(self, ids: TokenIds, first: int, sites: tuple[Site, ...]) -> dict[Site, np.ndarray]:
        chunks = list(self._executor.compute_site_values(Plan(ids), sites, first))
        return {site: np.concatenate([c[site].cpu().numpy() for c in chunks]) for site in sites}


def _create_cache(get_size: Callable[[Any], int]) -> LRUCache[Any, Any]:
    return LRUCache(_MAX_CACHE_BYTES, get_size)
