"""Resolution of option strings, at a position, to the tokens that are scored."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from explorer.core.alignment import count_common_prefix
from explorer.core.conversation import Decision, Option, compute_exclusive_probabilities
from explorer.core.scenario import EVERY_OTHER, TOOL_CALL, Pair
from explorer.errors import UserError

if TYPE_CHECKING:  # the app checks pairs too, and should not wait for Jinja
    from explorer.agent.templates.template import Template

MAX_OPTION_LENGTH = 1000

# The log-probability of some tokens after a context, with no intervention.
LogprobFunction = Callable[[Sequence[int], Sequence[int]], float]

_EVERY_OTHER = Option(EVERY_OTHER, (), EVERY_OTHER)


def check_pair(pair: Pair) -> Pair:
    first, second = pair
    if not first or not second or max(map(len, pair)) > MAX_OPTION_LENGTH:
        raise UserError(f"Each option needs from 1 to {MAX_OPTION_LENGTH} characters.")
    if first == second:
        raise UserError(f"Both options are '{first}'. Give two that differ.")
    return pair


def make_empty_decision(ids: Sequence[int], thread: int, position: int) -> Decision:
    """Return a decision at `position` that has no options yet."""
    if position < 1:
        raise UserError("The model chooses no token before it has read one. Pick a later token.")
    return Decision(thread, position, tuple(ids[:position]), (), (_EVERY_OTHER, _EVERY_OTHER))


@dataclass(frozen=True)
class OptionResolver:
    """Sets a decision's options, keeping its position and the option that the reply took."""

    template: "Template"
    score: LogprobFunction

    def select_pair(self, decision: Decision, options: Sequence[str], candidates: Sequence[str]) -> Decision:
        """Set the pair from `options`: of three or more, the taken one and its top rival."""
        decision = decision.replace_fields(candidates=self._find_unique_prefixes(decision, candidates))
        if len(options) > 2:
            taken = [option for option in options if option == decision.taken]
            named = self._find_unique_prefixes(decision, [o for o in options if o != EVERY_OTHER])
            options = taken + self._select_rivals(decision, named, taken)
        return self.resolve_pair(decision, (options[0], options[1]))

    def resolve_pair(self, decision: Decision, pair: Pair) -> Decision:
        decision = self._tokenize_pair(decision.replace_fields(spaced=None), check_pair(pair))
        return decision.replace_fields(spaced=self._suggest_spaced_pair(decision))

    def resolve_tokens(self, decision: Decision, first: int | None, second: int | None) -> Decision:
        """Set the tokens `first` and `second`, after the shared tokens, as the options.

        The options' texts start at `decision.position`.
        """
        tokens = self.template.tokens

        def make_option(token: int | None) -> Option:
            if token is None:
                return _EVERY_OTHER
            encoded = tokens.decode_bytes([*decision.ids[decision.position :], token])
            text = encoded.decode(errors="backslashreplace") or tokens.piece(token)
            return Option(text, (token,), tokens.piece(token))

        if first == second:
            raise UserError("Both options are the same token. Give two that differ.")
        one, other = make_option(first), make_option(second)
        # Without the lead, the texts also serve where a reply has none.
        if all(
            item.text.startswith(decision.leading_text) and item.text != decision.leading_text
            for item in (one, other)
            if item.ids
        ):
            one, other = (
                item.replace_fields(text=item.text.removeprefix(decision.leading_text)) for item in (one, other)
            )
        return decision.replace_fields(options=(one, other), spaced=None, argument=None, is_span=False)

    def _tokenize_pair(self, decision: Decision, pair: Pair) -> Decision:
        if set(pair) == {TOOL_CALL, EVERY_OTHER} and self.template.chat_format.reasoning_format.answer:
            shared, *suffixes = self._split_headers(decision)
            suffixes = suffixes if pair[0] == TOOL_CALL else suffixes[::-1]
        else:
            first, second = ([] if text == EVERY_OTHER else self._encode_option(decision, text) for text in pair)
            if first == second:
                raise UserError(
                    f"The options '{pair[0]}' and '{pair[1]}' are the same tokens to this model. Give two that differ."
                )
            split = count_common_prefix(first, second)
            shared, suffixes = first[:split], [first[split:], second[split:]]
        piece = self.template.tokens.piece
        one, other = (
            Option(text, tuple(suffix), piece(suffix[0]) if suffix else EVERY_OTHER)
            for text, suffix in zip(pair, suffixes, strict=True)
        )
        ids = (*decision.ids[: decision.position], *shared)
        return decision.replace_fields(ids=ids, shared=tuple(map(piece, shared)), options=(one, other))

    def _split_headers(self, decision: Decision) -> tuple[list[int], list[int], list[int]]:
        """Return the common prefix of the call and answer headers, then each one's suffix."""
        header = self.template.chat_format.reasoning_format.answer
        marker = self._get_spelling(decision, TOOL_CALL)
        context = decision.ids[: decision.position]
        call, answer = (self.template.tokens.encode_continuation(context, text) for text in (marker, header))
        split = count_common_prefix(call, answer)
        if header.startswith(marker):  # a call is any header but the answer's
            return answer[:split], [], answer[split:]
        return call[:split], call[split:], []

    def _get_spelling(self, decision: Decision, option: str) -> str:
        spellings = dict(decision.spellings)
        if option in spellings:
            return spellings[option]
        if TOOL_CALL in option:
            marker = spellings.get(TOOL_CALL) or self.template.chat_format.notation.marker
            return option.replace(TOOL_CALL, marker)
        lead = decision.leading_text.removesuffix(" ") if option[0] == " " else decision.leading_text
        return option if option.startswith(lead) else lead + option

    def _encode_option(self, decision: Decision, option: str) -> list[int]:
        tokens = self.template.tokens
        ids = tokens.encode_continuation(decision.ids[: decision.position], self._get_spelling(decision, option))
        unknown = tokens.tokenizer.unk_token_id
        if not ids or (unknown in ids and tokens.piece(unknown).strip() not in option):
            raise UserError(f"The model's vocabulary cannot spell the option '{option}'. Give another.")
        return ids

    def _find_unique_prefixes(self, decision: Decision, texts: Sequence[str]) -> tuple[Option, ...]:
        encodings = [self._encode_option(decision, text) for text in texts]
        options = []
        for text, encoding in zip(texts, encodings, strict=True):
            shared = max(
                (count_common_prefix(encoding, other) for other in encodings if other is not encoding), default=0
            )
            ids = tuple(encoding[: shared + 1])
            options.append(Option(text, ids, self.template.tokens.piece(ids[-1])))
        return tuple(options)

    def _select_rivals(self, decision: Decision, options: Sequence[Option], taken: list[str]) -> list[str]:
        """Return the most probable options needed to complete a pair with `taken`.

        The probability of the first differing token is an upper bound for each option.
        """
        split = min(min(count_common_prefix(options[0].ids, o.ids), len(o.ids) - 1) for o in options)
        context = (*decision.ids[: decision.position], *options[0].ids[:split])

        def get_probability(option: Option, length: int | None = None) -> float:
            return math.exp(self.score(context, option.ids[split:][:length]))

        count, best = 2 - len(taken), list[tuple[float, str]]()
        bounds = [(get_probability(rival, 1), rival) for rival in options if rival.text not in taken]
        for bound, option in sorted(bounds, key=lambda entry: -entry[0]):
            if len(best) >= count and bound <= best[count - 1][0]:
                break
            extensions = [option, *filter(option.is_prefix_of, options)]
            probabilities = list(map(get_probability, extensions))
            best.append((compute_exclusive_probabilities(extensions, probabilities)[0], option.text))
            best.sort(key=lambda entry: -entry[0])
        return [text for _, text in best[:count]]

    def _suggest_spaced_pair(self, decision: Decision) -> Decision | None:
        """After a word, return the pair with leading spaces if that is more probable."""
        context = decision.ids[: decision.position]
        texts = [text for text in decision.pair if text != EVERY_OTHER]
        unspaced = [text for text in texts if re.match(r"\w", self._get_spelling(decision, text))]
        if not unspaced or re.search(r"(?:[\s>\]]|\A)\Z", self.template.tokens.decode_tail(context)):
            return None
        first, second = (f" {text}" if text in unspaced else text for text in decision.pair)
        try:
            spaced = self._tokenize_pair(decision, (first, second))
        except UserError:  # this tokenizer ignores the spaces
            return None

        def get_best_logprob(variant: Decision) -> float:
            options = (o for o, original in zip(variant.options, decision.pair, strict=True) if original in unspaced)
            return max(self.score(context, (*variant.ids[variant.position :], *o.ids[:1])) for o in options)

        return spaced if get_best_logprob(spaced) > get_best_logprob(decision) else None
