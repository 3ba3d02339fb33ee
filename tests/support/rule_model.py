"""An analysis context whose model is a function of the prompt's text."""

from contextlib import nullcontext
from functools import cache, partial

import numpy as np

from explorer.agent.loop import Agent
from explorer.analysis.generation import ConversationQuery
from explorer.analysis.why.prober import Prober
from explorer.analysis.why.queries import WhyQuery
from explorer.analysis.why.records import build_target
from explorer.core.conversation import ArgumentSelector
from explorer.core.events import ignore_event
from tests.support.templates import get_template

_HEADER = "<|im_start|>assistant\n"


class RuleModel:
    """`write_reply(prompt, begun)` returns the whole reply, given the text of it that is forced.

    Estimates are random, so the search cannot rely on them.
    """

    def __init__(self, write_reply):
        self.template, self._write_reply = get_template("qwen3"), write_reply
        self.tokens, self.backend, self.prompts = self.template.tokens, self, []
        self.get_prober = cache(partial(Prober, self))

    def create_agent(self, scenario):
        return Agent(self.template, partial(self.generate_tokens, None), {}, lambda context, ids: -1.0)

    def limit_time(self, seconds):
        return nullcontext()

    def generate_tokens(self, run, context, limit, hint=(), prompt_length=None):
        prompt, _, begun = self.tokens.decode_bytes(context).decode().rpartition(_HEADER)
        self.prompts.append(prompt)
        reply = self._write_reply(prompt, begun).removeprefix(begun)
        yield from ([token] for token in self.tokens.encode_fragment(reply + "<|im_end|>")[:limit])

    def estimate_knockout_effects(self, run, metric):
        return (np.random.default_rng(len(run.ids)).normal(size=(1, len(run.ids))),)

    def compute_gap(self, run, metric):
        return 1.0

    compute_margin = compute_gap

    def build_target(self, opening, index=-1, argument=None):
        conversation = ConversationQuery(opening=opening).compute_result(self, ignore_event)
        decision, thread = conversation.decisions[index], conversation.threads[-1]
        if argument:
            agent, start = self.create_agent(opening.scenario), thread.spans[-1].start
            moved = agent.make_argument_decision(opening.scenario, thread.ids, start, ArgumentSelector(argument))
            decision = moved.replace_fields(thread=decision.thread)
        return build_target(conversation, decision)

    def explain_decision(self, opening, **selection):
        return WhyQuery(self.build_target(opening, **selection)).compute_result(self, ignore_event)
