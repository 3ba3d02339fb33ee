"""Batched decoding of many replies, with one forward pass per step for all of them."""

from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache

from explorer.analysis.certainty import compute_logsumexp, select_option_logprobs
from explorer.core.runs import Metric, Run, TokenIds
from explorer.core.scenario import Scenario

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


_MAX_BATCHED_TOKENS = 16  # tokens; a longer reply goes on by itself, where guessing its tokens pays
_MAX_CACHE_BYTES = 2**27


class BatchDecoder:
    def __init__(self, context: "AnalysisContext") -> None:
        self._context = context
        self._logits: LRUCache[tuple[Run, TokenIds], np.ndarray] = LRUCache(_MAX_CACHE_BYTES, lambda row: row.nbytes)
        self._requests: list[tuple[Run, TokenIds]] = []

    def decode_batch[T](self, generators: Sequence[Generator[None, None, T]]) -> list[T]:
        """Run `generators` to completion and return their results in order.

        Each generator must yield at least as often as `generate_tokens` does.
        """
        results: dict[int, T] = {}
        compute_logits = self._context.backend.make_batch_predictor()
        while len(results) < len(generators):
            for index, generator in enumerate(generators):
                pending_count = len(self._requests)
                try:
                    while index not in results and len(self._requests) == pending_count:
                        next(generator)
                except StopIteration as end:
                    results[index] = end.value
            requests, self._requests = list(dict.fromkeys(self._requests)), []
            for key, row in zip(requests, compute_logits(requests) if requests else (), strict=True):
                if row is not None:
                    self._logits[key] = row
        self._logits.clear()  # the generators are in reference cycles, which would retain these
        return [results[index] for index in range(len(generators))]

    def generate_tokens(self, run: Run, scenario: Scenario, context: Sequence[int], limit: int) -> Iterator[list[int]]:
        """Like the backend's generation, but yield [] while waiting for the next batch."""
        ids, sampling = list(context), (scenario.temperature, scenario.seed)
        select_token = self._context.backend.create_sampler(run, context, *sampling)
        for _ in range(min(limit, _MAX_BATCHED_TOKENS)):
            if (key := (run, tuple(ids))) not in self._logits:
                self._requests.append(key)
                yield []
            if (row := self._logits.get(key)) is None:
                break
            ids.append(select_token(row, ids))
            yield ids[-1:]
        yield from self._context.backend.generate_tokens(
            run, ids, len(context) + limit - len(ids), (), *sampling, prompt_length=len(context)
        )

    def compute_logprob(self, run: Run, context: Sequence[int], ending: Sequence[int]) -> float:
        return sum(
            float(self._get_logprobs(run, (*context, *ending[:index]))[token]) for index, token in enumerate(ending)
        )

    def compute_gap(self, run: Run, ids: TokenIds, scored: Metric) -> float:
        first, second = select_option_logprobs(self._get_logprobs(run, ids), scored)
        return float(first - second)

    def compute_margin(self, run: Run, ids: TokenIds, scored: Metric) -> float:
        """Return the gap, with `*` as the likeliest other token."""
        logprobs, (first, second) = self._get_logprobs(run, ids), scored
        first_logprob, second_logprob = (
            np.delete(logprobs, rival or 0).max() if token is None else logprobs[token]
            for token, rival in ((first, second), (second, first))
        )
        return float(first_logprob - second_logprob)

    def _get_logprobs(self, run: Run, ids: TokenIds) -> np.ndarray:
        row = self._logits.get((run, ids))
        if row is None:
            ((row,),) = self._context.backend.compute_logprobs(run, ids, len(ids) - 1)
            self._logits[run, ids] = row
        return np.asarray(row - compute_logsumexp(row))
