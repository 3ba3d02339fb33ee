"""Repair of the whitespace before the closing delimiter of truncated reasoning.

Many tokenizers merge punctuation and the following newline into one token. Removing the end of the
reasoning would then remove the newline before its delimiter, which the model has never seen
missing.
"""

from itertools import pairwise

from explorer.agent.parsing.reasoning import DEFAULT_REASONING, ReasoningFormat
from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec
from explorer.core.runs import TokenIds

_DELIMITER_TOKENS = 16  # an upper bound


def repair_closing(template: Template, ids: TokenIds, kept: list[int]) -> dict[int, int]:
    """Map each remaining position to its token, after a removal keeps `kept` of `ids`."""
    tokens, remaining = template.tokens, {position: ids[position] for position in kept}
    for previous, following in pairwise(kept):
        if following == previous + 1:
            continue
        closing = next((n for n in range(following, len(ids)) if tokens.piece(ids[n]).strip()), 0)
        text = tokens.decode_bytes(ids[closing : closing + _DELIMITER_TOKENS]).decode(errors="ignore")
        if closing in remaining and text.startswith(("<", "[")):
            reasoning_format = (
                template.chat_format.reasoning_format if tokens.tokenizer.chat_template else DEFAULT_REASONING
            )
            if text.startswith(reasoning_format.close_tag):
                _retokenize_ending(tokens, reasoning_format, ids, remaining, closing)
    return dict(sorted(remaining.items()))


def _retokenize_ending(
    tokens: TokenCodec, reasoning_format: ReasoningFormat, ids: TokenIds, remaining: dict[int, int], closing: int
) -> None:
    """Rewrite `remaining` so that the original white space precedes the delimiter at `closing`."""
    original = tokens.decode_tail(ids[:closing])
    whitespace = original[len(original.rstrip()) :]
    earlier = sorted(position for position in remaining if position < closing)
    last_text = max((n for n, offset in enumerate(earlier) if tokens.piece(ids[offset]).strip()), default=0)
    context = [remaining[position] for position in earlier[: last_text + 1]]
    # An empty thought has the white space of both ends.
    if reasoning_format.is_open(tokens.decode_tail(context)):
        stem = reasoning_format.opening[len(reasoning_format.opening.rstrip()) :]
    elif "\\x" in tokens.piece(context[-1]):  # part of a character cannot be encoded again
        stem = ""
    else:
        stem = tokens.piece(context.pop()).rstrip()
    ending = tokens.encode_continuation(context, stem + whitespace + tokens.piece(ids[closing]))
    if ending[-1] != ids[closing]:
        ending = [*tokens.encode_continuation(context, stem + whitespace), ids[closing]]
    replaced = earlier[len(context) :]
    removed = sorted(set(range(earlier[last_text] + 1, closing)) - set(replaced), reverse=True)
    positions = sorted([*replaced, *removed][: len(ending) - 1])
    if len(positions) == len(ending) - 1:
        for position in replaced:
            del remaining[position]
        remaining.update(zip(positions, ending, strict=False))
