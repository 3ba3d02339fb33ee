"""Runs the model on a prompt without some candidates, and reports what becomes of the decision."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from explorer.agent.loop import REASONING_TOKENS
from explorer.agent.parsing import arguments, threads
from explorer.agent.parsing.decision_points import find_decision_points
from explorer.agent.parsing.reply import Reply, replace_invalid_bytes
from explorer.analysis.why.candidates import CandidateTree, Removal
from explorer.analysis.why.locations import locate_nodes
from explorer.analysis.why.records import Cause, Part, Target
from explorer.analysis.why.text_nodes import Node
from explorer.core.conversation import Conversation
from explorer.core.runs import Run, TokenIds, get_span, get_token_pair, is_flip
from explorer.errors import UserError

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

EXTRA_TOKENS = 32  # that a reply may take beyond the original's, before it counts as having decided
_MAX_ESTIMATED_TOKENS = 8  # of a value that is scored as a span
_QUOTE_TOKENS = 8  # of a continuation from a forced decision


class Outcome(Enum):
    SAME = auto()
    CHANGED = auto()
    NOT_POSED = auto()  # the reply never comes to the decision


@dataclass(frozen=True)
class Probe:
    outcome: Outcome
    thought: TokenIds = ()
    visible: TokenIds = ()  # the reply after its thought, as far as it was generated


class Prober:
    """Every probe is cached, so an interrupted search resumes at no cost."""

    def __init__(self, context: "AnalysisContext", target: Target) -> None:
        self.target, self.tree = target, CandidateTree(target.prompt)
        self._context, self._decision, self._scenario = context, target.decision, target.prompt.scenario
        self._probes: dict[tuple[Removal, bool], Probe] = {}
        self._estimate_token = cache(self._compute_estimates)
        self._render_prompt = lru_cache(4)(self._render_reduced)
        self._indices = {node: index for index, node in enumerate(self.tree.candidates)}
        self.positions = locate_nodes(self.tree, (), target.prompt)

    @cached_property
    def side(self) -> int:
        """1 if the gap rises with the explained option's probability, and otherwise −1."""
        decision = self._decision
        if self.target.is_forced:
            return 1 if self._compute_lead(decision.ids) > 0 else -1
        return -1 if decision.taken == decision.pair[1] else 1

    def make_part(self, node: Node) -> Part:
        positions, source = self.positions[node], self.tree.origins[node].source
        return Part(self._indices[node], node.level, positions[0], positions[-1], node.text, source)

    def run_probe(self, nodes: Iterable[Node], *, thinks: bool) -> Probe:
        """Decode greedily without `nodes`. Unless `thinks` is set, any thought is closed at once."""
        key = self._get_removal(nodes), thinks
        if key not in self._probes:
            try:
                self._probes[key] = self._compute_probe(*key)
            except UserError:  # the template refuses the reduced conversation
                if not key[0]:
                    raise
                self._probes[key] = Probe(Outcome.SAME)
        return self._probes[key]

    def estimate_effects(self, nodes: Iterable[Node]) -> dict[Node, float]:
        """Return how much each remaining candidate's own tokens favor the option's first token, to first order."""
        return {node: net for node, (net, _) in self._estimate_token(self._get_removal(nodes), 0).items()}

    def estimate_support(self, nodes: Iterable[Node]) -> dict[Node, float]:
        """Return those estimates for all tokens of a value, and only from attention edges that favor the option.

        Each token can have its own cause. A copied token's net estimate is often near 0, since the heads that
        suppress copying attend to it too.
        """
        removal, length = self._get_removal(nodes), max(1, len(get_span(self._decision.scored)))
        indices = range(0, length, math.ceil(length / _MAX_ESTIMATED_TOKENS))
        by_token = [self._estimate_token(removal, index) for index in indices]
        return {node: sum(estimates[node][1] for estimates in by_token) for node in by_token[0]}

    def _get_removal(self, nodes: Iterable[Node]) -> Removal:
        return frozenset(self.tree.normalize_removal(nodes))

    def _compute_estimates(self, removal: Removal, index: int) -> dict[Node, list[float]]:
        """Return the net and the positive estimates, from one backward pass over the option's token `index`."""
        rendered, scored = self._render_prompt(removal), self._decision.scored
        thought = self._encode_empty_thought(rendered.threads[-1].ids) if self.target.thought_length else ()
        run = Run((*rendered.threads[-1].ids, *thought, *self.target.forced_ids, *get_span(scored)[:index]))
        layers = self._context.backend.estimate_knockout_effects(run, get_token_pair(scored, index))
        edges = -self.side * np.concatenate(layers)
        by_token = np.stack([edges.sum(0, dtype=float), edges.clip(0).sum(0, dtype=float)], axis=1)
        by_token[0] = 0  # the attention sink
        positions, estimates = locate_nodes(self.tree, removal, rendered), {}
        for node in reversed(self.tree.candidates):  # children take their tokens before their parents
            if (span := positions.get(node)) and not node.is_container:
                estimates[node] = by_token[span.start : span.stop].sum(0).tolist()
                by_token[span.start : span.stop] = 0
        return estimates

    def confirm_cause(self, nodes: Iterable[Node]) -> Cause:
        """Return the cause `nodes`, with the gap after the thought that the model has without them."""
        removed = self.tree.normalize_removal(nodes)
        probe = self.run_probe(removed, thinks=True)
        ids = self._build_decision_ids(frozenset(removed), probe.thought)
        parts = sorted(map(self.make_part, filter(self.positions.__contains__, removed)), key=lambda part: part.first)
        gap = self._context.backend.compute_gap(Run(ids), self._decision.scored)
        if self.target.is_forced:
            chunks = self._context.backend.generate_tokens(Run(()), ids, _QUOTE_TOKENS)
            probe = Probe(
                probe.outcome, (), (*ids[len(ids) - len(self._decision.shared) :], *(t for c in chunks for t in c))
            )
        return Cause(tuple(parts), gap, self.quote_reply(probe), ids)

    def quote_reply(self, probe: Probe) -> str:
        reply = Reply.from_ids(self._context.template, self._scenario, (), probe.visible, finished=True)
        return replace_invalid_bytes(reply.text).strip()

    def _render_reduced(self, removal: Removal) -> Conversation:
        if not removal:
            return self.target.prompt
        reduced = self.tree.reduce_prompt(removal)
        return self._context.create_agent(reduced.scenario).start_reply(reduced).prompt_state

    def _build_decision_ids(self, removal: Removal, thought: TokenIds) -> TokenIds:
        prompt = self._render_prompt(removal).threads[-1].ids
        if thought and not self.target.thought_length:  # the logged reply has no white space after a thought
            closing = self._context.template.get_reasoning_format(self._scenario).closing
            whitespace = closing[len(closing.rstrip()) :]
            thought += tuple(
                self._context.tokens.encode_continuation((*prompt, *thought), whitespace) if whitespace else ()
            )
        return (*prompt, *thought, *self.target.forced_ids)

    def _encode_empty_thought(self, prompt: TokenIds) -> TokenIds:
        tokens, reasoning_format = self._context.tokens, self._context.template.get_reasoning_format(self._scenario)
        return tuple(
            tokens.encode_continuation(prompt, reasoning_format.wrap_reasoning("", tokens.decode_tail(prompt)).rstrip())
        )

    def _compute_lead(self, ids: TokenIds) -> float:
        """Return a value whose sign is the winner at `ids`: the gap for raw text, else the margin."""
        backend = self._context.backend
        compute = backend.compute_gap if self._scenario.style == "raw" else backend.compute_margin
        return compute(Run(ids), self._decision.scored)

    def _compute_probe(self, removal: Removal, thinks: bool) -> Probe:
        def is_lead_lost(thought: TokenIds) -> bool:
            return is_flip(self.side, self._compute_lead(self._build_decision_ids(removal, thought)))

        if self.target.is_forced:
            return Probe(Outcome.CHANGED if is_lead_lost(()) else Outcome.SAME)
        reply, thought, visible = self._generate_reply(removal, thinks)
        if self._is_option_written(reply):
            outcome = Outcome.SAME
        elif argument := self._decision.argument:
            calls = reply.command.calls if reply.command else ()
            names = {*(call.name for call in calls), reply.name_match and reply.name_match[1]}
            outcome = Outcome.CHANGED if argument.tool in names else Outcome.NOT_POSED
        else:
            # A word of the reply is not decided if the reply takes another course, though the word still leads.
            beginning = self.target.forced_ids[: len(self.target.forced_ids) - len(self._decision.shared)]
            has_left = visible[: len(beginning)] != beginning and not self._is_command_decision
            outcome = Outcome.NOT_POSED if has_left and not is_lead_lost(thought) else Outcome.CHANGED
        return Probe(outcome, thought, visible)

    @cached_property
    def _is_command_decision(self) -> bool:
        scenario, names = self._scenario, dict(self._decision.spellings)
        commands = (scenario.answer, *(tool.command for tool in scenario.tools if tool.command))
        taken = (self._decision.taken or "").strip()
        return not names.keys().isdisjoint(self._decision.pair) or any(c.startswith(taken) for c in commands)

    def _generate_reply(self, removal: Removal, thinks: bool) -> tuple[Reply, TokenIds, TokenIds]:
        """Generate until the option is settled. Return the parsed reply, its thought and the rest."""
        context, target, template = self._context, self.target, self._context.template
        prompt = self._render_prompt(removal).threads[-1].ids
        baseline = self._probes.get((frozenset(), True))
        visible_hint: TokenIds = ()
        if baseline is None:
            taken = (option.ids for option in self._decision.options if option.text == self._decision.taken)
            hint = (*self._decision.ids[len(prompt) :], *next(taken, ()))
        else:
            hint = visible_hint = baseline.visible
        ids = list(self._encode_empty_thought(prompt) if baseline and baseline.thought and not thinks else ())
        value_length = (
            len(context.tokens.encode_fragment(self._decision.argument.value)) if self._decision.argument else 0
        )
        limit = len(target.forced_ids) + value_length + EXTRA_TOKENS
        thought_limit = self._scenario.max_tokens or REASONING_TOKENS
        available = min(template.context_limit - len(prompt) - len(ids), thought_limit + max(limit, REASONING_TOKENS))
        stop_ids, thought_length = template.get_stop_ids(self._scenario), len(ids)
        hint = visible_hint if ids else () if baseline and baseline.thought else hint
        for chunk in context.backend.generate_tokens(
            Run(()), [*prompt, *ids], available, hint, prompt_length=len(prompt)
        ):
            ids += chunk
            reply = Reply.from_ids(template, self._scenario, prompt, ids, finished=False)
            thought_length = self._count_thought_tokens(reply, ids)
            is_call_open = bool(self._decision.argument and reply.marker)  # it is parsed only when whole
            is_too_long = (len(ids) - thought_length > limit and not is_call_open) or thought_length > thought_limit
            if is_too_long or not stop_ids.isdisjoint(chunk) or self._is_option_written(reply):
                break
        reply = Reply.from_ids(template, self._scenario, prompt, ids, finished=True)
        return reply, tuple(ids[:thought_length]), tuple(ids[thought_length:])

    def _count_thought_tokens(self, reply: Reply, ids: list[int]) -> int:
        size = len(reply.text[: reply.reasoning_stop].encode(errors="surrogateescape"))
        return bisect_left(threads.get_byte_offsets(self._context.tokens, ids), size)

    def _is_option_written(self, reply: Reply) -> bool:
        decision, prompt = self._decision, self.target.prompt
        if (argument := decision.argument) is None:
            follows_prefill = bool(prompt.options) and prompt.messages[-1].is_prefill
            points = find_decision_points(reply, decision.pair, follows_prefill=follows_prefill)
            return any(decision.taken in (point.taken, point.suboption) for point in points)
        if not (reply.command and reply.command.is_whole) and not reply.finished:
            return False
        # A removal may add or drop other calls, which renumbers this one.
        key = argument.name.partition("#")[0]
        values = {
            written.name: arguments.format_value(written.value)
            for written in arguments.locate_arguments(reply)
            if (written.tool, written.name.partition("#")[0]) == (argument.tool, key)
        }
        return values[argument.name] == argument.value if argument.name in values else argument.value in values.values()
