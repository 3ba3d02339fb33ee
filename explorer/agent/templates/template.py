"""Conversion of messages to token ids through the model's chat template."""

from collections.abc import Sequence
from functools import lru_cache

from explorer.agent.parsing.reasoning import DEFAULT_REASONING, ReasoningFormat
from explorer.agent.templates.chat import ChatRenderer
from explorer.agent.templates.chat_format import ChatFormat
from explorer.agent.templates.rendering import Renderer, Rendering
from explorer.agent.templates.tokens import TokenCodec
from explorer.agent.templates.turns import Adaptation
from explorer.core.scenario import Message, Scenario
from explorer.errors import UserError

_MAX_TOKEN_LENGTH = 100  # characters: lets a huge prompt be refused before it is tokenised


class Template:
    def __init__(self, tokens: TokenCodec, context_limit: int) -> None:
        self.tokens = tokens
        self.context_limit = context_limit
        self.chat = ChatRenderer(tokens.tokenizer)
        self.chat_format = ChatFormat(self.chat, tokens)
        self._render_cached = lru_cache(4)(Renderer(self.chat, self.chat_format).render)

    def get_reasoning_format(self, scenario: Scenario) -> ReasoningFormat:
        return DEFAULT_REASONING if scenario.style == "raw" else self.chat_format.reasoning_format

    def get_stop_ids(self, scenario: Scenario) -> frozenset[int]:
        return self.tokens.stop_ids if scenario.style == "raw" else self.chat_format.stop_ids

    def encode_messages(self, scenario: Scenario, messages: Sequence[Message], *, prompt: bool) -> list[int]:
        """Return the ids of `messages`. With `prompt`, they end where the next reply begins."""
        length = sum(len(message.content) + len(message.reasoning) for message in messages)
        if length > self.context_limit * _MAX_TOKEN_LENGTH:
            raise self.make_length_error(f"{length:,} characters")
        if scenario.style == "raw":
            return self.tokens.encode_text("".join(message.content for message in messages))
        text = self.get_rendering(scenario, tuple(messages), prompt).text
        return self.tokens.encode_fragment(text, shielded=True)

    def get_remarks(self, scenario: Scenario, messages: Sequence[Message]) -> tuple[str, ...]:
        """Return how the prompt for the reply to `messages` differs from them."""
        if scenario.style == "raw":
            return ()
        return self.get_rendering(scenario, tuple(messages), not messages[-1].is_reply).remarks

    def get_rendering(
        self, scenario: Scenario, messages: tuple[Message, ...], prompt: bool, minimum: Adaptation = Adaptation.NONE
    ) -> Rendering:
        self.check_scenario(scenario)
        return self._render_cached(scenario, messages, prompt, minimum)

    def check_scenario(self, scenario: Scenario) -> None:
        """Raise `UserError` if this model cannot run `scenario`."""
        if scenario.style != "raw" and not self.chat.source:
            raise UserError(
                "This model has no chat template, so it cannot play an agent. "
                "Give it --text and --options instead, or choose an instruction-tuned model."
            )
        if scenario.style == "native":
            _ = self.chat_format.notation

    def check_length(self, ids: Sequence[int]) -> None:
        """Raise `UserError` if `ids` exceed `context_limit`."""
        if len(ids) > self.context_limit:
            raise self.make_length_error(f"{len(ids):,} tokens")

    def make_length_error(self, size: str) -> UserError:
        return UserError(
            f"The prompt has {size}, more than the model's context of {self.context_limit:,} "
            "tokens. Shorten it, or choose a model with a longer context."
        )
