"""Token alignment between a run and a contrast prompt."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache


def align_tokens(run_ids: Sequence[int], contrast_ids: Sequence[int]) -> list[range]:
    """For each token of `run_ids`, return the range of `contrast_ids` to average over.

    Sequences of equal length align by position. Otherwise the last tokens align, then the common
    prefix, then the common suffix of the remainder. Each unaligned token maps to all unaligned
    contrast tokens or, if there are none, to the next contrast token.
    """
    if len(run_ids) == len(contrast_ids):
        return [range(index, index + 1) for index in range(len(run_ids))]
    prefix_length = count_common_prefix(run_ids[:-1], contrast_ids[:-1])
    suffix_length = 1 + count_common_prefix(run_ids[prefix_length:-1][::-1], contrast_ids[prefix_length:-1][::-1])
    unaligned = range(prefix_length, max(prefix_length + 1, len(contrast_ids) - suffix_length))
    return [
        *(range(index, index + 1) for index in range(prefix_length)),
        *[unaligned] * (len(run_ids) - prefix_length - suffix_length),
        *(range(index, index + 1) for index in range(len(contrast_ids) - suffix_length, len(contrast_ids))),
    ]


@lru_cache(4)
def align_reduced_tokens(run_ids: tuple[int, ...], reduced_ids: tuple[int, ...]) -> list[range]:
    """Return `align_tokens` for a contrast that is the run with some parts removed.

    Each token that both have aligns with itself, and each removed one with the next contrast token.
    """
    last = len(reduced_ids) - 1
    blocks = SequenceMatcher(None, run_ids[:-1], reduced_ids[:-1], autojunk=False).get_opcodes()
    positions = [
        min(other_start + offset, max(other_start, other_stop - 1))
        for _, start, stop, other_start, other_stop in blocks
        for offset in range(stop - start)
    ]
    return [range(position, position + 1) for position in (*positions, last)]


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the common prefix. Slices are compared, since that runs in C."""
    if type(first) is not type(second):
        first, second = tuple(first), tuple(second)
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
