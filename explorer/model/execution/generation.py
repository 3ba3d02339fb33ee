"""Speculative decoding by prompt lookup, which verifies several draft tokens per pass.

A single token is bound by memory bandwidth, so a few more cost almost nothing. Agents often repeat
their prompt, so the draft is whatever followed the previous occurrence of the latest tokens. A
draft token is accepted only if it equals the token that would have been sampled without it.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from explorer.model.execution.prefix_cache import MAX_DRAFT_TOKENS
from explorer.model.execution.sampling import Sampler

_MAX_MATCH_LENGTH = 4


def generate_tokens(
    compute_logits: Callable[[list[int], int], np.ndarray],
    context: Sequence[int],
    limit: int,
    hint: Sequence[int],
    use_drafts: bool,
    select_token: Sampler,
) -> Iterator[list[int]]:
    """`compute_logits(ids, first)` returns the next-token logits from position `first` on."""
    ids = list(context)
    end = len(ids) + limit
    while len(ids) < end:
        proposed = list(hint) or _propose_draft(ids)
        draft = proposed[: min(MAX_DRAFT_TOKENS, end - len(ids) - 1)] if use_drafts else []
        start = len(ids)
        for row, draft_token in zip(compute_logits(ids + draft, start - 1), [*draft, None], strict=True):
            ids.append(select_token(row, ids))
            if ids[-1] != draft_token:
                break
        count = len(ids) - start
        hint = hint[count:] if list(hint[:count]) == ids[start:] else ()
        yield ids[start:]


def _propose_draft(ids: list[int]) -> list[int]:
    tokens = np.asarray(ids)
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    for offset in range(1, min(_MAX_MATCH_LENGTH, len(ids))):
        longer = ends[(ends >= offset) & (tokens[ends - offset] == tokens[-1 - offset])]
        if not len(longer):
            if offset == 1:  # a one-token match is rarely accepted
                return []
            break
        ends = longer
    return ids[ends[-1] + 1 : ends[-1] + 1 + MAX_DRAFT_TOKENS] if len(ends) else []
